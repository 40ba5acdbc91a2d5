# An Argo CD Application for the chart. See docs/reference/deployment.md.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: csi-node-agent
  namespace: argocd
spec:
  project: default
  source:
    # A Helm repository with OCI enabled. Argo CD writes it without oci://.
    repoURL: registry.example.com/OWNER/charts
    chart: csi-node-agent
    targetRevision: 0.4.0
    helm:
      valuesObject:
        s3:
          # Writable volumes get a new release's daemon too, with no command after the upgrade.
          replaceOutdated: all
  destination:
    server: https://kubernetes.default.svc
    namespace: kube-system
  syncPolicy:
    automated:
      prune: true
