{{- if and .Values.s3.enabled .Values.s3.caBundle -}}
{{- if contains "PRIVATE KEY-----" .Values.s3.caBundle }}
{{- fail "s3.caBundle holds a private key, which would be published in a ConfigMap; give only the certificates" }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "csi-node-agent.fullname" . }}-ca-bundle
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "csi-node-agent.labels" . | nindent 4 }}
data:
  ca.pem: {{ toJson .Values.s3.caBundle }}
{{- end }}
