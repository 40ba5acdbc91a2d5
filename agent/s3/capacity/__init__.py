"""How much of the node a daemon gets: memory, disk and a slot. No Daemon is in here."""
