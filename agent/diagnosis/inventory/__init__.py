"""What is on this node: pods, their volumes, the mounts behind them, and the slots they take."""
