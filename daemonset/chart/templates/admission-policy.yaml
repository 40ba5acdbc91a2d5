{{- if .Values.admissionPolicy.enabled }}
{{- $name := include "csi-node-agent.clusterName" . }}
{{- $user := printf "system:serviceaccount:%s:%s" .Release.Namespace (include "csi-node-agent.serviceAccountName" .) }}
{{- $keys := include "csi-node-agent.taintKeys" . -}}
# RBAC can only let the agent patch every field of every Node. This narrows that to its own Node,
# its taints and its condition. It binds this release's service account and nobody else.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "csi-node-agent.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == {{ toJson $user }}
  variables:
    - name: keys
      expression: {{ quote $keys }}
    - name: taints
      expression: object.spec.?taints.orValue([])
    - name: oldTaints
      expression: oldObject.spec.?taints.orValue([])
    # Objects as maps, so that a field which a later Kubernetes adds is covered too.
    - name: new
      expression: dyn(object)
    - name: old
      expression: dyn(oldObject)
  validations:
    - expression: >-
        object.metadata.name in
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: csi-node-agent may change only the Node that its pod runs on
      reason: Forbidden
    - expression: >-
        variables.taints.filter(t, !(t.key in variables.keys)) ==
        variables.oldTaints.filter(t, !(t.key in variables.keys))
      message: {{ printf "csi-node-agent may change only these taints: %s" (fromJsonArray $keys | join ", ") | quote }}
      reason: Forbidden
    - expression: >-
        variables.taints.all(t, t in variables.oldTaints ||
        (t.key == {{ toJson .Values.gate.taintKey }} && t.effect == 'NoSchedule'))
      message: csi-node-agent may add only its own taint, and only as NoSchedule
      reason: Forbidden
    - expression: >-
        object.status.?conditions.orValue([]).filter(c, c.type != 'StorageReady') ==
        oldObject.status.?conditions.orValue([]).filter(c, c.type != 'StorageReady')
      message: csi-node-agent may change only the StorageReady condition
      reason: Forbidden
    {{- range $part, $free := dict "metadata" "managedFields" "spec" "taints" "status" "conditions" }}
    - expression: >-
        variables.new.{{ $part }}.all(field, field == '{{ $free }}' || field in variables.old.{{ $part }}) &&
        variables.old.{{ $part }}.all(field, field == '{{ $free }}' ||
        (field in variables.new.{{ $part }} && variables.new.{{ $part }}[field] == variables.old.{{ $part }}[field]))
      message: csi-node-agent may not make this change to a Node's {{ $part }}
      reason: Forbidden
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "csi-node-agent.labels" . | nindent 4 }}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
{{- if eq (include "csi-node-agent.repairMode" .) "on" }}
---
# Repair needs the right to delete VolumeAttachments, and deleting one detaches a disk.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ printf "%s.repair" $name | quote }}
  labels:
    {{- include "csi-node-agent.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [storage.k8s.io]
        apiVersions: [v1]
        operations: [DELETE]
        resources: [volumeattachments]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == {{ toJson $user }}
  validations:
    - expression: >-
        oldObject.spec.nodeName in
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: csi-node-agent may delete only the VolumeAttachments of the Node that its pod runs on
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ printf "%s.repair" $name | quote }}
  labels:
    {{- include "csi-node-agent.labels" . | nindent 4 }}
spec:
  policyName: {{ printf "%s.repair" $name | quote }}
  validationActions: [Deny]
{{- end }}
{{- end }}
