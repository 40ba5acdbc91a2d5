"""The one place that wires features to adapters: a module per feature, and `main`."""
