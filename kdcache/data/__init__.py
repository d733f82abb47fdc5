"""Sources of images, and their fingerprints."""
