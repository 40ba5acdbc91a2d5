{{- if .Values.admissionPolicy.enabled }}
{{- $name := include "csi-node-agent.clusterName" . }}
{{- $user := printf "system:serviceaccount:%s:%s" .Release.Namespace (include "csi-node-agent.serviceAccountName" .) }}
{{- $listing := "csi-node-agent/set-for-uploads" }}
{{- $keys := include "csi-node-agent.taintKeys" . -}}
# RBAC can only let the agent patch every field of every Node. This narrows that to its own Node,
# its taints, its condition and the autoscalers' annotations.
# It binds this release's service account and nobody else.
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
    # The annotations that keep autoscalers from a node with late uploads, and the one that lists
    # which of them the agent has set.
    - name: guards
      expression: {{ .Values.s3.enabled | ternary (list "karpenter.sh/do-not-disrupt" "cluster-autoscaler.kubernetes.io/scale-down-disabled") list | toJson | quote }}
    - name: free
      expression: variables.guards + {{ .Values.s3.enabled | ternary (list $listing) list | toJson }}
    - name: notes
      expression: object.metadata.?annotations.orValue({})
    - name: oldNotes
      expression: oldObject.metadata.?annotations.orValue({})
    - name: listed
      expression: variables.notes[?'{{ $listing }}'].orValue('').split(',')
    - name: oldListed
      expression: variables.oldNotes[?'{{ $listing }}'].orValue('').split(',')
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
    - expression: >-
        variables.notes.all(key, key in variables.free || key in variables.oldNotes) &&
        variables.oldNotes.all(key, key in variables.free ||
        (key in variables.notes && variables.notes[key] == variables.oldNotes[key]))
      message: csi-node-agent may not make this change to a Node's metadata
      reason: Forbidden
    {{- if .Values.s3.enabled }}
    # It adds one as "true" and lists it, or removes one that it listed. It never lists another's.
    - expression: >-
        variables.guards.all(key, !(key in variables.oldNotes) ?
        !(key in variables.notes) || (variables.notes[key] == 'true' && key in variables.listed) :
        !(key in variables.notes) ?
        variables.oldNotes[key] == 'true' && key in variables.oldListed :
        variables.notes[key] == variables.oldNotes[key] &&
        (key in variables.oldListed || !(key in variables.listed)))
      message: csi-node-agent may add an autoscaler's annotation, and remove only one that it added
      reason: Forbidden
    - expression: >-
        variables.listed == variables.oldListed ||
        variables.listed.all(key, key == '' || (key in variables.guards && key in variables.notes))
      message: csi-node-agent may list only the autoscalers' annotations that it added
      reason: Forbidden
    {{- end }}
    {{- range $part, $free := dict "metadata" "['managedFields', 'annotations']" "spec" "['taints']" "status" "['conditions']" }}
    - expression: >-
        variables.new.{{ $part }}.all(field, field in {{ $free }} || field in variables.old.{{ $part }}) &&
        variables.old.{{ $part }}.all(field, field in {{ $free }} ||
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
{{- if .Values.s3.enabled }}
---
# RBAC cannot limit `create` to some names. This keeps the agent from the Leases of nodes and of
# schedulers, and from speaking for another node. It may delete any claim's exclusive Lease, since
# that is how a dead node gives way, and a policy cannot see whether a Node is dead.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ printf "%s.leases" $name | quote }}
  labels:
    {{- include "csi-node-agent.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, DELETE]
        resources: [leases]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == {{ toJson $user }}
  variables:
    - name: lease
      expression: "request.operation == 'CREATE' ? object : oldObject"
  validations:
    - expression: >-
        variables.lease.metadata.name.matches('^csi-node-agent[.](exclusive|late-files)[.]') &&
        variables.lease.metadata.namespace != 'kube-node-lease'
      message: csi-node-agent may create and delete only the Leases of staged claims
      reason: Forbidden
    - expression: >-
        variables.lease.spec.?holderIdentity.orValue('') in
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) ||
        (request.operation == 'DELETE' && request.name.startsWith('csi-node-agent.exclusive.'))
      message: csi-node-agent may speak only for the Node that its pod runs on
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ printf "%s.leases" $name | quote }}
  labels:
    {{- include "csi-node-agent.labels" . | nindent 4 }}
spec:
  policyName: {{ printf "%s.leases" $name | quote }}
  validationActions: [Deny]
{{- end }}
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
