"""A pod ends only when its files are in the bucket."""
