"""A node agent for Kubernetes storage. Helper processes import this package, so keep it empty."""

__version__ = "0.2.0"
