"""The CSI node service: from kubelet's call to a mount in a pod's folder."""
