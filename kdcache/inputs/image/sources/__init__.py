"""One reader for each way of keeping images and their labels."""
