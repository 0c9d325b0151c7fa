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

resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 1Gi}

debug: false
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
