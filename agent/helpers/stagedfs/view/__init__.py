"""The names and bytes that programs see: the bucket's, with the pending changes on top."""
