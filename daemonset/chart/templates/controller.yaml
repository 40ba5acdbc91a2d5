{{- /* The values of an earlier release, which --reuse-values keeps, have no controller. */ -}}
{{- if (.Values.controller).enabled }}
{{- if not .Values.s3.enabled }}
{{- fail "controller.enabled needs s3.enabled: the controller takes the S3 driver's settings from this release" }}
{{- end }}
{{- $controller := .Values.controller }}
{{- $annotations := $controller.podAnnotations | default dict | deepCopy }}
{{- with .Values.s3.caBundle }}
{{- $_ := set $annotations "checksum/ca-bundle" (sha256sum .) }}
{{- end }}
{{- $unprivileged := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "csi-node-agent.controllerName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "csi-node-agent.controllerLabels" . | nindent 4 }}
spec:
  replicas: {{ int $controller.replicas }}
  selector:
    matchLabels:
      {{- include "csi-node-agent.controllerSelectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "csi-node-agent.controllerLabels" . | fromYaml) ($controller.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "csi-node-agent.controllerAccount" . | quote }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      {{- with $controller.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") ($controller.nodeSelector | default dict) | toYaml | nindent 8 }}
      {{- with $controller.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $controller.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      # One user for both containers, since only its owner can use the socket.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: controller
          image: {{ include "csi-node-agent.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "csi-node-agent.controllerArgs" . | nindent 12 }}
          env:
            {{- include "csi-node-agent.driverKeys" . | nindent 12 }}
            {{- with concat (.Values.extraEnv | default list) ($controller.extraEnv | default list) }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml ($controller.resources | default dict) | nindent 12 }}
          securityContext:
            {{- toYaml $unprivileged | nindent 12 }}
          volumeMounts:
            - name: socket
              mountPath: /csi
            {{- if .Values.s3.caBundle }}
            - name: ca-bundle
              mountPath: /etc/csi-node-agent
              readOnly: true
            {{- end }}
            {{- with $controller.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        - name: csi-provisioner
          image: {{ quote $controller.provisioner.image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --csi-address=/csi/csi.sock
            # The claim's name and namespace, for prefixPattern.
            - --extra-create-metadata
            - --leader-election
            - --http-endpoint=:8080
            # A deletion that takes longer goes on, and a later call finds it done.
            - --timeout=2m
            # Each call has a client and a page of keys in the controller's memory.
            - --worker-threads=8
            {{- with $controller.provisioner.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: 8080
          # It listens only once the controller has answered it.
          readinessProbe:
            tcpSocket:
              port: metrics
            periodSeconds: 5
          livenessProbe:
            httpGet:
              path: /healthz/leader-election
              port: metrics
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml ($controller.provisioner.resources | default dict) | nindent 12 }}
          securityContext:
            {{- toYaml $unprivileged | nindent 12 }}
          volumeMounts:
            - name: socket
              mountPath: /csi
      volumes:
        - name: socket
          emptyDir: {}
        {{- if .Values.s3.caBundle }}
        - name: ca-bundle
          configMap:
            name: {{ include "csi-node-agent.fullname" . }}-ca-bundle
        {{- end }}
        {{- with $controller.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
