"""Images: their sources, decoding, views and replay checks."""
