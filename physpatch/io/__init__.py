"""Reading and writing files: images, video, datasets, records and output directories."""
