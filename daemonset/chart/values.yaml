# For a parent chart's `condition: csi-node-agent.enabled`.
enabled: true

image:
  # A released chart names its own image. From a checkout, build the Dockerfile and name yours.
  repository: localhost/csi-node-agent
  # Empty means the chart's appVersion.
  tag: ""
  # Like sha256:...; it wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
# Like [{name: my-registry}].
imagePullSecrets: []

nameOverride: ""
fullnameOverride: ""
# Labels for every object and pod. They cannot replace the chart's own.
commonLabels: {}

# kubelet's --root-dir. It is mounted at the same path in the pod.
kubeletDir: /var/lib/kubelet

gate:
  # startup: lift the taint when storage is ready.
  # continuous: also put it back while storage is not ready.
  # observe: report only, and change no taint.
  mode: startup
  # The taint that your nodes start with.
  taintKey: csi-node-agent/not-ready
  # Wait for each CSI driver whose DaemonSet is meant for the node.
  discover: true
  # The longest that such a driver, or any driver's restart, holds a node.
  discoverTimeout: 5m
  # CSI drivers to wait for without end, each NAME or NAME=SOCKET.
  # The built-in S3 driver is required whenever it is enabled.
  drivers: []
  # Drivers that the agent registers with kubelet, in place of their registrar sidecar.
  register: []

s3:
  # The built-in S3 driver. It makes the pod privileged, in the host's PID and network namespaces.
  enabled: true
  # mountpoint or rclone. The image must be the Dockerfile target of the same name.
  backend: mountpoint
  # s3.csi.aws.com serves that driver's PersistentVolumes unchanged.
  driverName: s3.csi-node-agent
  # Memory for all of a node's daemons together, like 4Gi. null: a quarter of the node's.
  mountBudget: null
  # Add mountBudget to the pod's memory request. Daemons run outside the pod's cgroup, so
  # the scheduler does not otherwise leave room for them.
  reserveBudget: false
  # One daemon's memory ceiling, unless its PersistentVolume sets one. null: a third of the
  # budget, and at least 2Gi.
  mountMemoryLimit: null
  # The volume limit that the scheduler sees. null: one per 256Mi of the budget,
  # and at least 16 unless the budget is set.
  # A new, empty node raises that for a pod with more volumes. none advertises no limit.
  maxVolumes: null
  # The most daemons on a node. null: twice the volume limit.
  maxDaemons: null
  # A folder on the node for disk caches, such as a local NVMe disk's. null: kubelet's disk.
  cacheDir: null
  # The port on the node's loopback to which daemons post their I/O metrics, or 0. null: 9817.
  metricsPort: null
  # Which outdated daemons are replaced unasked: never, read-only or all. null: read-only.
  replaceOutdated: null
  # How long callers wait for a dead daemon's heal before they fail. null: 10s.
  mountHold: null
  # How long a replaced daemon serves its open files before a relay may take over. null: 1m.
  mountDrain: null
  # How long an unused daemon and its cache are kept for the next pod, like 10m. null: not at all.
  mountLinger: null
  # Start a PV's daemon as soon as its pod is bound to the node, which makes the pod start sooner.
  mountHeadStart: true
  # A Secret in the release's namespace with the driver's static keys: key_id, access_key and
  # optionally session_token. It need not exist. It is read when the pod starts.
  credentialsSecret: aws-secret
  # Where volumes with a pod's own identity reach the EKS Pod Identity Agent. null means
  # http://169.254.170.23/v1/credentials if helm sees an EKS cluster, and otherwise nowhere.
  podIdentityEndpoint: null
  # PEM certificates that daemons trust besides the image's: --set-file s3.caBundle=ca.pem
  caBundle: ""
  # Mount options to allow besides the built-in list.
  allowOptions: []
  # For every volume that does not say otherwise. See docs/volumes.md.
  defaults:
    # The store, like https://s3.example.com. null: AWS_ENDPOINT_URL in extraEnv, or else AWS.
    endpoint: null
    # Like [region eu-west-1, force-path-style].
    mountOptions: []
    # Like http://proxy.example.com:3128. null: HTTPS_PROXY in extraEnv. Put one that has a
    # password in extraEnv, as CSI_NODE_AGENT_DEFAULT_HTTPS_PROXY from a Secret.
    httpsProxy: null
    # What bypasses the proxy, like [.example.com, 10.0.0.0/8]. null: NO_PROXY in extraEnv.
    noProxy: null
  # What your store really does, like [rename, append]. The agent tries it first: see
  # docs/volumes.md. With a default endpoint it holds only for that store. AWS's needs none.
  storeSupports: []
  # The endpoint URLs that a volume's Secret may name, besides the default one.
  secretEndpoints: []
  inlineVolumes:
    # Serve `csi:` volumes written in pod specs. They never get the driver's identity.
    enabled: false
    # The endpoint URLs that they may name.
    endpoints: []
    # Let them have `writeMode: staged`, each with at most this much of the node's disk, like 1Gi.
    stagingSize: null
  csiDriver:
    # A cluster has one CSIDriver object for each driver name. Set this to false in every
    # release but one, or if something else owns the object.
    create: true
    labels: {}
    # Have kubelet pass pods' tokens as secrets, not as volume context. Needs Kubernetes 1.35.
    tokenInSecrets: false
    # Have the scheduler keep pods with S3 volumes off nodes where the driver is not registered.
    # Needs Kubernetes 1.35 and its VolumeLimitScaling feature gate; left out on older clusters.
    preventPodSchedulingIfMissing: false
    # How long pods' tokens last, at least 600. kubelet renews none for a Terminating pod, so
    # raise it for pods that use their own identity during a grace period of over 10 minutes.
    tokenExpirationSeconds: 3600

controller:
  # Give claims their volumes: an unprivileged Deployment. See docs/claims.md.
  # A cluster needs it in one release for each driver name.
  enabled: false
  replicas: 1
  provisioner:
    # Kubernetes' own sidecar, which turns claims into calls to the controller.
    image: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
    extraArgs: []
    resources:
      requests:
        cpu: 10m
        memory: 48Mi
  # Provisioner Secrets that it may read, besides those that storageClasses name, like
  # [{namespace: storage, name: s3-keys}]. No namespace means every one; the name "*" means all.
  secrets: []
  serviceAccount:
    create: true
    # Empty means the release's full name and -controller. Required when create is false.
    name: ""
    # Like eks.amazonaws.com/role-arn, for classes with onDelete: delete and no Secret.
    annotations: {}
  resources:
    requests:
      cpu: 10m
      memory: 128Mi
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  # The controller also gets the agent's extraEnv, and its flags that are about volumes.
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# StorageClasses to create, like [{name: s3, parameters: {bucketName: example-bucket}}]. Each can
# also have mountOptions, reclaimPolicy, volumeBindingMode, labels and annotations.
storageClasses: []

# With S3 off, make the pod privileged, in the host's PID namespace, so that it can name the
# process that holds a mount and prove that a repair is safe. S3 implies it.
hostAccess: false

# How long a volume may take to attach, unmount or detach before it is reported. null: 2m.
stuckAfter: null

repair:
  # off, dry-run or on. "on" deletes this node's leaked VolumeAttachments, and grants that verb.
  mode: "off"
  # How long an attachment must have been reported as leaked. null: 10m.
  grace: null

# Run `csi-node-agent cleanup` in place of the agent: the step before `helm uninstall`.
# Each pod turns Ready when its node is clean. See docs/uninstall.md.
cleanup: false

test:
  # The bucket that `helm test` tries, or BUCKET/FOLDER. It adds a volume and a claim to the release.
  bucketName: ""
  # Like [region eu-west-1].
  mountOptions: []
  # A Secret in the release's namespace with the bucket's keys. Empty means the driver's identity.
  secretName: ""
  # The kind of volume that it tries: direct or staged.
  writeMode: direct

admissionPolicy:
  # Let the agent change only its own Node, and there only its taints and its condition.
  enabled: true
  # Taint nodes as they are created. Needs MutatingAdmissionPolicy in the cluster.
  taintNewNodes: false

serviceAccount:
  create: true
  # Empty means the release's full name. Required when create is false.
  name: ""
  # Like eks.amazonaws.com/role-arn, to give the driver an IAM role.
  annotations: {}

rbac:
  create: true

# The port of /healthz, /readyz and /metrics. With S3 on it is a port of the node.
port: 9807

log:
  # debug, info, warning or error.
  level: info
  # text or json.
  format: text

# The agent's own use. Daemons count against s3.mountBudget instead.
resources:
  requests:
    cpu: 10m
    memory: 96Mi

# The nodes of this release. Releases must not overlap.
nodeSelector: {}
# Fargate and EKS Auto Mode nodes are excluded on top of whatever is set here.
affinity: {}
# If you narrow these, the chart adds the taints that the agent lifts and those of drains.
tolerations:
  - operator: Exists
priorityClassName: system-node-critical

updateStrategy:
  # RollingUpdate or OnDelete. Mounts stay up while the agent is replaced.
  type: RollingUpdate
  maxUnavailable: 10%

# On a draining node the agent stays this long for terminating pods' S3 volumes; otherwise it
# exits at once. Keep it above your S3 workloads' own grace periods.
terminationGracePeriodSeconds: 300

# The container's SELinux context, like {type: super_t}.
seLinuxOptions: {}

podLabels: {}
podAnnotations: {}
# More flags for `csi-node-agent run`, like --mount-timeout=90s.
extraArgs: []
# Like [{name: AWS_REGION, value: eu-west-1}].
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# These two need the Prometheus Operator's custom resources.
podMonitor:
  enabled: false
  interval: 30s
  # Labels that your Prometheus selects monitors by.
  labels: {}
prometheusRule:
  # The rules cover every release, so enable them in one.
  enabled: false
  labels: {}
  # Where you publish docs/reference/reasons.md. Each alert links to a section of it.
  runbookUrl: docs/reference/reasons.md
