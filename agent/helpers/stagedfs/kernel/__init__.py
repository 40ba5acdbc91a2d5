"""The FUSE side: what each request is answered, and the loop that puts waiting calls by."""
