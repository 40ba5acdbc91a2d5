{{- define "csi-node-agent.controllerName" -}}
{{- include "csi-node-agent.fullname" . }}-controller
{{- end -}}

{{/* Under a name of their own, or the DaemonSet's selector would match the controller's pods. */}}
{{- define "csi-node-agent.controllerSelectorLabels" -}}
app.kubernetes.io/name: {{ printf "%s-controller" (include "csi-node-agent.name" . | trunc 52) | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "csi-node-agent.controllerLabels" -}}
{{- $own := include "csi-node-agent.controllerSelectorLabels" . | fromYaml -}}
{{- merge $own (dict "app.kubernetes.io/component" "controller") (include "csi-node-agent.labels" . | fromYaml) | toYaml -}}
{{- end -}}

{{- define "csi-node-agent.controllerAccount" -}}
{{- $account := .Values.controller.serviceAccount -}}
{{- $name := $account.name | default ($account.create | ternary (include "csi-node-agent.controllerName" .) "") -}}
{{- if eq $name (include "csi-node-agent.serviceAccountName" .) -}}
{{- fail "controller.serviceAccount.name is the agent's account, which would let every node create volumes and read Secrets; give the controller its own" -}}
{{- end -}}
{{- required "controller.serviceAccount.create=false needs controller.serviceAccount.name" $name -}}
{{- end -}}

{{/* The agent's own flags that the controller shares, so that both judge a volume and find its store alike. */}}
{{- define "csi-node-agent.controllerArgs" -}}
{{- $shared := "^--(log-|default-|store-supports|s3-(driver-name|allow-option|ca-bundle|secret-endpoint|inline-endpoint))" -}}
{{- $args := list "controller" "--endpoint=unix:///csi/csi.sock" -}}
{{- $valueFollows := false -}}
{{- range include "csi-node-agent.args" . | fromYamlArray -}}
{{- $wanted := regexMatch $shared . -}}
{{- if or $wanted $valueFollows -}}
{{- $args = append $args . -}}
{{- end -}}
{{- $valueFollows = and $wanted (not (contains "=" .)) -}}
{{- end -}}
{{- concat $args (.Values.controller.extraArgs | default list) | toYaml -}}
{{- end -}}

{{/*
The Secrets that csi-provisioner may read, as JSON: their names by namespace, where "" is every
namespace. They are those of controller.secrets, and those that the chart's classes name.
*/}}
{{- define "csi-node-agent.controllerSecrets" -}}
{{- $secrets := .Values.controller.secrets | default list -}}
{{- range $class := .Values.storageClasses -}}
{{- range list "csi.storage.k8s.io/provisioner-secret" "csi.storage.k8s.io/secret" -}}
{{- $name := get $class.parameters (printf "%s-name" .) | toString -}}
{{- $namespace := get $class.parameters (printf "%s-namespace" .) | toString -}}
{{- if and $name $namespace (not (contains "${" $name)) -}}
{{- $secrets = append $secrets (dict "name" $name "namespace" (contains "${" $namespace | ternary "" $namespace)) -}}
{{- else if and $name $namespace -}}
{{- $listed := false -}}
{{- range $.Values.controller.secrets -}}
{{- $listed = or $listed (not .namespace) (eq (toString .namespace) $namespace) (contains "${" $namespace) -}}
{{- end -}}
{{- if not $listed -}}
{{- fail (printf "storageClasses: class %s has the Secret %s, and a role cannot follow a variable. List those Secrets in controller.secrets, where the name \"*\" means all in a namespace" $class.name $name) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $names := dict -}}
{{- range $secrets -}}
{{- $namespace := .namespace | default "" -}}
{{- $_ := set $names $namespace (append (get $names $namespace | default list) .name | uniq) -}}
{{- end -}}
{{- toJson $names -}}
{{- end -}}
