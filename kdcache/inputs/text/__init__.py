"""Text: its files, its tokenizers, and its rows of token ids."""
