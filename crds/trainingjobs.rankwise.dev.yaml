# Generated from operator/rankwise_operator/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainingjobs.rankwise.dev
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec:
  group: rankwise.dev
  scope: Namespaced
  names:
    kind: TrainingJob
    plural: trainingjobs
    singular: trainingjob
    shortNames:
    - tj
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Nodes
      type: integer
      jsonPath: .spec.nodes
    - name: Ranks
      type: integer
      jsonPath: .status.worldSize
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
    - name: Step
      type: integer
      jsonPath: .status.progress.step
    - name: Steps/s
      type: number
      jsonPath: .status.progress.stepsPerSecond
    - name: Goodput
      type: number
      jsonPath: .status.progress.goodput
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.message
    schema:
      openAPIV3Schema:
        description: Runs a training script on one or more nodes, and restarts it in place when it fails.
        type: object
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            description: What to run, and on how much.
            properties:
              nodes:
                description: How many pods the job runs on.
                type: integer
                default: 1
                maximum: 4096
                minimum: 1
              gpusPerNode:
                description: How many GPUs each pod asks for.
                type: integer
                default: 0
                maximum: 256
                minimum: 0
              procsPerNode:
                type: integer
                description: How many ranks each pod runs. By default the command's `--nproc-per-node`,
                  else one per GPU, else 1.
                maximum: 256
                minimum: 1
              image:
                type: string
                description: Any image with `python3` 3.10 or newer. Local mode does not use it.
                pattern: ^\S+$
              command:
                description: What each rank runs, without a shell. `$(NAME)` expands from the rank's environment,
                  as in `$(RANK)`, and `$$(NAME)` prevents that. A leading torchrun is unwrapped.
                type: array
                items:
                  type: string
                minItems: 1
                x-kubernetes-validations:
                - message: the first item of command is the program, and cannot be empty
                  rule: size(self) == 0 || self[0] != ''
              resumeArgs:
                description: Added to the end of `command` once an earlier attempt has taken steps, such
                  as `--resume`.
                type: array
                items:
                  type: string
              launch:
                description: With `PerNode`, the command runs once on each node and starts that node's
                  ranks itself, as `accelerate launch` does.
                type: string
                default: PerRank
                enum:
                - PerRank
                - PerNode
              autoInit:
                description: Each rank binds its device and joins its peers as its script imports that
                  framework. It is for a script that does neither itself.
                type: string
                default: None
                enum:
                - None
                - Torch
                - Jax
              prepare:
                type: string
                description: A shell script that runs once in each pod, before the ranks. They inherit
                  what it exports. It stops at its first error, and is tried again as often as `maxRestarts`
                  says.
                maxLength: 16384
              entrypoint:
                description: Goes in front of the agent, such as the image's own entrypoint or `uv run`.
                  It must end by running its arguments, and pass SIGTERM on to them.
                type: array
                items:
                  type: string
              workingDir:
                type: string
                description: Where the ranks start. By default the folder of `code` and `files` if there
                  are any, else the image's. A relative path starts from there.
                minLength: 1
              files:
                description: Text files by relative path, 200 KiB in all. They are unpacked into a writable
                  folder, where the ranks start. One that begins with `#!` is executable.
                type: object
                maxProperties: 64
                x-kubernetes-validations:
                - message: each file's name must be a relative path without . or .., such as data/labels.txt
                  rule: self.all(name, name.matches(r'^(\.?[^/.\x00][^/\x00]*|\.\.[^/\x00]+)(/(\.?[^/.\x00][^/\x00]*|\.\.[^/\x00]+))*$'))
                - message: a file cannot have the name of another file's folder
                  rule: self.all(a, self.all(b, !b.startsWith(a + '/')))
                - message: files may hold 200 KiB in all; ship more with `rankwise run`
                  rule: self.map(name, size(bytes(self[name]))).sum() <= 204800
                additionalProperties:
                  type: string
                  maxLength: 204800
              code:
                type: object
                description: A folder that `rankwise run` has uploaded. It is unpacked where `files` are,
                  before them.
                properties:
                  secrets:
                    description: Secrets whose keys `part`, joined in this order, are a `.tar.gz`.
                    type: array
                    items:
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    maxItems: 16
              env:
                description: Environment variables, as in a container. Those that identify a rank cannot
                  be set.
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The variable's name.
                      type: string
                      pattern: ^[ -<>-~]+$
                    value:
                      type: string
                      description: Its value. `$(OTHER)` expands to an earlier variable, and `$$` to `$`.
                    valueFrom:
                      type: object
                      description: A source for the value, such as `secretKeyRef`, as in a container.
                      additionalProperties:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  required: &id001
                  - name
                  x-kubernetes-validations: &id002
                  - message: give value or valueFrom, not both
                    rule: '!has(self.valueFrom) || !has(self.value) || self.value == '''''
                maxItems: 1000
              resources:
                type: object
                description: CPU, memory and other resources for each pod's ranks together, as in a container.
                properties:
                  limits:
                    type: object
                    description: The most that the container may use.
                    additionalProperties:
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-preserve-unknown-fields: true
                  requests:
                    type: object
                    description: What the scheduler sets aside for it.
                    additionalProperties:
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-preserve-unknown-fields: true
                  claims:
                    type: array
                    description: Entries of the pod's `resourceClaims` that the container uses.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
              gpuResource:
                description: The resource that `gpusPerNode` asks for. Empty asks for none, for use with
                  resource claims.
                type: string
                default: nvidia.com/gpu
                pattern: ^([a-z0-9.-]+/[A-Za-z0-9][A-Za-z0-9_.-]*)?$
              profile:
                type: string
                description: A pod template that the admin has named in the chart's values. By default
                  the chart's `defaultProfile`; empty for none.
                maxLength: 63
              template:
                type: object
                description: 'A pod template, merged over the operator''s pod and the profile as Kubernetes
                  merges a patch: lists go by their key, and your entry wins.'
                properties:
                  metadata:
                    type: object
                    description: The pods' labels and annotations.
                    properties:
                      labels:
                        type: object
                        description: Labels for every pod.
                        additionalProperties:
                          type: string
                      annotations:
                        type: object
                        description: Annotations for every pod.
                        additionalProperties:
                          type: string
                  spec:
                    type: object
                    description: Any field of a pod's spec.
                    properties:
                      containers:
                        type: array
                        description: Sidecars, and changes to `trainer`.
                        items:
                          type: object
                          properties:
                            name:
                              description: The container's name. The one that runs the ranks is `trainer`.
                              type: string
                              maxLength: 63
                            image:
                              type: string
                              description: The container's image.
                            env:
                              type: array
                              description: Its environment variables.
                              items:
                                type: object
                                properties:
                                  name:
                                    description: The variable's name.
                                    type: string
                                    pattern: ^[ -<>-~]+$
                                  value:
                                    type: string
                                    description: Its value. `$(OTHER)` expands to an earlier variable,
                                      and `$$` to `$`.
                                  valueFrom:
                                    type: object
                                    description: A source for the value, such as `secretKeyRef`, as in
                                      a container.
                                    additionalProperties:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                required: *id001
                                x-kubernetes-validations: *id002
                              maxItems: 1000
                            resources:
                              type: object
                              description: Its requests and limits.
                              properties:
                                limits:
                                  type: object
                                  description: The most that the container may use.
                                  additionalProperties:
                                    pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                                    x-kubernetes-preserve-unknown-fields: true
                                requests:
                                  type: object
                                  description: What the scheduler sets aside for it.
                                  additionalProperties:
                                    pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                                    x-kubernetes-preserve-unknown-fields: true
                                claims:
                                  type: array
                                  description: Entries of the pod's `resourceClaims` that the container
                                    uses.
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                            volumeMounts:
                              type: array
                              description: Its mounts, merged by `mountPath`.
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                          required: &id003
                          - name
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 64
                      initContainers:
                        type: array
                        description: Containers that run first, and native sidecars.
                        items:
                          type: object
                          properties:
                            name:
                              description: The container's name. The one that runs the ranks is `trainer`.
                              type: string
                              maxLength: 63
                            image:
                              type: string
                              description: The container's image.
                            env:
                              type: array
                              description: Its environment variables.
                              items:
                                type: object
                                properties:
                                  name:
                                    description: The variable's name.
                                    type: string
                                    pattern: ^[ -<>-~]+$
                                  value:
                                    type: string
                                    description: Its value. `$(OTHER)` expands to an earlier variable,
                                      and `$$` to `$`.
                                  valueFrom:
                                    type: object
                                    description: A source for the value, such as `secretKeyRef`, as in
                                      a container.
                                    additionalProperties:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                required: *id001
                                x-kubernetes-validations: *id002
                              maxItems: 1000
                            resources:
                              type: object
                              description: Its requests and limits.
                              properties:
                                limits:
                                  type: object
                                  description: The most that the container may use.
                                  additionalProperties:
                                    pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                                    x-kubernetes-preserve-unknown-fields: true
                                requests:
                                  type: object
                                  description: What the scheduler sets aside for it.
                                  additionalProperties:
                                    pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                                    x-kubernetes-preserve-unknown-fields: true
                                claims:
                                  type: array
                                  description: Entries of the pod's `resourceClaims` that the container
                                    uses.
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                            volumeMounts:
                              type: array
                              description: Its mounts, merged by `mountPath`.
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                          required: *id003
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 64
                      volumes:
                        type: array
                        description: Volumes, merged by name.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      terminationGracePeriodSeconds:
                        type: integer
                        description: How long the ranks get after SIGTERM when a pod is told to stop.
                          Kubernetes gives 30.
                        minimum: 0
                    x-kubernetes-preserve-unknown-fields: true
              failurePolicy:
                type: object
                description: When to restart and when to give up.
                properties:
                  maxRestarts:
                    description: How often the job restarts after a failure of its own.
                    type: integer
                    default: 3
                    maximum: 2147483647
                    minimum: 0
                  maxDisruptions:
                    description: How many deleted, evicted or lost pods the job survives in a row. They
                      do not spend `maxRestarts`. An attempt that lasts 300 s resets the count.
                    type: integer
                    default: 10
                    maximum: 2147483647
                    minimum: 0
                  stopGraceSeconds:
                    description: After one rank fails, how long the others get between SIGTERM and SIGKILL.
                    type: integer
                    default: 5
                    maximum: 2147483647
                    minimum: 0
                  failOnExitCodes:
                    description: A rank that fails with one of these ends the job, with no restart. An
                      uncaught exception gives 1, and a signal 128 plus its number.
                    type: array
                    items:
                      type: integer
                      maximum: 255
                      minimum: 1
                    maxItems: 255
                  warmRestart:
                    description: Keeps a standby for each rank, which has imported the script's libraries
                      already.
                    type: boolean
                    default: true
                  hangTimeoutSeconds:
                    type: integer
                    description: Fails an attempt, as `Hang`, once it has been stalled this long. Make
                      it longer than the longest evaluation, checkpoint or start. By default a stall is
                      only reported.
                    maximum: 2147483647
                    minimum: 1
                default: {}
              scheduling:
                type: object
                description: Queues and gangs.
                properties:
                  gang:
                    description: Who admits the job's pods together. With `None`, the job's label `kueue.x-k8s.io/queue-name`
                      selects Kueue.
                    type: string
                    default: None
                    enum:
                    - None
                    - Kueue
                    - Volcano
                    - Coscheduling
                  queue:
                    type: string
                    description: Kueue's LocalQueue or Volcano's Queue. By default the one in that label
                      for Kueue, and else `default`.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                  timeoutSeconds:
                    description: A job that has had only some of its pods on machines for this long releases
                      them all, and tries again later.
                    type: integer
                    default: 900
                    maximum: 2147483647
                    minimum: 1
                x-kubernetes-validations:
                - message: queue needs a gang of Kueue or Volcano
                  rule: '!has(self.queue) || self.gang in [''Kueue'', ''Volcano'']'
                default: {}
              suspend:
                description: Stops the ranks gracefully and frees their GPUs, until it is false again.
                  That spends no restart, and the deadlines pause.
                type: boolean
                default: false
              startDeadlineSeconds:
                type: integer
                description: Fails the job if its ranks have not started this long after it was created.
                maximum: 2147483647
                minimum: 1
              activeDeadlineSeconds:
                type: integer
                description: Fails the job this long after its ranks first started.
                maximum: 2147483647
                minimum: 1
              ttlSecondsAfterFinished:
                type: integer
                description: Deletes the job, with its pods and their logs, this long after it has finished.
                maximum: 2147483647
                minimum: 0
            required:
            - command
            x-kubernetes-validations:
            - rule: '!has(self.procsPerNode) || self.gpusPerNode == 0 || self.procsPerNode <= self.gpusPerNode'
              message: procsPerNode cannot exceed gpusPerNode, because two ranks cannot share a GPU
            - rule: has(self.image) || (has(self.template) && has(self.template.spec) && has(self.template.spec.containers)
                && self.template.spec.containers.exists(c, c.name == 'trainer' && has(c.image)))
              message: image is required on a cluster; use any image that has python3 and your libraries
          status:
            type: object
            description: How it is going. The operator writes this.
            properties:
              phase:
                description: '`Pending`, `Running`, `Restarting`, `Suspended`, `Succeeded` or `Failed`.
                  Later versions may add others.'
                type: string
              message:
                description: 'One line: what is happening, or what is in the way.'
                type: string
              conditions:
                description: For `kubectl wait` and other tools.
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: '`Running`, `Stalled`, `Suspended`, `Succeeded` or `Failed`.'
                      type: string
                    status:
                      description: '`True` or `False`.'
                      type: string
                    reason:
                      description: Why, in one CamelCase word.
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      type: string
                  required:
                  - type
                  - status
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                type: integer
                description: The generation of the spec that this status describes.
              worldSize:
                type: integer
                description: How many ranks the job has.
              attempt:
                type: integer
                description: The latest attempt, counted from 0. Absent until the first one starts.
              restarts:
                description: How much of `maxRestarts` is spent.
                type: integer
              disruptions:
                description: How much of `maxDisruptions` is spent.
                type: integer
              progress:
                type: object
                description: Renewed every 10 s. Absent until the script takes a step or reports something.
                properties:
                  step:
                    type: integer
                    description: The step that the script has reported, or else how many this attempt's
                      optimizers took.
                  stepsPerSecond:
                    type: number
                    description: Over the latest 10 s, or the latest step if that took longer.
                  goodput:
                    type: number
                    description: The share of the time since the ranks first started, in this placement,
                      that lay between an attempt's first step and its last.
                  metrics:
                    type: object
                    description: The latest values given to `rankwise.report()`.
                    additionalProperties:
                      type: number
              failures:
                description: The first failure and the latest nine, oldest first.
                type: array
                items:
                  type: object
                  properties:
                    attempt:
                      description: The attempt that failed.
                      type: integer
                    cause:
                      description: '`Exception`, `ExitCode`, `Signal`, `HostOutOfMemory`, `GpuOutOfMemory`,
                        `Deadlock`, `Hang`, `Setup`, `Disrupted`, `NodeLost` or `GpuFault`. Later versions
                        may add others.'
                      type: string
                    message:
                      description: What happened, in one line.
                      type: string
                    rank:
                      type: integer
                      description: The rank at fault, if the evidence singles one out.
                    nodeIndex:
                      type: integer
                      description: Its node's place in the job.
                    nodeName:
                      type: string
                      description: The machine that ran that node.
                    location:
                      type: string
                      description: The innermost line of your own code, as in `train.py:41`.
                    hint:
                      type: string
                      description: What to do about it, if it is a known error.
                    exitCode:
                      type: integer
                      description: The exit code, or 128 plus the signal.
                    lastOutput:
                      type: string
                      description: The last few lines that it wrote, unless an exception says more.
                    traceback:
                      type: string
                      description: Its traceback or stack, up to 8 KiB. Only the latest failure keeps
                        one.
                    time:
                      description: When it happened.
                      type: string
                    recoverySeconds:
                      type: number
                      description: From the failure to the next attempt's first step, or to its start
                        until it takes one.
                    warm:
                      type: boolean
                      description: Whether every rank of the next attempt started from a standby.
                  required:
                  - attempt
                  - cause
              startTime:
                type: string
                description: When the ranks first started.
              completionTime:
                type: string
                description: When the job finished.
              incarnations:
                type: string
                description: 'How many pods each node has had, in runs: `1x3,2x1` is one each for three
                  nodes, then two for the fourth. It keeps a replacement from reusing a name.'
              placement:
                type: object
                description: The operator's records of suspensions and of waits for room. Absent until
                  there are any.
                properties:
                  number:
                    description: How often the job has released all of its pods, for a suspension or after
                      `scheduling.timeoutSeconds`.
                    type: integer
                  incompleteSince:
                    type: string
                    description: Since when only some of its pods have been on machines.
                  releasing:
                    description: Whether its pods are being stopped.
                    type: boolean
                  retryTime:
                    type: string
                    description: When it makes new ones, after `scheduling.timeoutSeconds`.
                  hasSecret:
                    description: Whether an earlier placement made the job's Secret.
                    type: boolean
                  hasStepped:
                    description: Whether an earlier placement took steps, so that `resumeArgs` apply.
                    type: boolean
                  suspendedAttempt:
                    description: The latest attempt that needs no recovery, since the job was stopped
                      on purpose, or -1.
                    type: integer
                  suspendedSeconds:
                    description: For how long it has been suspended, since `startTime` if there is one.
                    type: integer
        required:
        - spec
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: a job's name may have at most 63 characters, because it is a label's value
        - rule: '(has(self.spec.nodes) ? has(oldSelf.spec.nodes) && self.spec.nodes == oldSelf.spec.nodes
            : !has(oldSelf.spec.nodes)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: nodes cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.gpusPerNode) ? has(oldSelf.spec.gpusPerNode) && self.spec.gpusPerNode
            == oldSelf.spec.gpusPerNode : !has(oldSelf.spec.gpusPerNode)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: gpusPerNode cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.procsPerNode) ? has(oldSelf.spec.procsPerNode) && self.spec.procsPerNode
            == oldSelf.spec.procsPerNode : !has(oldSelf.spec.procsPerNode)) || oldSelf.spec.suspend &&
            oldSelf.?status.?phase.orValue('''') == ''Suspended'''
          message: procsPerNode cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.image) ? has(oldSelf.spec.image) && self.spec.image == oldSelf.spec.image
            : !has(oldSelf.spec.image)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: image cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.command) ? has(oldSelf.spec.command) && self.spec.command == oldSelf.spec.command
            : !has(oldSelf.spec.command)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: command cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.resumeArgs) ? has(oldSelf.spec.resumeArgs) && self.spec.resumeArgs ==
            oldSelf.spec.resumeArgs : !has(oldSelf.spec.resumeArgs)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: resumeArgs cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.launch) ? has(oldSelf.spec.launch) && self.spec.launch == oldSelf.spec.launch
            : !has(oldSelf.spec.launch)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: launch cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.autoInit) ? has(oldSelf.spec.autoInit) && self.spec.autoInit == oldSelf.spec.autoInit
            : !has(oldSelf.spec.autoInit)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: autoInit cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.prepare) ? has(oldSelf.spec.prepare) && self.spec.prepare == oldSelf.spec.prepare
            : !has(oldSelf.spec.prepare)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: prepare cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.entrypoint) ? has(oldSelf.spec.entrypoint) && self.spec.entrypoint ==
            oldSelf.spec.entrypoint : !has(oldSelf.spec.entrypoint)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: entrypoint cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.workingDir) ? has(oldSelf.spec.workingDir) && self.spec.workingDir ==
            oldSelf.spec.workingDir : !has(oldSelf.spec.workingDir)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: workingDir cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.files) ? has(oldSelf.spec.files) && self.spec.files == oldSelf.spec.files
            : !has(oldSelf.spec.files)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: files cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.code) ? has(oldSelf.spec.code) && self.spec.code == oldSelf.spec.code
            : !has(oldSelf.spec.code)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: code cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.env) ? has(oldSelf.spec.env) && self.spec.env == oldSelf.spec.env : !has(oldSelf.spec.env))
            || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''') == ''Suspended'''
          message: env cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.resources) ? has(oldSelf.spec.resources) && self.spec.resources == oldSelf.spec.resources
            : !has(oldSelf.spec.resources)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: resources cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.gpuResource) ? has(oldSelf.spec.gpuResource) && self.spec.gpuResource
            == oldSelf.spec.gpuResource : !has(oldSelf.spec.gpuResource)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: gpuResource cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.profile) ? has(oldSelf.spec.profile) && self.spec.profile == oldSelf.spec.profile
            : !has(oldSelf.spec.profile)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: profile cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.template) ? has(oldSelf.spec.template) && self.spec.template == oldSelf.spec.template
            : !has(oldSelf.spec.template)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: template cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.scheduling) ? has(oldSelf.spec.scheduling) && self.spec.scheduling ==
            oldSelf.spec.scheduling : !has(oldSelf.spec.scheduling)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: scheduling cannot be changed until the job is Suspended; first set suspend to true
