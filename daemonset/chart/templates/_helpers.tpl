{{/* A parent chart's alias becomes the chart's name, and may be written like csiAgent. */}}
{{- define "csi-node-agent.name" -}}
{{- .Values.nameOverride | default (.Chart.Name | lower | replace "_" "-") | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{/* A long name ends in a hash, so that two releases cannot be cut to the same one. */}}
{{- define "csi-node-agent.fullname" -}}
{{- $name := include "csi-node-agent.name" . -}}
{{- $full := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) -}}
{{- $full = .Values.fullnameOverride | default $full -}}
{{- if gt (len $full) 63 -}}
{{- $full = printf "%s-%s" ($full | trunc 54 | trimSuffix ".") ($full | sha256sum | trunc 8) -}}
{{- end -}}
{{- $full -}}
{{- end -}}

{{/* For cluster-scoped objects: releases in two namespaces may have the same name. */}}
{{- define "csi-node-agent.clusterName" -}}
{{- include "csi-node-agent.fullname" . }}.{{ .Release.Namespace -}}
{{- end -}}

{{- define "csi-node-agent.selectorLabels" -}}
app.kubernetes.io/name: {{ include "csi-node-agent.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "csi-node-agent.labels" -}}
{{- $own := include "csi-node-agent.ownLabels" . -}}
{{- $own -}}
{{- range $key, $value := .Values.commonLabels }}
{{- if not (hasKey (fromYaml $own) $key) }}
{{ toJson $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "csi-node-agent.ownLabels" -}}
{{ include "csi-node-agent.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/component: agent
app.kubernetes.io/part-of: csi-node-agent
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "csi-node-agent.serviceAccountName" -}}
{{- $fallback := .Values.serviceAccount.create | ternary (include "csi-node-agent.fullname" .) "" -}}
{{- .Values.serviceAccount.name | default $fallback | required "serviceAccount.create=false needs serviceAccount.name: the default account must not get the agent's rights" -}}
{{- end -}}

{{- define "csi-node-agent.image" -}}
{{- with .Values.image -}}
{{- if .digest -}}
{{ .repository }}@{{ .digest }}
{{- else -}}
{{ .repository }}:{{ include "csi-node-agent.text" (.tag | default $.Chart.AppVersion) }}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Helm reads numbers as floats, and would print 20250101 as 2.0250101e+07. */}}
{{- define "csi-node-agent.text" -}}
{{- kindIs "string" . | ternary . (int64 .) -}}
{{- end -}}

{{/* YAML reads a bare on or off as a boolean. */}}
{{- define "csi-node-agent.repairMode" -}}
{{- $mode := toString .Values.repair.mode -}}
{{- get (dict "true" "on" "false" "off") $mode | default $mode -}}
{{- end -}}

{{/* Every taint key that the agent may lift, as a JSON list. */}}
{{- define "csi-node-agent.taintKeys" -}}
{{- $drivers := concat (.Values.gate.drivers | default list) (.Values.gate.register | default list) -}}
{{- if .Values.s3.enabled -}}
{{- $drivers = append $drivers .Values.s3.driverName -}}
{{- end -}}
{{- $keys := list .Values.gate.taintKey -}}
{{- range $drivers -}}
{{- $keys = append $keys (printf "%s/agent-not-ready" (splitList "=" . | first | lower)) -}}
{{- end -}}
{{- $keys | uniq | toJson -}}
{{- end -}}
