"""Stubs generated from protos/ by hack/update."""
