{{- define "csi-node-agent.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .role }}
  labels:
    {{- include "csi-node-agent.labels" .root | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ .role }}
subjects:
  - kind: ServiceAccount
    name: {{ include "csi-node-agent.serviceAccountName" .root | quote }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end -}}

{{- if .Values.rbac.create -}}
{{- $role := include "csi-node-agent.clusterName" . -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels:
    {{- include "csi-node-agent.labels" . | nindent 4 }}
rules:
  # Its own Node's taints and condition. The admission policy confines the patches.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # What kubelet has registered, which drivers exist, and the pods on this node.
  - apiGroups: [storage.k8s.io]
    resources: [csinodes, csidrivers]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # Which CSI drivers are meant for a new node, and whether one that has left will come back.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To count volumes as the scheduler does, and to explain stuck ones.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list]
  {{- if .Values.s3.enabled }}
  # The IAM role of a pod that mounts with its own identity.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get]
  # Which node has a staged claim, in the claim's namespace. The admission policy confines these.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, create, delete]
  {{- end }}
---
{{ include "csi-node-agent.binding" (dict "root" . "role" $role) }}
{{- if eq (include "csi-node-agent.repairMode" .) "on" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}:repair
  labels:
    {{- include "csi-node-agent.labels" . | nindent 4 }}
rules:
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [delete]
---
{{ include "csi-node-agent.binding" (dict "root" . "role" (printf "%s:repair" $role)) }}
{{- end }}
{{- end }}
