"""What a program's call does."""
