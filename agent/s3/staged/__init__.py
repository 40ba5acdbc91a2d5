"""Staged files on the node: where they are kept, and who waits for them."""
