"""What a kubelet would do with a planned pod: fill its volume and resolve its variables."""

import re
from collections.abc import Mapping
from pathlib import Path

from rankwise.protocol import codec, config
from rankwise.protocol.config import LOOPBACK, JobConfig
from rankwise_cli.errors import InputError
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.pod import trainer
from rankwise_operator.plan import names
from rankwise_operator.plan.bundle import worker_zip

MACHINE = "localhost"


def write_job_files(folder: Path, job: JobConfig, token: str) -> None:
    """Writes the files that the configuration volumes of all of a job's pods would share."""
    folder.mkdir(mode=0o700, parents=True)
    (folder / config.WORKER_FILE).write_bytes(worker_zip())
    (folder / config.JOB_FILE).write_bytes(codec.dumps(job).encode())
    (folder / config.TOKEN_FILE).write_text(token)


def write_pod_files(folder: Path, job_files: Path, pod: Manifest) -> None:
    """Fills one pod's configuration volume: links to the job's files, and its own annotations."""
    annotations = pod["metadata"]["annotations"]
    folder.mkdir(mode=0o700)
    for file in job_files.iterdir():
        (folder / file.name).symlink_to(file)
    (folder / config.HANDOVER_FILE).write_bytes(annotations[names.HANDOVER_ANNOTATION].encode())
    write_policy(folder, annotations[names.POLICY_ANNOTATION])


def write_policy(folder: Path, text: str) -> None:
    """Replaces the file in one step, since the agent may be reading it."""
    file, draft = folder / config.POLICY_FILE, folder / f"{config.POLICY_FILE}.new"
    if not file.exists() or file.read_bytes() != text.encode():
        draft.write_bytes(text.encode())
        draft.replace(file)


def resolve_env(pod: Manifest, caller: Mapping[str, str]) -> dict[str, str]:
    """Resolves the trainer's variables. Any that needs a cluster is taken from `caller`."""
    env: dict[str, str] = {}
    for variable in trainer(pod)["env"]:
        name, source = variable["name"], variable.get("valueFrom")
        if not source:
            env[name] = expand(variable.get("value", ""), env)
        elif (value := _field(pod, source.get("fieldRef", {}).get("fieldPath"))) is not None:
            env[name] = value
        elif name in caller:
            env[name] = caller[name]
        elif not any(reference.get("optional") for reference in source.values()):
            raise InputError(
                f"env {name}: only a cluster can supply its {', '.join(source)}; "
                f"set {name} in your own environment"
            )
        if "\0" in env.get(name, ""):
            raise InputError(f"env {name}: a variable cannot hold a NUL character; remove it")
    return env


def expand(value: str, earlier: Mapping[str, str]) -> str:
    """Expands `$(NAME)` and `$$` as Kubernetes does."""

    def substitute(match: re.Match[str]) -> str:
        return "$" if match[0] == "$$" else earlier.get(match[1], match[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", substitute, value)


def _field(pod: Manifest, path: object) -> str | None:
    """The value of a downward API field, or None if it has none in local mode."""
    metadata = pod["metadata"]
    fields = {
        "metadata.name": metadata["name"],
        "metadata.namespace": metadata.get("namespace", "default"),
        "spec.nodeName": MACHINE,
        "status.podIP": LOOPBACK,
        "status.hostIP": LOOPBACK,
    }
    for part in ("labels", "annotations"):
        fields |= {f"metadata.{part}['{key}']": value for key, value in metadata[part].items()}
    return fields.get(str(path))
