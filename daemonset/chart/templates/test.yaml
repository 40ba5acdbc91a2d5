{{- /* `helm test`. Only the pod is a hook: Helm can neither order a volume's removal nor show its log. */}}
{{- if and (.Values.test).bucketName (not .Values.cleanup) }}
{{- if not .Values.s3.enabled }}
{{- fail "test.bucketName needs s3.enabled" }}
{{- end }}
{{- $test := .Values.test }}
{{- $pod := printf "%s-test" (include "csi-node-agent.fullname" . | trunc 58 | trimSuffix ".") }}
{{- /* A PersistentVolume cannot change, so other settings get another one. */}}
{{- $volume := printf "%s-%s" $pod (list $test .Values.s3.driverName .Release.Name .Release.Namespace | toJson | sha256sum | trunc 8) }}
{{- /* Under a name of its own, or the DaemonSet's selector would match the pod. */}}
{{- $labels := merge (dict "app.kubernetes.io/name" "csi-node-agent-test" "app.kubernetes.io/component" "test") (include "csi-node-agent.labels" . | fromYaml) }}
{{- $options := list "allow-delete" "allow-overwrite" "metadata-ttl minimal" }}
{{- $kind := ternary "staged" .Values.s3.backend (eq ($test.writeMode | default "direct") "staged") }}
{{- if eq $kind "mountpoint" }}
{{- $options = append $options "incremental-upload" }}
{{- end -}}
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $volume }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  accessModes: [ReadWriteMany]
  capacity:
    storage: 1Gi
  claimRef:
    namespace: {{ .Release.Namespace | quote }}
    name: {{ $volume }}
  mountOptions:
    {{- concat $options ($test.mountOptions | default list) | toYaml | nindent 4 }}
  csi:
    driver: {{ quote .Values.s3.driverName }}
    volumeHandle: {{ $volume }}
    volumeAttributes:
      bucketName: {{ printf "s3://%s/csi-node-agent-test/" ($test.bucketName | trimPrefix "s3://" | trimSuffix "/") | toJson }}
      {{- if eq $kind "staged" }}
      writeMode: staged
      stagingSize: 64Mi
      {{- else }}
      # To find out whether it does. The volume holds only the test's own files.
      storeSupports: rename,append
      {{- end }}
    {{- with $test.secretName }}
    nodePublishSecretRef:
      namespace: {{ $.Release.Namespace | quote }}
      name: {{ quote . }}
    {{- end }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $volume }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  volumeName: {{ $volume }}
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $pod }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  nodeSelector:
    {{- merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict) | toYaml | nindent 4 }}
  affinity:
    nodeAffinity:
      {{- (include "csi-node-agent.affinity" . | fromYaml).nodeAffinity | toYaml | nindent 6 }}
  tolerations:
    {{- .Values.tolerations | default list | toYaml | nindent 4 }}
  {{- with .Values.imagePullSecrets }}
  imagePullSecrets:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    seccompProfile:
      type: RuntimeDefault
  containers:
    - name: test
      image: {{ include "csi-node-agent.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command:
        - python3
        - -uc
        - |
          {{- .Files.Get "files/bucket_test.py" | nindent 10 }}
      args:
        {{- concat (list "/data" $kind) (.Values.s3.storeSupports | default list) | toYaml | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: {{ $volume }}
{{- end }}
