"""A real Kubernetes cluster and S3 store, kept off the host by namespaces."""
