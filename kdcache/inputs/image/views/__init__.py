"""Views: drawing augmentation parameters, and rendering a batch from them."""
