{{- /* No agent would lift the taint in observe mode, or once the nodes have been cleaned. */}}
{{- if and .Values.admissionPolicy.taintNewNodes (ne .Values.gate.mode "observe") (not .Values.cleanup) }}
{{- if not (has (dict "operator" "Exists") (.Values.tolerations | default list)) }}
{{- fail "admissionPolicy.taintNewNodes needs the toleration {operator: Exists}, or a node with a taint that the agent does not tolerate would be held for ever; narrow nodeSelector instead" }}
{{- end }}
{{- $name := include "csi-node-agent.clusterName" . }}
{{- $key := toJson .Values.gate.taintKey }}
{{- $version := "admissionregistration.k8s.io/v1beta1" }}
{{- range list "v1alpha1" "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}
{{- $version = printf "admissionregistration.k8s.io/%s" . }}
{{- end }}
{{- end }}
{{- $affinity := include "csi-node-agent.affinity" . | fromYaml }}
{{- /* The DaemonSet's node affinity as CEL: terms are ORed, and a term's requirements ANDed. */}}
{{- $terms := list }}
{{- range $affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms }}
{{- $tests := list }}
{{- range .matchExpressions }}
{{- $label := printf "object.metadata.?labels[?%s]" (toJson .key) }}
{{- $values := toJson (.values | default list) }}
{{- $in := printf "%s.optMap(value, value in %s).orValue(false)" $label $values }}
{{- $compare := printf "%s.optMap(value, value.matches('^-?[0-9]{1,18}$') && int(value) %s int(%s[0])).orValue(false)" $label (eq .operator "Gt" | ternary ">" "<") $values }}
{{- $exists := printf "%s.hasValue()" $label }}
{{- $tests = append $tests (get (dict "In" $in "NotIn" (print "!" $in) "Exists" $exists "DoesNotExist" (print "!" $exists) "Gt" $compare "Lt" $compare) .operator) }}
{{- end }}
{{- range .matchFields }}
{{- $tests = append $tests (printf "%s(object.metadata.name in %s)" (eq .operator "In" | ternary "" "!") (toJson .values)) }}
{{- end }}
{{- $terms = append $terms (printf "(%s)" (join " && " $tests)) }}
{{- end -}}
# Taints each new Node on which this release's agent will run, and no other.
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "csi-node-agent.labels" . | nindent 4 }}
spec:
  # A node that joins without the taint is better than one that cannot join.
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    objectSelector:
      matchLabels:
        {{- merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict) | toYaml | nindent 8 }}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [nodes]
  matchConditions:
    - name: will-run-the-agent
      expression: {{ join " || " $terms | quote }}
    {{- if has "ebs.csi.aws.com/agent-not-ready" (include "csi-node-agent.taintKeys" . | fromJsonArray) }}
    # The EBS driver's DaemonSet skips EKS hybrid nodes, so the gate would wait there for ever.
    - name: can-run-the-ebs-driver
      expression: >-
        object.metadata.?labels[?'eks.amazonaws.com/compute-type'].orValue('') != 'hybrid'
    {{- end }}
    - name: lacks-the-taint
      expression: >-
        !object.?spec.?taints.orValue([]).exists(t, t.key == {{ $key }} && t.effect == 'NoSchedule')
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (has(object.spec.taints) ? [] : [JSONPatch{op: 'add', path: '/spec/taints', value: []}]) +
          [JSONPatch{op: 'add', path: '/spec/taints/-', value: {'key': {{ $key }}, 'effect': 'NoSchedule'}}]
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "csi-node-agent.labels" . | nindent 4 }}
spec:
  policyName: {{ $name | quote }}
{{- end }}
