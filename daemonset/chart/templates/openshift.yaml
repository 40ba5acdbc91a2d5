{{- /* OpenShift admits a pod only under a security context constraint that its account may use. */}}
{{- if and .Values.rbac.create (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
{{- $accounts := dict "privileged" (include "csi-node-agent.serviceAccountName" .) }}
{{- if (.Values.controller).enabled }}
{{- /* The default constraint refuses the controller's fixed user. */}}
{{- $_ := set $accounts "nonroot-v2" (include "csi-node-agent.controllerAccount" .) }}
{{- end }}
{{- range $constraint, $account := $accounts }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "csi-node-agent.fullname" $ }}:scc:{{ $constraint }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "csi-node-agent.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:openshift:scc:{{ $constraint }}
subjects:
  - kind: ServiceAccount
    name: {{ quote $account }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
