"""A job from the flags of `rankwise run`."""

import contextlib
import os
import re
import secrets
from dataclasses import dataclass, field, fields
from pathlib import Path

from rankwise.errors import SetupError
from rankwise.launchers import torchrun
from rankwise_cli.errors import InputError
from rankwise_cli.manifests import flag_names
from rankwise_cli.manifests.files import read_job
from rankwise_cli.manifests.overrides import Overrides, given
from rankwise_cli.manifests.validation import as_written, validate
from rankwise_cli.output import say
from rankwise_operator.api.base import API_VERSION, DNS_NAME, KIND, Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import TRAINER
from rankwise_operator.plan.merge import merge
from rankwise_operator.plan.template import overruled


@dataclass(frozen=True)
class Flags:
    """The flags of `rankwise run` that describe a job, as the user gave them."""

    command: list[str] = field(default_factory=list)
    image: str | None = None
    nodes: int | None = None
    min_nodes: int | None = None
    spare_nodes: int | None = None
    gpus: int | None = None
    procs: int | None = None
    cpu: str | None = None
    memory: str | None = None
    env: list[str] = field(default_factory=list)
    secret: list[str] = field(default_factory=list)
    volume: list[str] = field(default_factory=list)
    queue: str | None = None
    gang: str | None = None
    profile: str | None = None
    prepare: str | None = None
    per_node: bool = False
    max_restarts: int | None = None
    lease_seconds: int | None = None
    resume_arg: list[str] = field(default_factory=list)
    checkpoint: str | None = None
    checkpoint_from: str | None = None
    overrides: Overrides = Overrides()

    def job(self, file: str | None, name: str | None) -> TrainingJob:
        """The job from these flags, or else from the manifest `file` and only `overrides`."""
        if file is None:
            with flag_names.in_errors():
                job = validate(self.overrides.apply(self._manifest(name)), flag_names.SOURCE)
            for warning in overruled(job):
                say(warning)
            return job
        for flag in fields(self):
            value = getattr(self, flag.name)
            if flag.name != "overrides" and value not in (None, []) and value is not False:
                what = "a command" if flag.name == "command" else f"--{flag.name}"
                raise InputError(
                    f"{what.replace('_', '-')} does not go with a manifest; put it in {file}"
                )
        renamed = merge(as_written(read_job(file)), {"metadata": given(name=name)})
        with flag_names.in_errors():
            return validate(self.overrides.apply(renamed), flag_names.SOURCE)

    def _manifest(self, name: str | None) -> Manifest:
        if not self.command:
            raise InputError("give a command, as in `-- python train.py`, or a manifest with -f")
        if self.command[0].endswith((".yaml", ".yml", ".json")):
            raise InputError(f"{self.command[0]} looks like a manifest; put -f in front of it")
        if self.memory and re.fullmatch(r"[\d.]{1,6}m?", self.memory):
            raise InputError(f"--memory: {self.memory} is next to nothing; write 512Mi or 64Gi")
        claims = list(map(_volume, self.volume))
        mounts = [mount for mount, _ in claims]
        if len({mount["mountPath"] for mount in mounts}) < len(mounts):
            raise InputError("--volume: two have the same path; give each its own")
        trainer = given(
            envFrom=[
                {"secretRef": {"name": _secret(flag)}} for flag in self.secret if "=" not in flag
            ],
            volumeMounts=mounts,
        )
        pod = given(
            containers=trainer and [{"name": TRAINER, **trainer}],
            volumes=list({volume["name"]: volume for _, volume in claims}.values()),
        )
        gang = self.gang.capitalize() if self.gang else self.queue and "Kueue"
        spec = given(
            nodes=self.nodes or _torchrun_nodes(self.command, is_elastic=bool(self.min_nodes)),
            minNodes=self.min_nodes,
            spareNodes=self.spare_nodes,
            leaseSeconds=self.lease_seconds,
            gpusPerNode=self.gpus,
            procsPerNode=self.procs,
            image=self.image,
            command=self.command,
            resumeArgs=self.resume_arg,
            checkpoint=given(path=self.checkpoint, **{"from": self.checkpoint_from}),
            launch="PerNode" if self.per_node else None,
            prepare=self.prepare,
            env=[*map(_variable, self.env), *(_key(flag) for flag in self.secret if "=" in flag)],
            resources=given(limits=given(cpu=self.cpu, memory=self.memory)),
            profile=self.profile,
            template=given(spec=pod),
            failurePolicy=given(maxRestarts=self.max_restarts),
            scheduling=given(gang=gang, queue=self.queue),
        )
        metadata = {"name": _new_name(self.command) if name is None else name}
        return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}


def _torchrun_nodes(command: list[str], is_elastic: bool) -> int | None:
    """The nodes that the command's `--nnodes` asks for, if it starts with torchrun.

    Of a range, that is the high end for a job that can also train on fewer, or else the low end.
    """
    with contextlib.suppress(SetupError):  # validation reports it
        if (wrapper := torchrun.unwrap(command)) and wrapper.nodes:
            return wrapper.nodes[-1 if is_elastic else 0]
    return None


def _new_name(command: list[str]) -> str:
    script = next(
        (Path(word).stem for word in command if word.endswith((".py", ".sh"))), Path.cwd().name
    )
    stem = re.sub("[^a-z0-9]+", "-", script.lower())[:30].strip("-")
    return f"{stem or 'job'}-{secrets.token_hex(2)}"


def _variable(flag: str) -> Manifest:
    name, equals, value = flag.partition("=")
    if not equals and name not in os.environ:
        raise InputError(f"--env: {name} is not set here; write {name}=VALUE")
    # Kubernetes would expand $(NAME), and read $$ as $.
    return {"name": name, "value": (value if equals else os.environ[name]).replace("$", "$$")}


def _secret(name: str) -> str:
    if not re.fullmatch(DNS_NAME, name):
        raise InputError("--secret: expected a Secret's name, or NAME=SECRET/KEY")
    return name


def _key(flag: str) -> Manifest:
    """The variable for `--secret NAME=SECRET/KEY`.

    No error quotes the flag, in case somebody gave it the secret value itself.
    """
    name, _, source = flag.partition("=")
    secret, _, key = source.partition("/")
    if not re.fullmatch(r"[\w.-]+", key):
        raise InputError(f"--secret: expected {name}=SECRET/KEY, with a Secret of the cluster")
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": _secret(secret), "key": key}}}


def _volume(flag: str) -> tuple[Manifest, Manifest]:
    """Returns the mount and the volume for a `--volume`."""
    if not (match := re.fullmatch(f"(?P<claim>{DNS_NAME}):(?P<path>/[^:]+)(?P<ro>:ro)?", flag)):
        raise InputError(
            f"--volume: expected a PersistentVolumeClaim and an absolute path, as in data:/data "
            f"or data:/data:ro, but got {flag}"
        )
    name = f"claim-{match['claim'].replace('.', '-')}"[:63].rstrip("-")
    mount = given(name=name, mountPath=match["path"], readOnly=match["ro"] and True)
    return mount, {"name": name, "persistentVolumeClaim": {"claimName": match["claim"]}}
