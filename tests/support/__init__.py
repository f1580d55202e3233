"""Models, images and fixtures that several test modules share."""
