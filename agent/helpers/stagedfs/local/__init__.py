"""What is on the node's disk: bytes, the queue of changes, and the journal of both."""
