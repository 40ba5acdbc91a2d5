{{/* The flags of `csi-node-agent run`, as a YAML list. */}}
{{- define "csi-node-agent.args" -}}
{{- $grace := int .Values.terminationGracePeriodSeconds -}}
{{- $repair := include "csi-node-agent.repairMode" . -}}
{{- $flags := dict
  "kubelet-dir" .Values.kubeletDir
  "listen" (printf ":%d" (int .Values.port))
  "log-level" .Values.log.level
  "log-format" .Values.log.format
  "shutdown-grace" (printf "%ds" (max (sub $grace 10) (div $grace 2)))
  "stuck-after" .Values.stuckAfter
  "gate" .Values.gate.mode
  "taint-key" .Values.gate.taintKey
  "s3-driver-name" .Values.s3.driverName
  "discover-timeout" .Values.gate.discoverTimeout
  "driver" .Values.gate.drivers
  "register" .Values.gate.register -}}
{{- if ne $repair "off" -}}
{{- $flags = merge $flags (dict "repair" $repair) -}}
{{- $_ := set $flags "repair-grace" .Values.repair.grace -}}
{{- end -}}
{{- $args := .Values.cleanup | default false | ternary (list "cleanup" "--wait") (list "run") -}}
{{- $args = append $args (.Values.s3.enabled | ternary "--s3" "--no-s3") -}}
{{- if eq (toString .Values.gate.discover) "false" -}}
{{- $args = append $args "--no-discover" -}}
{{- end -}}
{{- if .Values.s3.enabled -}}
{{- with .Values.s3 -}}
{{- $defaults := .defaults | default dict -}}
{{- $flags = merge $flags (dict
  "s3-backend" .backend
  "mount-budget" .mountBudget
  "mount-memory-limit" .mountMemoryLimit
  "max-volumes" .maxVolumes
  "max-daemons" .maxDaemons
  "mount-metrics-port" .metricsPort
  "replace-outdated" .replaceOutdated
  "mount-hold" .mountHold
  "mount-drain" .mountDrain
  "mount-linger" .mountLinger
  "store-supports" .storeSupports
  "s3-secret-endpoint" .secretEndpoints
  "default-mount-option" $defaults.mountOptions
  "default-endpoint" $defaults.endpoint
  "default-https-proxy" $defaults.httpsProxy
  "default-no-proxy" (kindIs "slice" $defaults.noProxy | ternary (join "," $defaults.noProxy) $defaults.noProxy)
  "s3-allow-option" .allowOptions) -}}
{{- if .cacheDir -}}
{{- $_ := set $flags "cache-dir" "/var/cache/csi-node-agent" -}}
{{- end -}}
{{- if eq (toString .mountHeadStart) "false" -}}
{{- $args = append $args "--no-mount-head-start" -}}
{{- end -}}
{{- if .caBundle -}}
{{- $_ := set $flags "s3-ca-bundle" "/etc/csi-node-agent/ca.pem" -}}
{{- end -}}
{{- if .inlineVolumes.enabled -}}
{{- $args = append $args "--s3-inline-volumes" -}}
{{- $_ := set $flags "s3-inline-endpoint" .inlineVolumes.endpoints -}}
{{- $_ := set $flags "s3-inline-staging-size" .inlineVolumes.stagingSize -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- range $flag, $given := $flags -}}
{{- if not (kindIs "invalid" $given) -}}
{{- range kindIs "slice" $given | ternary $given (list $given) -}}
{{- /* kubelet expands $(NAME) in arguments, and reads $$ as $. */ -}}
{{- $args = append $args (printf "--%s=%s" $flag (include "csi-node-agent.text" . | replace "$" "$$")) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- include "csi-node-agent.checkExtraArgs" . -}}
{{- concat $args (.Values.extraArgs | default list) | toYaml -}}
{{- end -}}

{{/* The policies, roles, mounts and probes follow these values, and would not follow a flag. */}}
{{- define "csi-node-agent.checkExtraArgs" -}}
{{- $values := dict
  "--gate" "gate.mode"
  "--taint-key" "gate.taintKey"
  "--driver" "gate.drivers"
  "--register" "gate.register"
  "--s3" "s3.enabled"
  "--no-s3" "s3.enabled"
  "--s3-driver-name" "s3.driverName"
  "--s3-inline-volumes" "s3.inlineVolumes.enabled"
  "--cache-dir" "s3.cacheDir"
  "--repair" "repair.mode"
  "--kubelet-dir" "kubeletDir"
  "--listen" "port" -}}
{{- range .Values.extraArgs -}}
{{- $flag := splitList "=" . | first -}}
{{- with get $values $flag -}}
{{- fail (printf "extraArgs: other objects of the chart depend on %s; set the value %s instead" $flag .) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* The driver's static keys, as entries of a container's env. */}}
{{- define "csi-node-agent.driverKeys" -}}
{{- $entries := list -}}
{{- range $variable, $key := dict "AWS_ACCESS_KEY_ID" "key_id" "AWS_SECRET_ACCESS_KEY" "access_key" "AWS_SESSION_TOKEN" "session_token" -}}
{{- $source := dict "name" $.Values.s3.credentialsSecret "key" $key "optional" true -}}
{{- $entries = append $entries (dict "name" $variable "valueFrom" (dict "secretKeyRef" $source)) -}}
{{- end -}}
{{- if .Values.s3.credentialsSecret }}{{ toYaml $entries }}{{ end -}}
{{- end -}}

{{- define "csi-node-agent.podIdentityEndpoint" -}}
{{- if kindIs "string" .Values.s3.podIdentityEndpoint -}}
{{- .Values.s3.podIdentityEndpoint -}}
{{- else if contains "-eks" .Capabilities.KubeVersion.Version -}}
http://169.254.170.23/v1/credentials
{{- end -}}
{{- end -}}

{{/* The user's tolerations, widened so that the agent reaches the taints that it lifts and outlasts a drain. */}}
{{- define "csi-node-agent.tolerations" -}}
{{- $keys := include "csi-node-agent.taintKeys" . | fromJsonArray -}}
{{- $tolerations := .Values.tolerations | default list -}}
{{- range $tolerations -}}
{{- if and (hasKey . "tolerationSeconds") (or (not .key) (has .key $keys)) -}}
{{- fail "tolerations: remove tolerationSeconds from the toleration that covers the startup taint, or a NoExecute taint would evict and restart the agent for ever" -}}
{{- end -}}
{{- end -}}
{{- if not (has (dict "operator" "Exists") $tolerations) -}}
{{- $drains := list "karpenter.sh/disrupted" "karpenter.sh/disruption" "ToBeDeletedByClusterAutoscaler" -}}
{{- range concat $keys $drains -}}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") -}}
{{- end -}}
{{- end -}}
{{- toYaml $tolerations -}}
{{- end -}}

{{/* Node selector terms are alternatives, so each of them must exclude the nodes that AWS runs. */}}
{{- define "csi-node-agent.affinity" -}}
{{- $exclusion := dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate" "auto") -}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $affinity := .Values.affinity | default dict | deepCopy -}}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" list $affinity | default (list dict) -}}
{{- range $terms -}}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $exclusion) -}}
{{- end -}}
{{- mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) | toYaml -}}
{{- end -}}

{{- define "csi-node-agent.resources" -}}
{{- $resources := .Values.resources | default dict | deepCopy -}}
{{- if and .Values.s3.enabled .Values.s3.reserveBudget -}}
{{- $budget := .Values.s3.mountBudget | required "s3.reserveBudget needs s3.mountBudget: a request cannot follow the node's size" -}}
{{- $resources = merge $resources (dict "requests" (dict "memory" "0")) -}}
{{- /* A limit grows too, because it may not be below the request. */ -}}
{{- range $resources -}}
{{- if hasKey . "memory" -}}
{{- $sum := addf (include "csi-node-agent.bytes" .memory) (include "csi-node-agent.bytes" $budget) -}}
{{- $_ := set . "memory" (printf "%dMi" (divf $sum 1048576 | ceil | int64)) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end -}}

{{- define "csi-node-agent.bytes" -}}
{{- $text := include "csi-node-agent.text" . | trimSuffix "B" -}}
{{- if not (regexMatch "^[0-9]+(\\.[0-9]+)?([KMGT]i|[kMGT])?$" $text) -}}
{{- fail (printf "resources: cannot add s3.mountBudget to %q; write it like 96Mi" $text) -}}
{{- end -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $number := regexFind "^[0-9.]+" $text -}}
{{- mulf $number (get $units (trimPrefix $number $text)) | ceil | int64 -}}
{{- end -}}
