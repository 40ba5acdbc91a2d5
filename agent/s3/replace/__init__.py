"""Replaces daemons that still work: which are outdated, when, and the swap itself."""
