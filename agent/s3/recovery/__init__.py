"""Keeps mounts alive: notices a death or a lack of memory, heals, and relays open files."""
