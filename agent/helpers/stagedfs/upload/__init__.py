"""How a change reaches the bucket, and when."""
