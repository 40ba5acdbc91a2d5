"""Outlets for what the agent knows: health, metrics, Events and status."""
