"""A node agent for Kubernetes storage. Helper processes import this package, so keep it light."""

__version__ = "0.4.0"
