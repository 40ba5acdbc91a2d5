"""The bucket: the small interface that the daemon needs, and S3 behind it."""
