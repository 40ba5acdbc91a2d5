{{- $s3 := .Values.s3.enabled }}
{{- $hostAccess := or $s3 .Values.hostAccess }}
{{- $caBundle := and $s3 .Values.s3.caBundle }}
{{- $cacheDir := and $s3 .Values.s3.cacheDir }}
{{- $annotations := .Values.podAnnotations | default dict | deepCopy }}
{{- if $caBundle }}
{{- $_ := set $annotations "checksum/ca-bundle" (sha256sum $caBundle) }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "csi-node-agent.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "csi-node-agent.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "csi-node-agent.selectorLabels" . | nindent 6 }}
  updateStrategy:
    type: {{ .Values.updateStrategy.type }}
    {{- if eq .Values.updateStrategy.type "RollingUpdate" }}
    rollingUpdate:
      maxUnavailable: {{ .Values.updateStrategy.maxUnavailable }}
      # Two agents never share a node.
      maxSurge: 0
    {{- end }}
  template:
    metadata:
      labels:
        {{- merge (include "csi-node-agent.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "csi-node-agent.serviceAccountName" . | quote }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      {{- if $hostAccess }}
      # To see the processes that use a mount, and to reach their mount namespaces.
      hostPID: true
      {{- end }}
      {{- if $s3 }}
      # Daemons outlive this pod, so they cannot depend on its network.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict) | toYaml | nindent 8 }}
      affinity:
        {{- include "csi-node-agent.affinity" . | nindent 8 }}
      tolerations:
        {{- include "csi-node-agent.tolerations" . | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          image: {{ include "csi-node-agent.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "csi-node-agent.args" . | nindent 12 }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- with and $s3 (include "csi-node-agent.driverKeys" .) }}
            {{- nindent 12 . }}
            {{- end }}
            {{- with and $s3 (include "csi-node-agent.podIdentityEndpoint" .) }}
            - name: EKS_POD_IDENTITY_AGENT_CONTAINER_CREDENTIALS_FULL_URI
              value: {{ quote . }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ int .Values.port }}
          startupProbe:
            httpGet:
              path: /livez
              port: http
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet:
              path: /livez
              port: http
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- include "csi-node-agent.resources" . | nindent 12 }}
          securityContext:
            # CSI sockets and kubelet's folder belong to root.
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            {{- if $hostAccess }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
            {{- end }}
            {{- with .Values.seLinuxOptions }}
            seLinuxOptions:
              {{- toYaml . | nindent 14 }}
            {{- end }}
          volumeMounts:
            - name: kubelet
              mountPath: {{ clean .Values.kubeletDir | quote }}
              mountPropagation: {{ $s3 | ternary "Bidirectional" "HostToContainer" }}
            - name: run
              mountPath: /run/csi-node-agent
            {{- if $cacheDir }}
            - name: cache
              mountPath: /var/cache/csi-node-agent
            {{- end }}
            {{- if $caBundle }}
            - name: ca-bundle
              mountPath: /etc/csi-node-agent
              readOnly: true
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        # Plugins' sockets, the registration folder and pods' volumes.
        - name: kubelet
          hostPath:
            path: {{ clean .Values.kubeletDir | quote }}
            type: Directory
        # The socket behind `status` and `explain`.
        - name: run
          emptyDir: {}
        {{- if $cacheDir }}
        # The daemons' disk caches, which outlive this pod as they do.
        - name: cache
          hostPath:
            path: {{ clean $cacheDir | quote }}
            type: DirectoryOrCreate
        {{- end }}
        {{- if $caBundle }}
        - name: ca-bundle
          configMap:
            name: {{ include "csi-node-agent.fullname" . }}-ca-bundle
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
