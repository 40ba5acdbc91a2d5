"""The cluster as seen with only a kubeconfig. It only reads, and the node agent never loads it."""
