{{/* A role with these rules, and its binding to the controller. With no namespace, for the cluster. */}}
{{- define "csi-node-agent.controllerRole" -}}
{{- $kind := .namespace | empty | ternary "ClusterRole" "Role" -}}
{{- $name := printf "%s:%s" (include "csi-node-agent.clusterName" .root) .name -}}
{{- $metadata := dict "name" $name "labels" (include "csi-node-agent.controllerLabels" .root | fromYaml) -}}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- toYaml .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ quote $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "csi-node-agent.controllerAccount" .root | quote }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end -}}

{{/* What csi-provisioner needs. The controller itself only lists PVs and annotates claims. */}}
{{- define "csi-node-agent.provisionerRules" -}}
- apiGroups: [""]
  resources: [persistentvolumes]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch, update, patch]
- apiGroups: [storage.k8s.io]
  resources: [storageclasses]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create, patch]
{{- end -}}

{{- if (.Values.controller).enabled }}
{{- if .Values.controller.serviceAccount.create -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "csi-node-agent.controllerAccount" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "csi-node-agent.controllerLabels" . | nindent 4 }}
  {{- with .Values.controller.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if .Values.rbac.create }}
{{- $rules := include "csi-node-agent.provisionerRules" . | fromYamlArray }}
{{- include "csi-node-agent.controllerRole" (dict "root" . "name" "controller" "rules" $rules) }}
{{- /* csi-provisioner names its Lease after the driver. RBAC cannot limit `create` to a name. */}}
{{- $leases := dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") }}
{{- $create := merge (dict "verbs" (list "create")) $leases }}
{{- $hold := merge (dict "verbs" (list "get" "update") "resourceNames" (list (regexReplaceAll "[^a-zA-Z0-9-]" .Values.s3.driverName "-"))) $leases }}
{{- include "csi-node-agent.controllerRole" (dict "root" . "name" "leader" "namespace" .Release.Namespace "rules" (list $create $hold)) }}
{{- range $namespace, $names := include "csi-node-agent.controllerSecrets" . | fromJson }}
{{- $rule := dict "apiGroups" (list "") "resources" (list "secrets") "verbs" (list "get") }}
{{- if not (has "*" $names) }}{{ $_ := set $rule "resourceNames" $names }}{{ end }}
{{- include "csi-node-agent.controllerRole" (dict "root" $ "name" "secrets" "namespace" $namespace "rules" (list $rule)) }}
{{- end }}
{{- end }}
{{- end }}
