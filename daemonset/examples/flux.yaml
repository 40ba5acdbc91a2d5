# A Flux HelmRelease for the chart. See docs/reference/deployment.md.
apiVersion: source.toolkit.fluxcd.io/v1
kind: OCIRepository
metadata:
  name: csi-node-agent
  namespace: kube-system
spec:
  interval: 1h
  url: oci://registry.example.com/OWNER/charts/csi-node-agent
  ref:
    tag: 0.4.0
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: csi-node-agent
  namespace: kube-system
spec:
  interval: 1h
  # Long enough for every node to roll.
  timeout: 30m
  chartRef:
    kind: OCIRepository
    name: csi-node-agent
  values:
    s3:
      # Writable volumes get a new release's daemon too, with no command after the upgrade.
      replaceOutdated: all
