"""The public Python calls: one for each command. Each returns plain data."""
