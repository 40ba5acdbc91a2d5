"""Reads the manifests that `check` is given."""
