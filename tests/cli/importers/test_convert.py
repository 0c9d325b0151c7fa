"""Manifests of the shapes that people publish."""

import copy
import json
import shlex

import pytest
import yaml

GPUS = {"limits": {"nvidia.com/gpu": 4, "memory": "8Gi"}, "requests": {"nvidia.com/gpu": "4"}}
RUNTIME = """
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata: {name: torch}
spec:
  mlPolicy: {numNodes: 1, torch: {numProcPerNode: auto}}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata: {labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}}
            spec:
              template:
                spec:
                  containers:
                    - name: node
                      image: stock
                      env: [{name: A, value: a}]
                      resources: {limits: {memory: 1Gi}}
"""


def pytorchjob(command, workers=2, master=True, container=(), **spec):
    words = shlex.split(command)
    main = {"name": "pytorch", "image": "i", "command": words[:1], "args": words[1:]}
    role = {"template": {"spec": {"containers": [main | dict(container)]}}}
    roles = {"Master": copy.deepcopy(role)} if master else {}
    roles["Worker"] = role | {"replicas": workers}
    spec = {"pytorchReplicaSpecs": roles, "runPolicy": {"backoffLimit": 2}, **spec}
    return {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": "j"},
        "spec": spec,
    }


def trainjob(command="torchrun t.py", trainer=(), **spec):
    trainer = {"numNodes": 3, "command": shlex.split(command), **dict(trainer)}
    spec = {"runtimeRef": {"name": "torch"}, "trainer": trainer, **spec}
    version = "trainer.kubeflow.org/v1alpha1"
    return {"apiVersion": version, "kind": "TrainJob", "metadata": {"name": "j"}, "spec": spec}


@pytest.fixture
def imported(rankwise, tmp_path):
    def convert(theirs, *flags, code=0, runtime=RUNTIME):
        (tmp_path / "theirs.yaml").write_text(f"{json.dumps(theirs)}\n---\n{runtime}")
        result = rankwise("import", "-f", "theirs.yaml", *flags, code=code)
        if code:
            return result.stderr
        (tmp_path / "ours.yaml").write_text(result.stdout)
        rankwise("render", "-f", "ours.yaml")
        notes = [line[2:] for line in result.stdout.splitlines() if line.startswith("# ")]
        assert all(note in result.stderr for note in notes)
        return yaml.safe_load(result.stdout)["spec"], "\n".join(notes)

    return convert


KUBEFLOWS = "env 'RANK=$(NODE_RANK)' WORLD_SIZE=3"
PLACED = "--nnodes=$(WORLD_SIZE) --node_rank=$(RANK) --master_addr=$(MASTER_ADDR)"
IN_SHELL = "bash -c 'torchrun --nnodes $WORLD_SIZE --node_rank $RANK --nproc_per_node $N t.py'"
ELASTIC = "bash -c 'torchrun --nnodes 1:4 --rdzv_endpoint $PET_RDZV_ENDPOINT t.py'"
ACCELERATE = "accelerate launch --num_processes 6 --machine_rank"
LAUNCHES = {
    "a plain script": (pytorchjob("python t.py $(RANK)"), "python t.py '$(NODE_RANK)'", None, None),
    "a plain script in a shell": (
        pytorchjob("sh -c 'pip install deepspeed==1 && python t.py $$RANK'"),
        "sh -c 'pip install deepspeed==1 && python t.py $RANK'",
        None,
        None,
    ),
    "torchrun with its place": (
        pytorchjob(f"torchrun {PLACED} --nproc_per_node 2 t.py --pod $(RANK) $$(RANK)"),
        "torchrun t.py --pod '$(NODE_RANK)' '$$(RANK)'",
        None,
        2,
    ),
    "nprocPerNode": (pytorchjob("torchrun -m t", nprocPerNode="8"), "torchrun --module t", None, 8),
    "a rank for each GPU": (
        pytorchjob("python -m torch.distributed.run t.py", container={"resources": GPUS}),
        "python -m torch.distributed.run t.py",
        None,
        None,
    ),
    "elastic": (
        pytorchjob("torchrun t.py", 3, False, elasticPolicy={"nProcPerNode": 2}),
        "torchrun t.py",
        None,
        2,
    ),
    "an elastic rendezvous in a shell": (
        pytorchjob(ELASTIC, 3, False, elasticPolicy={"nProcPerNode": 2}),
        f"env 'PET_RDZV_ENDPOINT=$(MASTER_ADDR):$(MASTER_PORT)' {ELASTIC}",
        "PerNode",
        2,
    ),
    "torchrun in a shell": (
        pytorchjob(IN_SHELL, container={"env": [{"name": "N", "value": "2"}]}),
        f"{KUBEFLOWS} {IN_SHELL}",
        "PerNode",
        2,
    ),
    "a script that spawns": (
        pytorchjob("python t.py", nprocPerNode="2"),
        "env 'RANK=$(NODE_RANK)' WORLD_SIZE=6 python t.py",
        "PerNode",
        2,
    ),
    "Accelerate": (
        pytorchjob(f"{ACCELERATE} $(RANK) t.py"),
        f"{KUBEFLOWS} {ACCELERATE} '$(NODE_RANK)' t.py",
        "PerNode",
        2,
    ),
    "a TrainJob on CPUs": (
        trainjob(trainer={"resourcesPerNode": {"requests": {"cpu": "2500m"}}}),
        "torchrun t.py",
        None,
        3,
    ),
    "a TrainJob from the SDK": (
        trainjob("bash -c 'echo 1 >t.py; torchrun t.py'", {"numProcPerNode": 2}),
        "bash -c 'echo 1 >t.py; torchrun t.py'",
        "PerNode",
        2,
    ),
}


@pytest.mark.parametrize("case", LAUNCHES)
def test_the_same_processes_start_with_the_same_meaning_of_rank(imported, case):
    theirs, command, launch, procs = LAUNCHES[case]
    spec, notes = imported(theirs)
    assert (shlex.join(spec["command"]), spec.get("launch")) == (command, launch)
    assert (spec["nodes"], spec.get("procsPerNode"), notes) == (3, procs, "")


@pytest.mark.parametrize(
    ("policy", "size"),
    [
        ({}, (4, None, None)),
        ({"minReplicas": 2, "maxReplicas": 4}, (4, 2, None)),
        ({"minReplicas": 2, "maxReplicas": 8}, (4, 2, None)),
        ({"minReplicas": 2, "maxReplicas": 3}, (3, 2, 1)),
        ({"minReplicas": 3}, (3, None, 1)),  # Kubeflow takes one end of the range for both
        ({"maxReplicas": 4}, (4, None, None)),
    ],
)
def test_an_elastic_range_becomes_a_minimum_and_spares(imported, policy, size):
    spec, _ = imported(pytorchjob("torchrun t.py", 4, False, elasticPolicy=policy))
    assert (spec["nodes"], spec.get("minNodes"), spec.get("spareNodes")) == size


def test_an_elastic_job_has_no_fixed_world_size_and_under_kueue_no_minimum(imported):
    theirs = pytorchjob("bash run.sh", elasticPolicy={"minReplicas": 1, "maxReplicas": 3})
    assert "WORLD_SIZE=$(NNODES)" in imported(theirs)[0]["command"]
    theirs["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "q"}
    spec, notes = imported(theirs)
    assert ("minNodes" in spec, "minReplicas is not carried over" in notes) == (False, True)
    theirs["spec"]["elasticPolicy"]["minReplicas"] = 4
    assert "minReplicas is 4, above maxReplicas of 3" in imported(theirs, code=2)


def test_the_pod_and_the_policy_are_carried_over(imported):
    mounts, ports = [{"name": "d", "mountPath": "/d"}], [{"name": "pytorchjob-port"}]
    policy = {"backoffLimit": 5, "activeDeadlineSeconds": 9, "ttlSecondsAfterFinished": 0}
    policy |= {"suspend": True, "schedulingPolicy": {"queue": "q", "priorityClass": "high"}}
    container = {"resources": GPUS, "volumeMounts": mounts, "ports": ports, "workingDir": "/app"}
    theirs = pytorchjob("torchrun t.py", master=False, container=container, runPolicy=policy)
    worker = theirs["spec"]["pytorchReplicaSpecs"]["Worker"]
    worker["restartPolicy"], volumes = "ExitCode", [{"name": "d", "emptyDir": {}}]
    worker["template"]["metadata"] = {"annotations": {"a": "b"}, "creationTimestamp": None}
    worker["template"]["spec"]["volumes"] = volumes
    pod = {"containers": [{"name": "trainer", "volumeMounts": mounts}], "volumes": volumes}
    assert imported(theirs)[0] == {
        "nodes": 2,
        "gpusPerNode": 4,
        "image": "i",
        "command": ["torchrun", "t.py"],
        "workingDir": "/app",
        "resources": {"limits": {"memory": "8Gi"}},
        "template": {
            "metadata": {"annotations": {"a": "b"}},
            "spec": pod | {"priorityClassName": "high"},
        },
        "failurePolicy": {"maxRestarts": 5, "failOnExitCodes": list(range(1, 128))},
        "scheduling": {"gang": "Volcano", "queue": "q"},
        "suspend": True,
        "activeDeadlineSeconds": 9,
        "ttlSecondsAfterFinished": 0,
    }


POD = {"nodeSelector": {"a": "b"}, "containers": [{"name": "node", "env": [{"name": "B"}]}]}
TARGET = {"targetJobs": [{"name": "node"}]}
JOBS = {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": {"spec": POD}}}}]}


@pytest.mark.parametrize(
    "override",
    [
        {"podSpecOverrides": [TARGET | POD]},
        {"podTemplateOverrides": [TARGET | {"spec": POD}]},
        {"runtimePatches": [{"manager": "m", "trainingRuntimeSpec": {"template": {"spec": JOBS}}}]},
    ],
)
def test_a_trainjob_lies_over_its_runtime(imported, override):
    spec, notes = imported(trainjob(trainer={"resourcesPerNode": GPUS}, **override))
    assert (spec["image"], spec["gpusPerNode"], notes) == ("stock", 4, "")
    assert [entry["name"] for entry in spec["env"]] == ["A", "B"]
    assert spec["template"] == {"spec": {"nodeSelector": {"a": "b"}}}


LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"


def runtime_with(steps, container="node"):
    """The runtime with a replicated job for each name in `steps`, whose image has that name."""
    runtime = yaml.safe_load(RUNTIME)
    runtime["spec"]["template"]["spec"]["replicatedJobs"] = [
        {
            "name": name,
            "template": {
                "metadata": {"labels": {LABEL: step} if step else None},
                "spec": {
                    "template": {"spec": {"containers": [{"name": container, "image": name}]}}
                },
            },
        }
        for name, step in steps.items()
    ]
    return json.dumps(runtime)


@pytest.mark.parametrize("container", ["node", "pytorch"])
@pytest.mark.parametrize(
    "steps", [{"node": None, "main": "trainer"}, {"main": None}, {"a": "initializer", "main": None}]
)
def test_the_job_that_trains_is_the_labelled_or_the_only_one(imported, steps, container):
    override = {"targetJobs": [{"name": "main"}], "nodeSelector": {"a": "b"}}
    theirs = trainjob(podSpecOverrides=[override])
    spec, notes = imported(theirs, runtime=runtime_with(steps, container))
    assert (spec["image"], spec["command"]) == ("main", ["torchrun", "t.py"])
    assert spec["template"] == {"spec": {"nodeSelector": {"a": "b"}}}
    assert notes.count("is not carried over") == len(steps) - 1


def test_a_runtime_with_several_jobs_needs_the_label(imported):
    said = imported(trainjob(), code=2, runtime=runtime_with({"a": None, "b": None}))
    assert f"(it has a, b); give that one alone the label {LABEL}: trainer" in said


@pytest.mark.parametrize("form", ["yaml", "json"])
def test_text_in_any_language_stays_readable_and_unchanged(rankwise, tmp_path, form):
    words = ["é 数 🙂", "a\x85b", "a\u2028 b\n", "\x9b\x1b[2J"]
    theirs = pytorchjob("python", container={"args": ["t.py", *words]})
    (tmp_path / "theirs.json").write_text(json.dumps(theirs))
    printed = rankwise("import", "-f", "theirs.json", "-o", form).stdout
    assert (words[0] in printed, "\x9b" in printed, "\x1b" in printed) == (True, False, False)
    read = json.loads if form == "json" else yaml.safe_load
    assert read(printed)["spec"]["command"][2:] == words


INDEX = {"fieldRef": {"fieldPath": "metadata.labels['batch.kubernetes.io/job-completion-index']"}}


def test_a_job_that_kueue_would_have_resumed_is_not_left_suspended(imported):
    metadata = {"name": "j", "labels": {"kueue.x-k8s.io/queue-name": "q"}}
    spec, notes = imported(trainjob(suspend=True) | {"metadata": metadata})
    assert ("suspend" in spec, "suspend is not carried over" in notes) == (False, True)


def unlike():
    theirs = pytorchjob("python t.py")
    theirs["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["nodeSelector"] = {"a": "b"}
    return theirs


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        (
            trainjob(trainer={"env": [{"name": "I", "valueFrom": INDEX}]}),
            "pods will not have batch",
        ),
        (unlike(), "the Worker's template.spec was"),
        (pytorchjob("python t.py", novel={"a": 1}), "spec.novel is not carried over"),
        (pytorchjob("python t.py", runPolicy={"managedBy": "x"}), "spec.runPolicy.managedBy is"),
        (pytorchjob("python t.py", runPolicy={}), "it restarted for ever"),
        (pytorchjob("torchrun t.py", elasticPolicy={"maxReplicas": 9}), "range is not carried"),
        (pytorchjob("torchrun t.py"), "a rank for each CPU core"),
        (pytorchjob("torchrun --tee 3 t.py"), "ignores --tee"),
        (pytorchjob("torchrun --standalone t.py"), "told of 1 of the 3 nodes"),
        (pytorchjob("bash -c 'torchrun --standalone t.py'"), "told of 1 of the 3 nodes"),
        (pytorchjob("bash -c 'torchrun --nnodes=4 t.py'"), "4 nodes, but the job had 3 pods"),
        (pytorchjob("torchrun --nnodes=4:8 t.py"), "4:8 nodes, but the job had 3 pods"),
        (pytorchjob("torchrun t.py", 1, False, elasticPolicy={"maxReplicas": 9}), "has 1 node\n"),
        (pytorchjob("bash run.sh"), "procsPerNode is taken to be 1"),
        (pytorchjob("python t.py --host j-master-0"), "no host j-master-0"),
        (pytorchjob("python t.py", container={"resources": GPUS}), "one process with its 4 GPUs"),
        (
            pytorchjob("python t.py", container={"env": [{"name": "MASTER_PORT"}]}),
            "env MASTER_PORT",
        ),
        (trainjob(initializer={"model": {"storageUri": "a"}}), "spec.initializer is not"),
    ],
)
def test_what_is_not_carried_over_is_named(imported, theirs, words):
    assert words in imported(theirs)[1] + "\n"


def test_an_images_entrypoint_has_to_be_given(imported):
    theirs = pytorchjob("a --epochs 1", container={"command": None})
    assert "--entrypoint" in imported(theirs, code=2)
    spec, _ = imported(theirs, "--entrypoint=python 'my net.py'")
    assert spec["command"] == ["python", "my net.py", "--epochs", "1"]


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ({"kind": "TFJob"}, "expected a PyTorchJob or a TrainJob, but found TFJob"),
        (pytorchjob("python t.py", workers="two"), "Worker.replicas: must be a whole number"),
        (pytorchjob("python t.py", container={"args": [1]}), "args[0]: must be text"),
        (trainjob(runtimeRef={"name": "other"}), "give it with --runtime FILE"),
        (trainjob(runtimeRef={"name": "other"}), "which has the ClusterTrainingRuntime torch,"),
    ],
)
def test_what_cannot_be_imported_is_refused_with_the_reason(imported, theirs, words):
    assert words in imported(theirs, code=2)
    assert "not PyTorch's" in imported(
        trainjob(), code=2, runtime=RUNTIME.replace("torch: {", "mpi: {")
    )
