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
      scale:
        specReplicasPath: .spec.nodes
        statusReplicasPath: .status.nodes
        labelSelectorPath: .status.selector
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
    - name: Current
      type: integer
      jsonPath: .status.nodes
      priority: 1
    - name: Min
      type: integer
      jsonPath: .spec.minNodes
      priority: 1
    - name: Spares
      type: integer
      jsonPath: .spec.spareNodes
      priority: 1
    - name: Ready-Spares
      type: integer
      jsonPath: .status.spareNodes
      priority: 1
    - name: Degraded
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].status
      priority: 1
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
            description: What to run, and on how many nodes and GPUs.
            properties:
              nodes:
                description: How many nodes the job trains on. Each is one pod. It can be changed while
                  the job runs, also with `kubectl scale`.
                type: integer
                default: 1
                maximum: 4096
                minimum: 1
              minNodes:
                type: integer
                description: The fewest nodes that the job trains on while pods are missing. It grows
                  back when they arrive. The default is `nodes`, which it cannot exceed. Under Kueue it
                  cannot be lower.
                maximum: 4096
                minimum: 1
              spareNodes:
                type: integer
                description: How many extra pods wait, prepared and warm, to take a lost node's place.
                  They hold their GPUs meanwhile. The default is 0.
                maximum: 256
                minimum: 0
              leaseSeconds:
                type: integer
                description: How long a pod may be out of touch before it counts as lost, and stops its
                  own ranks. The default is 15. A lower value replaces a dead machine sooner, but restarts
                  the job after a shorter network fault.
                maximum: 3600
                minimum: 5
              gpusPerNode:
                description: How many GPUs each pod asks for.
                type: integer
                default: 0
                maximum: 256
                minimum: 0
              procsPerNode:
                type: integer
                description: How many ranks each pod runs. The default is the command's `--nproc-per-node`
                  if it has one, or else one rank for each GPU, or 1 without GPUs.
                maximum: 256
                minimum: 1
              image:
                type: string
                description: Any image with `python3` 3.10 or newer. Local mode does not use it.
                pattern: ^\S+$
              command:
                description: What each rank runs, without a shell. `$(NAME)` expands from the rank's environment,
                  as in `$(RANK)`, and `$$(NAME)` prevents that. If the command starts with torchrun,
                  Rankwise reads torchrun's flags and starts the ranks in its place.
                type: array
                items:
                  type: string
                minItems: 1
                x-kubernetes-validations:
                - message: the first item of command is the program, and cannot be empty
                  rule: size(self) == 0 || self[0] != ''
              resumeArgs:
                description: Arguments, such as `--resume`, that are added to the end of `command` once
                  an earlier attempt has taken training steps. If the script then fails because it finds
                  nothing to resume from, the next attempt runs without them, and that does not count
                  against `maxRestarts`.
                type: array
                items:
                  type: string
              checkpoint:
                type: object
                description: Even when empty, as `{}`, this makes the Hugging Face Trainer and Lightning
                  keep snapshots in memory, and resume from them after a failure. `path` adds checkpoints
                  on a volume. A script that calls `rankwise.keep()` has snapshots without this field.
                properties:
                  path:
                    type: string
                    description: 'Adds checkpoints. It is a folder on a volume that all nodes share, in
                      which the job makes a folder of its own: `status.checkpoint.path`. Deleting the
                      job does not delete that. The path must be absolute, except in local mode, where
                      it starts from the current folder.'
                    maxLength: 900
                    pattern: ^[^\x00-\x1f\x7f]*$
                    x-kubernetes-validations:
                    - message: checkpoint.path must be an absolute path on a cluster, on a volume that
                        all nodes mount
                      rule: self.startsWith('/')
                  everySeconds:
                    description: How often a checkpoint is written, in the background. A planned stop
                      writes one more.
                    type: integer
                    default: 600
                    maximum: 2147483647
                    minimum: 1
                  keep:
                    description: How many of the job's latest checkpoints are kept.
                    type: integer
                    default: 2
                    maximum: 2147483647
                    minimum: 1
                  from:
                    type: string
                    description: An earlier job's `status.checkpoint.path`, or one checkpoint in it, to
                      start from while this job has nothing of its own. It is only read. Like `path`,
                      it must be absolute on a cluster.
                    maxLength: 900
                    pattern: ^[^\x00-\x1f\x7f]*$
                    x-kubernetes-validations:
                    - message: checkpoint.from must be an absolute path on a cluster, on a volume that
                        all nodes mount
                      rule: self.startsWith('/')
              outputPath:
                type: string
                description: 'A folder on a volume that all nodes share, in which the job makes a folder
                  of its own: `status.outputPath`, which ranks find in `RANKWISE_OUTPUT_DIR`. It also
                  gets each pod''s log, and a copy of what the job writes to its working folder. Deleting
                  the job does not delete it. The path must be absolute, except in local mode, where it
                  starts from the current folder.'
                maxLength: 900
                pattern: ^[^\x00-\x1f\x7f]*$
                x-kubernetes-validations:
                - message: outputPath must be an absolute path on a cluster, on a volume that all nodes
                    mount
                  rule: self.startsWith('/')
              takesOver:
                type: string
                description: The name of an earlier job's folder, such as `gpt-3f9a1`, if this job goes
                  on with that job's work. It then uses that folder inside `outputPath`, and gets `resumeArgs`
                  from its first attempt. `rankwise run --replace --resume` sets it.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
              fetchSeconds:
                type: integer
                description: How long the pods stay after the last attempt, so that files can be copied
                  out of them. Meanwhile `status.waitingReason` is `AwaitingFetch`, and removing this
                  field ends the wait. `rankwise run --fetch` sets and removes it.
                maximum: 2147483647
                minimum: 0
              launch:
                description: With `PerRank`, the command runs once for each rank. With `PerNode`, it runs
                  once on each node and starts that node's ranks itself, as `accelerate launch` does.
                type: string
                default: PerRank
                enum:
                - PerRank
                - PerNode
              autoInit:
                description: For a script that does not set up distributed training itself. When the script
                  imports the chosen framework, each rank selects its device and connects to the other
                  ranks.
                type: string
                default: None
                enum:
                - None
                - Torch
                - Jax
              prepare:
                type: string
                description: A shell script that runs once in each pod, before the ranks. They inherit
                  what it exports. It stops at its first error, and is then tried again up to `maxRestarts`
                  times.
                maxLength: 16384
              entrypoint:
                description: A command that wraps Rankwise's agent in each pod, such as the image's own
                  entrypoint or `uv run`. It must end by running its arguments, and pass SIGTERM on to
                  them.
                type: array
                items:
                  type: string
              workingDir:
                type: string
                description: The ranks' working directory. The default is the folder that holds `code`
                  and `files` if the job has any, or else the image's working directory. A relative path
                  starts from that default.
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
                description: A folder that `rankwise run` has uploaded. It is unpacked into the same folder
                  as `files`, before them. While the job runs, it can change only along with a higher
                  `revision`.
                properties:
                  secrets:
                    description: The Secrets that hold the folder as a `.tar.gz`, in order. Each has one
                      piece of the archive under the key `part`.
                    type: array
                    items:
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    maxItems: 16
                  digest:
                    type: string
                    description: The SHA-256 of that archive. `rankwise sync` sets it, so that running
                      pods can tell the new code from any other.
                    pattern: ^[0-9a-f]{64}$
              revision:
                type: integer
                description: Raising this number restarts the ranks in their pods, with the present `code`.
                  That does not count against `maxRestarts`, and it sets a held job going again. `rankwise
                  sync` and `rankwise restart` raise it. It can never be lowered. The default is 0.
                maximum: 2147483647
                minimum: 0
              env:
                description: Environment variables, as in a container. Those that identify a rank, such
                  as `RANK`, cannot be set.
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
                description: The name of the resource that `gpusPerNode` asks for. Set it to the empty
                  string to ask for none, when the GPUs come from resource claims.
                type: string
                default: nvidia.com/gpu
                pattern: ^([a-z0-9.-]+/[A-Za-z0-9][A-Za-z0-9_.-]*)?$
              profile:
                type: string
                description: The name of a pod template that the admin has defined in the chart's values.
                  The default is the chart's `defaultProfile`. The empty string selects no profile.
                maxLength: 63
              template:
                type: object
                description: 'A pod template that is merged over the operator''s pod and the profile,
                  like a strategic merge patch: entries of a list are matched by their key, such as `name`,
                  and your values win.'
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
                    description: How often the job restarts after a failure of its own, such as an exception
                      or a crash.
                    type: integer
                    default: 3
                    maximum: 2147483647
                    minimum: 0
                  maxDisruptions:
                    description: How many deleted, evicted or lost pods the job survives in a row. They
                      do not count against `maxRestarts`. An attempt that lasts 300 s resets the count.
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
                    description: Exit codes that fail the job at once, with no restart. A rank exits with
                      1 after an uncaught exception, and with 128 plus the signal's number after a signal.
                    type: array
                    items:
                      type: integer
                      maximum: 255
                      minimum: 1
                    maxItems: 255
                  warmRestart:
                    description: 'Makes restarts faster by keeping a standby for each rank: a waiting
                      process that has already imported the script''s libraries.'
                    type: boolean
                    default: true
                  hangTimeoutSeconds:
                    type: integer
                    description: Fails an attempt with the cause `Hang` once it has been stalled this
                      long. Make it longer than the job's longest evaluation, checkpoint or start-up.
                      By default a stall is only reported.
                    maximum: 2147483647
                    minimum: 1
                  protectCheckpoints:
                    type: boolean
                    description: Protects the script's own saves from restarts. A save that is cut short
                      leaves the file that it was replacing whole, and an attempt that starts over keeps
                      the earlier file as `NAME.attempt-N`. The default is true. With `false`, the script's
                      files are left alone.
                  holdSeconds:
                    type: integer
                    description: How long a job keeps its pods after a failure of its own that it may
                      not retry, before it fails. Meanwhile its phase is `Held`, `rankwise shell` works,
                      and `rankwise sync` or `rankwise restart` sets it going again. The pods keep their
                      GPUs. The default is 0.
                    maximum: 2147483647
                    minimum: 0
                  slowMachineSeconds:
                    type: integer
                    description: Swaps a machine for a spare once a rank on it has been slow for this
                      long. That needs `spareNodes`, and spends no restart. By default a slow rank is
                      only reported.
                    maximum: 2147483647
                    minimum: 1
                default: {}
              scheduling:
                type: object
                description: Queues and gang scheduling.
                properties:
                  gang:
                    description: The gang scheduler that admits all of the job's pods together. With `None`,
                      a job that has the label `kueue.x-k8s.io/queue-name` still uses Kueue.
                    type: string
                    default: None
                    enum:
                    - None
                    - Kueue
                    - Volcano
                    - Coscheduling
                  queue:
                    type: string
                    description: Kueue's LocalQueue or Volcano's Queue. For Kueue it defaults to the job's
                      label `kueue.x-k8s.io/queue-name`. Otherwise the default is the queue named `default`.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                  timeoutSeconds:
                    description: How long the job waits while only some of its pods have a machine. It
                      then releases all of its pods, and tries again later.
                    type: integer
                    default: 900
                    maximum: 2147483647
                    minimum: 1
                  excludeMachines:
                    type: array
                    description: The names of machines (Kubernetes Nodes) that the job's pods must not
                      run on. This is added to any node affinity that the profile or the template has.
                    items:
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    maxItems: 256
                x-kubernetes-validations:
                - message: queue needs a gang of Kueue or Volcano
                  rule: '!has(self.queue) || self.gang in [''Kueue'', ''Volcano'']'
                default: {}
              suspend:
                description: Set it to true to stop the ranks gracefully and free their GPUs, and back
                  to false to resume. This does not count against `maxRestarts`, and the deadlines pause
                  meanwhile.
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
            - rule: '!has(self.minNodes) || self.minNodes <= self.nodes'
              message: minNodes cannot exceed nodes; lower minNodes, or raise nodes
            - rule: '!has(self.minNodes) || self.minNodes >= self.nodes || self.scheduling.gang != ''Kueue'''
              message: minNodes cannot be below nodes under Kueue, which admits a fixed group of pods;
                remove minNodes, and use spareNodes to replace a lost node quickly
            - rule: has(self.image) || (has(self.template) && has(self.template.spec) && has(self.template.spec.containers)
                && self.template.spec.containers.exists(c, c.name == 'trainer' && has(c.image)))
              message: image is required on a cluster; use any image that has python3 and your libraries
          status:
            type: object
            description: The job's current state. The operator writes this.
            properties:
              phase:
                description: '`Pending`, `Running`, `Restarting`, `Suspended`, `Held`, `Succeeded` or
                  `Failed`. Later versions may add others.'
                type: string
              message:
                description: 'One line: what is happening, or what is in the way.'
                type: string
              waitingReason:
                type: string
                description: 'If something keeps the job''s ranks from running, its kind: `Queued` by
                  a gang scheduler, `CodeMissing` until `code` is uploaded, `PodCountExceeded` for a `count/pods`
                  quota, `SchedulerMissing`, `ProfileUnusable`, `CreationRefused` if the API server refuses
                  an object for another reason, `ImageNotPulled`, `PodTooLarge` for any machine even when
                  idle, `PodNotRunning`, `PodsStarting` while nothing is wrong, `Preparing` while a node
                  runs `prepare`, or `AwaitingFetch` during `fetchSeconds`. `message` has the details.
                  A job that fails for `startDeadlineSeconds` keeps its last value. Later versions may
                  add others.'
              conditions:
                description: Standard conditions, for `kubectl wait` and other tools.
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: '`Running`, `Stalled`, `Degraded`, `Suspended`, `Held`, `Succeeded`
                        or `Failed`.'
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
                description: How many ranks the current attempt has, or before the first, how many the
                  job asks for.
              nodes:
                type: integer
                description: How many nodes the current attempt has. Between attempts it is that of the
                  last one. Absent until the first one starts.
              spareNodes:
                type: integer
                description: How many pods are ready to take a lost node's place. Absent if the job asks
                  for no spares.
              movedNodes:
                type: object
                description: 'The nodes of that attempt that do not run in the pod with their own index:
                  the pod''s index, and the node that it runs.'
                additionalProperties:
                  type: integer
              coordinatorPod:
                type: string
                description: The name of the pod that runs the job's coordinator, or is to.
              resizable:
                type: boolean
                description: Whether `nodes`, `minNodes` and `spareNodes` can be changed while the job
                  has its present pods. They cannot under Kueue, or if the pods run the worker of release
                  0.1.0.
              selector:
                type: string
                description: The label selector of the job's pods, for the scale subresource.
              attempt:
                type: integer
                description: The latest attempt, counted from 0. Absent until the first one starts.
              revision:
                type: integer
                description: The `spec.revision` that the latest attempt was started with. Absent while
                  that is 0.
              hold:
                type: object
                description: Present while the phase is `Held`.
                properties:
                  since:
                    description: When the ranks of the failed attempt had stopped.
                    type: string
                  until:
                    description: When the job fails, unless it is set going again or `holdSeconds` is
                      raised.
                    type: string
                  reason:
                    description: Why the job may not restart by itself.
                    type: string
              restarts:
                description: How many restarts have counted against `maxRestarts`.
                type: integer
              disruptions:
                description: How many disruptions in a row have counted against `maxDisruptions`.
                type: integer
              progress:
                type: object
                description: Training progress, updated every 10 s. Absent until the script takes a step
                  or reports something.
                properties:
                  step:
                    type: integer
                    description: The script's own step where that is known, or else the optimizer steps
                      of this attempt.
                  totalSteps:
                    type: integer
                    description: The step at which the script will end, if that is known.
                  secondsLeft:
                    type: integer
                    description: An estimate of the time until `totalSteps`. Present only while the job
                      takes steps.
                  stepsPerSecond:
                    type: number
                    description: The rate over the latest 10 s, or over the latest step if that took longer.
                  goodput:
                    type: number
                    description: The share of time spent training, from 0 to 1. Training is the time between
                      each attempt's first step and its last, less that of steps that were lost. The total
                      is the time since the ranks first started, less that from a release of all pods,
                      as for a suspension, to the next attempt.
                  metrics:
                    type: object
                    description: The latest finite values that the script has logged or given to `rankwise.report()`.
                    additionalProperties:
                      type: number
                  notFinite:
                    type: array
                    description: The names of up to 8 metrics that are NaN or infinite on some rank. They
                      are left out of `metrics`. A new attempt starts with none.
                    items:
                      type: string
                  notFiniteSince:
                    type: array
                    description: Where and when each of those began.
                    items:
                      type: object
                      properties:
                        name:
                          description: The metric.
                          type: string
                        rank:
                          description: The rank on which it first was NaN or infinite.
                          type: integer
                        step:
                          type: integer
                          description: The step at which it first was.
                      required:
                      - name
                      - rank
                  slowRanks:
                    type: array
                    description: Up to 8 ranks that hold the others up, the slowest first. They are cleared
                      when the attempt ends or stalls. A finished job shows those that it had at its end.
                    items:
                      type: object
                      properties:
                        rank:
                          description: The rank that its peers wait for.
                          type: integer
                        nodeName:
                          type: string
                          description: The machine (the Kubernetes Node) that it runs on.
                        factor:
                          description: How many times longer than its peers it takes to load and work
                            through a step.
                          type: number
                        reason:
                          type: string
                          description: '`DataLoader`, `CpuThrottling`, `GpuThrottling` or `GpuHeat`, where
                            there is evidence. Later versions may add others.'
                      required:
                      - rank
                      - factor
                  speed:
                    type: number
                    description: 'With `slowRanks`: the share of its speed that the job has left, from
                      0 to 1.'
              charts:
                type: object
                description: The history of `progress` in brief, which `rankwise status` draws once the
                  job has ended.
                properties:
                  seconds:
                    description: The time that the charts cover.
                    type: integer
                  series:
                    description: For `steps/s` and each metric, up to 36 averages, oldest first and separated
                      by spaces.
                    type: object
                    additionalProperties:
                      type: string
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
                      description: The index in the job of the node on which it happened.
                    nodeName:
                      type: string
                      description: The machine (the Kubernetes Node) that ran that node's pod.
                    podIndex:
                      type: integer
                      description: The index in the name of that pod, if it differs from `nodeIndex`,
                        as after a swap.
                    location:
                      type: string
                      description: The innermost line of your own code, as in `train.py:41`.
                    hint:
                      type: string
                      description: What to do about it, if it is a known error.
                    exitCode:
                      type: integer
                      description: The exit code, or 128 plus the signal's number.
                    lastOutput:
                      type: string
                      description: The failed process's last few lines of output, unless an exception
                        explains the failure.
                    traceback:
                      type: string
                      description: The rank's traceback or stack, up to 8 KiB. Only the latest failure
                        keeps one.
                    time:
                      description: When it happened.
                      type: string
                    recoverySeconds:
                      type: number
                      description: The time from the failure to the next attempt's first step, and absent
                        until then. For a script that shows no steps, it is the time to that attempt's
                        start, and appears once the attempt has succeeded or has lasted 5 minutes.
                    warm:
                      type: boolean
                      description: Whether every rank of the next attempt started from a standby.
                    lostSteps:
                      type: integer
                      description: How many finished steps the job had to take again. Absent until a later
                        attempt takes steps, and if it cannot be told.
                    resumedFrom:
                      type: string
                      description: 'Where the job got its training state from afterwards: `Memory` for
                        each node''s own snapshot, `Peer` for another node''s copy, `Checkpoint`, `Script`
                        for a file that the script had saved, or `Nothing`. Absent until that is known.
                        Later versions may add others.'
                  required:
                  - attempt
                  - cause
              checkpoint:
                type: object
                description: What Rankwise has kept of the job's training state. The script's own saves
                  are not shown.
                properties:
                  path:
                    type: string
                    description: The job's own folder inside `spec.checkpoint.path`. Once there is a `step`,
                      another job can start from it with `spec.checkpoint.from`.
                  step:
                    type: integer
                    description: The step of the newest whole checkpoint in that folder. Absent while
                      there is none.
                  time:
                    type: string
                    description: When that checkpoint was written.
                  snapshotStep:
                    type: integer
                    description: The step of the newest snapshot that every node has in memory. It is
                      cleared when the job releases its pods. A finished job shows the last one that it
                      had.
              outputPath:
                type: string
                description: The job's own folder inside `spec.outputPath`.
              warnings:
                type: array
                description: 'What has cost the job some of its work, or puts that at risk: the latest
                  warning of each reason, oldest first. A warning stays after its cause has gone.'
                items:
                  type: object
                  properties:
                    reason:
                      description: Its kind, in one CamelCase word such as `StartedOver` or `CheckpointFailed`.
                      type: string
                    message:
                      description: What happened, and what to do about it.
                      type: string
                    time:
                      description: When it was first said in these words.
                      type: string
                  required:
                  - reason
              startTime:
                type: string
                description: When the ranks first started.
              completionTime:
                type: string
                description: When the job finished.
              incarnations:
                type: string
                description: 'How many pods each node has had, run-length encoded: `1x3,2x1` is one each
                  for three nodes, then two for the fourth. It keeps a replacement pod from reusing a
                  name.'
              longestStopGraceSeconds:
                type: integer
                description: The highest `stopGraceSeconds` that the job's present pods have had. A disconnected
                  pod still uses the old value after an edit, so this is how long its ranks may take to
                  stop.
              placement:
                type: object
                description: The operator's records of suspensions, of waits for machines, and of what
                  the job's next pods must know. A placement is one set of the job's pods, from their
                  creation until all are released. Absent while there is nothing to record.
                properties:
                  number:
                    description: How often the job has released all of its pods, for a suspension or after
                      `scheduling.timeoutSeconds`.
                    type: integer
                  incompleteSince:
                    type: string
                    description: Since when only some of the job's pods have had a machine.
                  releasing:
                    description: Whether the job's pods are being stopped, in order to release them all.
                    type: boolean
                  stoppingPods:
                    description: How many pods may have had ranks when the release began.
                    type: integer
                  stopDeadline:
                    type: string
                    description: When those ranks must have stopped. The release waits until then if one
                      of the pods has vanished, as after a deletion by force.
                  retryTime:
                    type: string
                    description: When the job gets new pods, after it released them for `scheduling.timeoutSeconds`.
                  plannedPods:
                    type: array
                    description: The operator's notes on up to 16 replacement pods that it has yet to
                      create, so that it still knows how the lost pods ended once they are gone.
                    items:
                      type: string
                  excludedMachines:
                    type: array
                    description: Machines with a GPU fault that this placement must not use, because Kueue
                      had pinned the previous one to them.
                    items:
                      type: string
                  retired:
                    type: string
                    description: For each pod index, 1 if scaling down has left it without any process,
                      run-length encoded like `incarnations`. The pod itself may be gone, and with it
                      the proof.
                  hasSecret:
                    description: Whether an earlier placement made the job's Secret.
                    type: boolean
                  hasStepped:
                    description: Whether an earlier placement took steps, so that `resumeArgs` apply.
                    type: boolean
                  suspendedAttempt:
                    description: The latest attempt that was stopped on purpose, and so needs no recovery.
                      It is -1 if there is none.
                    type: integer
                  suspendedSeconds:
                    description: The total time spent suspended, by which the deadlines are extended.
                      Once there is a `startTime`, only the time after it counts.
                    type: integer
                  runningSeconds:
                    description: The total time of `progress.goodput`, up to the end of the latest attempt
                      that has ended.
                    type: number
                  steppingSeconds:
                    description: The part of that time that was spent on steps, including those that were
                      lost.
                    type: number
                  work:
                    type: string
                    description: The operator's note on the step that the job has reached and on its latest
                      saves, for the job's next pods.
        required:
        - spec
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: a job's name may have at most 63 characters, because it is a label's value
        - rule: '(has(self.spec.nodes) ? has(oldSelf.spec.nodes) && self.spec.nodes == oldSelf.spec.nodes
            : !has(oldSelf.spec.nodes)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'' || oldSelf.?status.?resizable.orValue(!oldSelf.?status.?incarnations.hasValue())'
          message: nodes cannot be changed while this job has its pods, because Kueue has admitted them
            as a fixed group or because they run the worker of release 0.1.0; suspend the job, edit it
            once it is Suspended, and resume it
        - rule: '(has(self.spec.minNodes) ? has(oldSelf.spec.minNodes) && self.spec.minNodes == oldSelf.spec.minNodes
            : !has(oldSelf.spec.minNodes)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'' || oldSelf.?status.?resizable.orValue(!oldSelf.?status.?incarnations.hasValue())'
          message: minNodes cannot be changed while this job has its pods, because Kueue has admitted
            them as a fixed group or because they run the worker of release 0.1.0; suspend the job, edit
            it once it is Suspended, and resume it
        - rule: '(has(self.spec.spareNodes) ? has(oldSelf.spec.spareNodes) && self.spec.spareNodes ==
            oldSelf.spec.spareNodes : !has(oldSelf.spec.spareNodes)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'' || oldSelf.?status.?resizable.orValue(!oldSelf.?status.?incarnations.hasValue())'
          message: spareNodes cannot be changed while this job has its pods, because Kueue has admitted
            them as a fixed group or because they run the worker of release 0.1.0; suspend the job, edit
            it once it is Suspended, and resume it
        - rule: '(has(self.spec.leaseSeconds) ? has(oldSelf.spec.leaseSeconds) && self.spec.leaseSeconds
            == oldSelf.spec.leaseSeconds : !has(oldSelf.spec.leaseSeconds)) || oldSelf.spec.suspend &&
            oldSelf.?status.?phase.orValue('''') == ''Suspended'''
          message: leaseSeconds cannot be changed until the job is Suspended; first set suspend to true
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
        - rule: '(has(self.spec.checkpoint) ? has(oldSelf.spec.checkpoint) && self.spec.checkpoint ==
            oldSelf.spec.checkpoint : !has(oldSelf.spec.checkpoint)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: checkpoint cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.outputPath) ? has(oldSelf.spec.outputPath) && self.spec.outputPath ==
            oldSelf.spec.outputPath : !has(oldSelf.spec.outputPath)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: outputPath cannot be changed until the job is Suspended; first set suspend to true
        - rule: '(has(self.spec.takesOver) ? has(oldSelf.spec.takesOver) && self.spec.takesOver == oldSelf.spec.takesOver
            : !has(oldSelf.spec.takesOver)) || oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('''')
            == ''Suspended'''
          message: takesOver cannot be changed until the job is Suspended; first set suspend to true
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
            == ''Suspended'' || self.spec.?revision.orValue(0) > oldSelf.spec.?revision.orValue(0) &&
            self.spec.?code.?digest.hasValue()'
          message: code cannot be changed until the job is Suspended, except by `rankwise sync`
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
        - rule: self.spec.?revision.orValue(0) >= oldSelf.spec.?revision.orValue(0)
          message: revision cannot be lowered or removed; copy its present value into your manifest
