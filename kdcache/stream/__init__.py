"""Batches from a cache or from plain data: encodings, epoch order and prefetch."""
