"""The one training loop, its objective, its run folder, and the set-up for many processes."""
