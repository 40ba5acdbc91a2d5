"""The healer: puts a new mount in place of a dead one, in every container that has it."""
