"""Using a trained model: loading it, and detecting objects in images and video."""
