"""The cluster as seen with only a kubeconfig. The node agent never loads it."""
