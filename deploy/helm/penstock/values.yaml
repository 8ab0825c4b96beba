# docs/deploying.md shows how to use the chart. A value that it would not use is an error.

image:
  repository: penstock
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 2

# The proxy forwards requests to `config.upstreams`.
proxy:
  enabled: true
  # Also labels, nodePort, appProtocol, and fields of a Service's spec, such as externalTrafficPolicy.
  service: {type: ClusterIP, port: 80, annotations: {}}

# The decision service answers other proxies. It also needs `config.decisions.callers`.
decisions:
  enabled: false
  # As the proxy's, without the fields that would expose it outside the cluster.
  service: {port: 8081}

# Any fields of the configuration file. The chart itself sets the listeners' addresses and `rules`.
# `store.gateways` defaults to the number of replicas. Quote a number or a boolean that is meant as text.
# The chart can't see a Redis that only `secretEnv` names, so for one replica set store.redis too, without its password.
config:
  # Kubernetes sends SIGTERM before every node has stopped routing to the pod.
  shutdown_delay: 10s
  shutdown_timeout: 25s
  log: {format: json}
  # A rule that reads `user` needs its source: a header that your ingress sets, or `jwt`.
  # identity: {user: header.x-user-id}

# Keep it above shutdown_delay and shutdown_timeout together.
terminationGracePeriodSeconds: 40

# The rules, as text, which Helm leaves as it is. An upgrade that changes only these restarts no pod.
rules: |
  - {name: per-ip, limit: 100/minute}
# More rule files, by file name, such as those of envoyproxy/ratelimit.
ruleFiles: {}
# A ConfigMap of rule files that you keep yourself. It replaces `rules` and `ruleFiles`.
rulesConfigMap: ""

# A Secret whose keys become environment variables, such as PENSTOCK_ADMIN_TOKEN and PENSTOCK_REDIS.
secretEnv: ""
# Secrets to mount, each as the folder /etc/penstock/secrets/NAME: certificates, or a file of accounts.
secretFiles: []

# A Secret and its key that has the URL of PostgreSQL, where quotas, credits and bans are then safe.
database:
  secret: ""
  key: url

# A volume for each pod's `data`, at /var/lib/penstock/data, that outlives the pod.
# The gateways are then a StatefulSet.
persistence:
  # Default: on for one replica without config.store.redis, whose books are in that volume.
  enabled: null
  size: 1Gi
  # Default: the cluster's.
  storageClass: ""

# The pods start one worker for each core of their CPU request.
resources:
  requests: {cpu: "1", memory: 256Mi}
  limits: {memory: 1Gi}

# The file system is read-only, so usage records and an access log in a file each need a volume.
extraVolumes: []
extraVolumeMounts: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetCPUUtilizationPercentage: 70

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
