"""A job from the flags of `rankwise run`."""

import contextlib
import re
import secrets
from dataclasses import dataclass, field, fields
from pathlib import Path

from rankwise.errors import SetupError
from rankwise.launchers import torchrun
from rankwise_cli.errors import InputError
from rankwise_cli.manifests import flag_names, variables, volumes
from rankwise_cli.manifests.files import read_job
from rankwise_cli.manifests.overrides import Overrides, given
from rankwise_cli.manifests.validation import as_written, validate
from rankwise_cli.output import say
from rankwise_operator.api.base import API_VERSION, KIND, Manifest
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
        original = None if file is None else self._read(file)
        if original:
            manifest = merge(as_written(original), {"metadata": given(name=name)})
        else:
            manifest = self._manifest(name)
        with flag_names.in_errors(self.overrides.set_fields, has_manifest=bool(original)):
            job = validate(self.overrides.apply(manifest), flag_names.SOURCE)
        said = overruled(original) if original else []
        for warning in overruled(job):
            if warning not in said:
                say(warning)
        return job

    def _read(self, file: str) -> TrainingJob:
        for flag in fields(self):
            value = getattr(self, flag.name)
            if flag.name != "overrides" and value not in (None, []) and value is not False:
                what = "a command" if flag.name == "command" else f"--{flag.name}"
                raise InputError(
                    f"{what.replace('_', '-')} does not go with a manifest; put it in {file}, "
                    "or change its field with --set"
                )
        return read_job(file)

    def _manifest(self, name: str | None) -> Manifest:
        if not self.command:
            raise InputError("give a command, as in `-- python train.py`, or a manifest with -f")
        if self.command[0].endswith((".yaml", ".yml", ".json")):
            raise InputError(f"{self.command[0]} looks like a manifest; put -f in front of it")
        if self.memory and re.fullmatch(r"[\d.]{1,6}m?", self.memory):
            raise InputError(f"--memory: {self.memory} is next to nothing; write 512Mi or 64Gi")
        mounts, mounted = volumes.parse(self.volume)
        trainer = given(envFrom=variables.sources(self.secret), volumeMounts=mounts)
        pod = given(containers=trainer and [{"name": TRAINER, **trainer}], volumes=mounted)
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
            env=variables.entries(self.env, self.secret),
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
