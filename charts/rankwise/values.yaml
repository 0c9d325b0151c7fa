image:
  # No image is published yet. Build one with `make operator-image`; see docs/install.md.
  repository: localhost/rankwise/operator
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The operator derives each job's token from one secret key, which the chart generates by default.
# To supply your own, name a Secret in the release's namespace that has it in the entry `key`. Do so
# if you render the chart without a cluster, as Argo CD does: each rendering would make a new key.
existingKeySecret: ""

# Named pod templates, which a job selects with `profile`. Use them for what many jobs need, such as
# the variables, resources and sidecars of a GPU network. A job that names none gets defaultProfile.
# docs/gpus.md has an example.
profiles: {}
defaultProfile: ""

# The operator runs jobs, and has rights, only in these namespaces. Empty means all namespaces.
watchNamespaces: []
# Lets Kubernetes' view role read TrainingJobs, and its edit and admin roles change them.
aggregateRoles: true

# Gives each new job a NetworkPolicy, which admits only its own pods, the operator and allowFrom.
networkPolicy:
  enabled: false
  # Other sources to admit, written as in a NetworkPolicy's `from`, such as a namespaceSelector for
  # your monitoring.
  allowFrom: []

# serviceMonitor and alerts need the Prometheus Operator's CRDs. dashboard creates a ConfigMap that
# Grafana's sidecar loads.
monitoring:
  serviceMonitor: false
  alerts: false
  dashboard: false
  # Labels for all three objects, such as the `release` label that your Prometheus selects.
  labels: {}

# One replica is the leader and does all the work. Another takes over if it fails.
replicas: 2
resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 1Gi}

# The format of the operator's log: text or json.
logFormat: text
debug: false
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
