{{- if and .Values.s3.enabled .Values.s3.csiDriver.create -}}
{{- $inline := .Values.s3.inlineVolumes.enabled | default false }}
{{- with lookup "storage.k8s.io/v1" "CSIDriver" "" .Values.s3.driverName }}
{{- if ne (has "Ephemeral" .spec.volumeLifecycleModes) $inline }}
{{- fail (printf "s3.inlineVolumes.enabled cannot change while the CSIDriver exists. Run `kubectl delete csidriver %s` and try again; mounts stay up" .metadata.name) }}
{{- end }}
{{- end -}}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ quote .Values.s3.driverName }}
  labels:
    {{- merge (include "csi-node-agent.labels" . | fromYaml) (.Values.s3.csiDriver.labels | default dict) | toYaml | nindent 4 }}
spec:
  attachRequired: false
  # kubelet then names the pod and its service account, so a volume's author cannot forge them.
  podInfoOnMount: true
  # Republishing delivers fresh tokens and Secrets.
  requiresRepublish: true
  # The driver applies a pod's fsGroup itself. kubelet must never walk a bucket to chown it.
  fsGroupPolicy: None
  volumeLifecycleModes:
    - Persistent
    {{- if $inline }}
    - Ephemeral
    {{- end }}
  {{- $tokenSeconds := .Values.s3.csiDriver.tokenExpirationSeconds | default 3600 | int64 }}
  tokenRequests:
    - audience: sts.amazonaws.com
      expirationSeconds: {{ $tokenSeconds }}
    - audience: pods.eks.amazonaws.com
      expirationSeconds: {{ $tokenSeconds }}
  {{- if .Values.s3.csiDriver.tokenInSecrets }}
  serviceAccountTokenInSecrets: true
  {{- end }}
  {{- /* An older API server does not know the field, and helm would fail on it. */}}
  {{- if and .Values.s3.csiDriver.preventPodSchedulingIfMissing (semverCompare ">=1.35.0-0" .Capabilities.KubeVersion.Version) }}
  preventPodSchedulingIfMissing: true
  {{- end }}
{{- end }}
