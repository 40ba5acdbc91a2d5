"""What each daemon's I/O looks like: its counters, and whether the store fails or stalls it."""
