"""Jobs that the model and the API server must judge alike."""

from rankwise_operator.api.spec import MAX_FILES_BYTES
from tests.support.jobs import manifest


def trainer(**fields):
    return {"spec": {"containers": [{"name": "trainer", **fields}]}}


HALF = "é" * (MAX_FILES_BYTES // 4)

# Each with a word that the refusal has to contain.
BAD = {
    "no nodes": (manifest(nodes=0), "spec.nodes"),
    "too many nodes": (manifest(nodes=4097), "4096"),
    "quoted number": (manifest(nodes="2"), "spec.nodes"),
    "minimum above the size": (manifest(nodes=2, minNodes=3), "minNodes cannot exceed nodes"),
    "minimum above the default": (manifest(minNodes=2), "minNodes cannot exceed nodes"),
    "no minimum": (manifest(minNodes=0), "spec.minNodes"),
    "minimum under Kueue": (
        manifest(nodes=2, minNodes=1, scheduling={"gang": "Kueue"}),
        "admits a fixed group",
    ),
    "negative spares": (manifest(spareNodes=-1), "spec.spareNodes"),
    "short lease": (manifest(leaseSeconds=1), "spec.leaseSeconds"),
    "negative GPUs": (manifest(gpusPerNode=-1), "spec.gpusPerNode"),
    "shared GPU": (manifest(gpusPerNode=2, procsPerNode=3), "cannot share a GPU"),
    "no command": (manifest(command=None), "spec.command"),
    "empty command": (manifest(command=[]), "spec.command"),
    "empty program": (manifest(command=[""]), "cannot be empty"),
    "command as text": (manifest(command="python train.py"), "spec.command"),
    "number in command": (manifest(command=["python", 0.0003]), "spec.command[1]"),
    "number in env": (manifest(env=[{"name": "A", "value": 1}]), "spec.env[0].value"),
    "boolean in env": (manifest(env=[{"name": "A", "value": True}]), "spec.env[0].value"),
    "= in a variable": (manifest(env=[{"name": "A=1"}]), "spec.env[0].name"),
    "two sources": (
        manifest(env=[{"name": "A", "value": "1", "valueFrom": {"fieldRef": {}}}]),
        "not both",
    ),
    "typo": (manifest(node=2), "spec.node"),
    "nested typo": (manifest(failurePolicy={"maxRestart": 1}), "maxRestart"),
    "unknown autoInit": (manifest(autoInit="torch"), "spec.autoInit"),
    "space in image": (manifest(image="my image"), "spec.image"),
    "bad quantity": (manifest(resources={"limits": {"memory": "16GB"}}), "limits.memory"),
    "bad resource": (manifest(gpuResource="gpu"), "spec.gpuResource"),
    "absolute file": (manifest(files={"/etc/passwd": ""}), "relative path"),
    "escaping file": (manifest(files={"a/../../b": ""}), "relative path"),
    "folder as file": (manifest(files={"a/": ""}), "relative path"),
    "file as folder": (manifest(files={"a": "", "a/b": ""}), "another file's folder"),
    "large files": (manifest(files={"a": HALF, "b": HALF + "x"}), "200 KiB"),
    "long name": (manifest("n" * 64), "63 characters"),
    "capital in name": (manifest("GPT"), "metadata.name"),
    "nameless container": (manifest(template={"spec": {"containers": [{}]}}), "containers[0].name"),
    "too many ranks": (manifest(procsPerNode=257), "256"),
    "unknown gang": (manifest(scheduling={"gang": "kueue"}), "spec.scheduling.gang"),
    "queue without a gang": (manifest(scheduling={"queue": "a"}), "needs a gang"),
    "bad queue": (manifest(scheduling={"gang": "Kueue", "queue": "A"}), "spec.scheduling.queue"),
    "empty checkpoint path": (manifest(checkpoint={"path": ""}), "spec.checkpoint.path"),
    "NUL in a path": (manifest(checkpoint={"from": "/a\0b"}), "spec.checkpoint.from"),
    "newline after a path": (manifest(checkpoint={"path": "/a\n"}), "spec.checkpoint.path"),
    "long path": (manifest(checkpoint={"path": "/" + "a" * 900}), "900"),
    "no interval": (manifest(checkpoint={"everySeconds": 0}), "spec.checkpoint.everySeconds"),
    "nothing kept": (manifest(checkpoint={"keep": 0}), "spec.checkpoint.keep"),
    "checkpoint as text": (manifest(checkpoint="/checkpoints"), "spec.checkpoint"),
    "zero deadline": (manifest(activeDeadlineSeconds=0), "spec.activeDeadlineSeconds"),
}

GOOD = {
    "minimal": manifest(),
    "queued": manifest(scheduling={"gang": "Volcano", "queue": "team.a"}, suspend=True),
    "elastic": manifest(nodes=3, minNodes=1, spareNodes=2, leaseSeconds=5),
    "spares under Kueue": manifest(nodes=2, minNodes=2, spareNodes=1, scheduling={"gang": "Kueue"}),
    "snapshots only": manifest(checkpoint={}),
    "checkpoints": manifest(checkpoint={"path": "/é $(A)", "from": "/b/job-1", "keep": 1}),
    "longest name": manifest("9." + "n" * 61),
    "one rank for four GPUs": manifest(gpusPerNode=4, procsPerNode=1),
    "fractional CPU": manifest(resources={"limits": {"cpu": 0.5, "memory": "1Gi"}}),
    "nulls": manifest(env=None, procsPerNode=None, template=None),
    "files at the limit": manifest(files={".a": HALF, "dir/..b c": HALF}),
    "image in the template": manifest(image=None, template=trainer(image="other")),
    "resource claims": manifest(
        gpusPerNode=1, gpuResource="", resources={"claims": [{"name": "g"}]}
    ),
}
