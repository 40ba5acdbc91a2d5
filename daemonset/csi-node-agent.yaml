# Rendered from daemonset/chart by hack/update. Do not edit.
---
# Source: csi-node-agent/templates/serviceaccount.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "csi-node-agent"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: "csi-node-agent"
    app.kubernetes.io/instance: "csi-node-agent"
    app.kubernetes.io/version: "0.4.0"
    app.kubernetes.io/component: agent
    app.kubernetes.io/part-of: csi-node-agent
    app.kubernetes.io/managed-by: Helm

---
# Source: csi-node-agent/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: csi-node-agent.kube-system
  labels:
    app.kubernetes.io/name: "csi-node-agent"
    app.kubernetes.io/instance: "csi-node-agent"
    app.kubernetes.io/version: "0.4.0"
    app.kubernetes.io/component: agent
    app.kubernetes.io/part-of: csi-node-agent
    app.kubernetes.io/managed-by: Helm
rules:
  # Its own Node's taints and condition. The admission policy confines the patches.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # What kubelet has registered, which drivers exist, and the pods on this node.
  - apiGroups: [storage.k8s.io]
    resources: [csinodes, csidrivers]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # Which CSI drivers are meant for a new node, and whether one that has left will come back.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To count volumes as the scheduler does, and to explain stuck ones.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list]
  # The IAM role of a pod that mounts with its own identity.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get]
  # Which node has a staged claim, in the claim's namespace. The admission policy confines these.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, create, delete]
---
# Source: csi-node-agent/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: csi-node-agent.kube-system
  labels:
    app.kubernetes.io/name: "csi-node-agent"
    app.kubernetes.io/instance: "csi-node-agent"
    app.kubernetes.io/version: "0.4.0"
    app.kubernetes.io/component: agent
    app.kubernetes.io/part-of: csi-node-agent
    app.kubernetes.io/managed-by: Helm
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: csi-node-agent.kube-system
subjects:
  - kind: ServiceAccount
    name: "csi-node-agent"
    namespace: "kube-system"

---
# Source: csi-node-agent/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "csi-node-agent"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: "csi-node-agent"
    app.kubernetes.io/instance: "csi-node-agent"
    app.kubernetes.io/version: "0.4.0"
    app.kubernetes.io/component: agent
    app.kubernetes.io/part-of: csi-node-agent
    app.kubernetes.io/managed-by: Helm
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: "csi-node-agent"
      app.kubernetes.io/instance: "csi-node-agent"
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
      # Two agents never share a node.
      maxSurge: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/instance: csi-node-agent
        app.kubernetes.io/managed-by: Helm
        app.kubernetes.io/name: csi-node-agent
        app.kubernetes.io/part-of: csi-node-agent
        app.kubernetes.io/version: 0.4.0
    spec:
      serviceAccountName: "csi-node-agent"
      automountServiceAccountToken: true
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      terminationGracePeriodSeconds: 300
      # To see the processes that use a mount, and to reach their mount namespaces.
      hostPID: true
      # Daemons outlive this pod, so they cannot depend on its network.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
                - auto
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: "localhost/csi-node-agent:0.4.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --s3
            - --discover-timeout=5m
            - --gate=startup
            - --kubelet-dir=/var/lib/kubelet
            - --listen=:9807
            - --log-format=text
            - --log-level=info
            - --s3-backend=mountpoint
            - --s3-driver-name=s3.csi-node-agent
            - --shutdown-grace=290s
            - --taint-key=csi-node-agent/not-ready
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef:
                  key: key_id
                  name: aws-secret
                  optional: true
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef:
                  key: access_key
                  name: aws-secret
                  optional: true
            - name: AWS_SESSION_TOKEN
              valueFrom:
                secretKeyRef:
                  key: session_token
                  name: aws-secret
                  optional: true
          ports:
            - name: http
              containerPort: 9807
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
            requests:
              cpu: 10m
              memory: 96Mi
          securityContext:
            # CSI sockets and kubelet's folder belong to root.
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            privileged: true
          volumeMounts:
            - name: kubelet
              mountPath: "/var/lib/kubelet"
              mountPropagation: Bidirectional
            - name: run
              mountPath: /run/csi-node-agent
      volumes:
        # Plugins' sockets, the registration folder and pods' volumes.
        - name: kubelet
          hostPath:
            path: "/var/lib/kubelet"
            type: Directory
        # The socket behind `status` and `explain`.
        - name: run
          emptyDir: {}

---
# Source: csi-node-agent/templates/csidriver.yaml
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: "s3.csi-node-agent"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/instance: csi-node-agent
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: csi-node-agent
    app.kubernetes.io/part-of: csi-node-agent
    app.kubernetes.io/version: 0.4.0
spec:
  attachRequired: false
  # kubelet then names the pod and its service account, so a volume's author cannot forge them.
  podInfoOnMount: true
  # Republishing delivers fresh tokens and Secrets.
  requiresRepublish: true
  # The driver applies a pod's fsGroup itself. kubelet must never walk a bucket to chown it.
  fsGroupPolicy: None
  volumeLifecycleModes:
    - Persistent
  tokenRequests:
    - audience: sts.amazonaws.com
      expirationSeconds: 3600
    - audience: pods.eks.amazonaws.com
      expirationSeconds: 3600

---
# Source: csi-node-agent/templates/admission-policy.yaml
# RBAC can only let the agent patch every field of every Node. This narrows that to its own Node,
# its taints, its condition and the autoscalers' annotations.
# It binds this release's service account and nobody else.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "csi-node-agent.kube-system"
  labels:
    app.kubernetes.io/name: "csi-node-agent"
    app.kubernetes.io/instance: "csi-node-agent"
    app.kubernetes.io/version: "0.4.0"
    app.kubernetes.io/component: agent
    app.kubernetes.io/part-of: csi-node-agent
    app.kubernetes.io/managed-by: Helm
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
      expression: request.userInfo.username == "system:serviceaccount:kube-system:csi-node-agent"
  variables:
    - name: keys
      expression: "[\"csi-node-agent/not-ready\",\"s3.csi-node-agent/agent-not-ready\"]"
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
      expression: "[\"karpenter.sh/do-not-disrupt\",\"cluster-autoscaler.kubernetes.io/scale-down-disabled\"]"
    - name: free
      expression: variables.guards + ["csi-node-agent/set-for-uploads"]
    - name: notes
      expression: object.metadata.?annotations.orValue({})
    - name: oldNotes
      expression: oldObject.metadata.?annotations.orValue({})
    - name: listed
      expression: variables.notes[?'csi-node-agent/set-for-uploads'].orValue('').split(',')
    - name: oldListed
      expression: variables.oldNotes[?'csi-node-agent/set-for-uploads'].orValue('').split(',')
  validations:
    - expression: >-
        object.metadata.name in
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: csi-node-agent may change only the Node that its pod runs on
      reason: Forbidden
    - expression: >-
        variables.taints.filter(t, !(t.key in variables.keys)) ==
        variables.oldTaints.filter(t, !(t.key in variables.keys))
      message: "csi-node-agent may change only these taints: csi-node-agent/not-ready, s3.csi-node-agent/agent-not-ready"
      reason: Forbidden
    - expression: >-
        variables.taints.all(t, t in variables.oldTaints ||
        (t.key == "csi-node-agent/not-ready" && t.effect == 'NoSchedule'))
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
    - expression: >-
        variables.new.metadata.all(field, field in ['managedFields', 'annotations'] || field in variables.old.metadata) &&
        variables.old.metadata.all(field, field in ['managedFields', 'annotations'] ||
        (field in variables.new.metadata && variables.new.metadata[field] == variables.old.metadata[field]))
      message: csi-node-agent may not make this change to a Node's metadata
      reason: Forbidden
    - expression: >-
        variables.new.spec.all(field, field in ['taints'] || field in variables.old.spec) &&
        variables.old.spec.all(field, field in ['taints'] ||
        (field in variables.new.spec && variables.new.spec[field] == variables.old.spec[field]))
      message: csi-node-agent may not make this change to a Node's spec
      reason: Forbidden
    - expression: >-
        variables.new.status.all(field, field in ['conditions'] || field in variables.old.status) &&
        variables.old.status.all(field, field in ['conditions'] ||
        (field in variables.new.status && variables.new.status[field] == variables.old.status[field]))
      message: csi-node-agent may not make this change to a Node's status
      reason: Forbidden
---
# Source: csi-node-agent/templates/admission-policy.yaml
# RBAC cannot limit `create` to some names. This keeps the agent from the Leases of nodes and of
# schedulers, and from speaking for another node. It may delete any claim's exclusive Lease, since
# that is how a dead node gives way, and a policy cannot see whether a Node is dead.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "csi-node-agent.kube-system.leases"
  labels:
    app.kubernetes.io/name: "csi-node-agent"
    app.kubernetes.io/instance: "csi-node-agent"
    app.kubernetes.io/version: "0.4.0"
    app.kubernetes.io/component: agent
    app.kubernetes.io/part-of: csi-node-agent
    app.kubernetes.io/managed-by: Helm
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
      expression: request.userInfo.username == "system:serviceaccount:kube-system:csi-node-agent"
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
# Source: csi-node-agent/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "csi-node-agent.kube-system"
  labels:
    app.kubernetes.io/name: "csi-node-agent"
    app.kubernetes.io/instance: "csi-node-agent"
    app.kubernetes.io/version: "0.4.0"
    app.kubernetes.io/component: agent
    app.kubernetes.io/part-of: csi-node-agent
    app.kubernetes.io/managed-by: Helm
spec:
  policyName: "csi-node-agent.kube-system"
  validationActions: [Deny]
---
# Source: csi-node-agent/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "csi-node-agent.kube-system.leases"
  labels:
    app.kubernetes.io/name: "csi-node-agent"
    app.kubernetes.io/instance: "csi-node-agent"
    app.kubernetes.io/version: "0.4.0"
    app.kubernetes.io/component: agent
    app.kubernetes.io/part-of: csi-node-agent
    app.kubernetes.io/managed-by: Helm
spec:
  policyName: "csi-node-agent.kube-system.leases"
  validationActions: [Deny]
