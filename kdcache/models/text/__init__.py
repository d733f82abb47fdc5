"""Text models from Hugging Face."""
