{{- if eq (toString .Values.enabled) "false" }}
{{- fail "enabled=false works only through a parent chart: add `condition: csi-node-agent.enabled`, or the same with your alias, to its dependency" }}
{{- end }}
{{- /*
Chart.yaml's kubeVersion would not do. Helm ignores it in a subchart, and `helm template` judges it
by a version that it makes up. Only a real cluster's API versions name kinds.
*/}}
{{- with .Capabilities }}
{{- if and (.APIVersions.Has "apps/v1/DaemonSet") (semverCompare "<1.30.0-0" .KubeVersion.Version) }}
{{- fail (printf "the chart needs Kubernetes 1.30 or newer, and this is %s" .KubeVersion.Version) }}
{{- end }}
{{- end }}
