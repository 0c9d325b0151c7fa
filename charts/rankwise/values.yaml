image:
  # No image is published yet: build one with `make images`.
  repository: localhost/rankwise/operator
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A Secret in the release's namespace whose entry `key` holds the key that jobs' tokens come from.
# By default the chart makes one. Name your own if you render the chart without a cluster, as Argo
# CD does, since each rendering would make a new key.
existingKeySecret: ""

# Pod templates that a job picks with `profile`, such as a fabric's variables, resources and
# sidecars. A job that names none gets defaultProfile. docs/gpus.md has an example.
profiles: {}
defaultProfile: ""

# The namespaces whose jobs the operator runs, and in which it has rights. Empty means all.
watchNamespaces: []
# Gives Kubernetes' view, edit and admin roles their usual rights to TrainingJobs.
aggregateRoles: true

# Gives each new job a NetworkPolicy, which admits its own pods, the operator and allowFrom.
networkPolicy:
  enabled: false
  # Entries as in a policy's `from`, such as a namespaceSelector for your monitoring.
  allowFrom: []

# The first two need the Prometheus Operator's CRDs. The dashboard is a ConfigMap for Grafana's sidecar.
monitoring:
  serviceMonitor: false
  alerts: false
  dashboard: false
  # For all three, such as the `release` label that your Prometheus selects.
  labels: {}

# One works, and the others stand by.
replicas: 2
resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 1Gi}

# text or json
logFormat: text
debug: false
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
