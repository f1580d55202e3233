"""Input-transformation defences, which run between preprocessing and the model."""
