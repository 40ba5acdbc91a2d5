{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "csi-node-agent.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "csi-node-agent.labels" . | fromYaml) (.Values.podMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "csi-node-agent.selectorLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      {{- with .Values.podMonitor.interval }}
      interval: {{ . }}
      {{- end }}
      # The labels that the alerts and the dashboard rely on.
      relabelings:
        - action: replace
          targetLabel: job
          replacement: csi-node-agent
        - action: replace
          targetLabel: node
          sourceLabels: [__meta_kubernetes_pod_node_name]
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "csi-node-agent.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "csi-node-agent.labels" . | fromYaml) (.Values.prometheusRule.labels | default dict) | toYaml | nindent 4 }}
spec:
  {{- $rules := .Files.Get "files/alerts.yaml" | fromYaml }}
  {{- range $rules.groups }}
  {{- range .rules }}
  {{- $_ := set .annotations "runbook_url" (.annotations.runbook_url | replace "docs/reference/reasons.md" $.Values.prometheusRule.runbookUrl) }}
  {{- end }}
  {{- end }}
  {{- toYaml $rules | nindent 2 }}
{{- end }}
