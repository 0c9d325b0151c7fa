"""A TrainingJob that an importer is building, with notes on what it could not carry over."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rankwise_cli.errors import InputError
from rankwise_cli.importers.models import Object, leftovers
from rankwise_operator.api.base import API_VERSION, KIND, Manifest
from rankwise_operator.api.pod import TRAINER
from rankwise_operator.plan.gangs.kueue import QUEUE_LABEL

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_TOP_LEVEL = ("image", "workingDir", "env", "resources")
_IDENTITY = re.compile(r"\b(RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT|PET_[A-Z_]+)\b")
_THEIR_LABELS = re.compile(
    r"(training\.kubeflow\.org|jobset\.sigs\.k8s\.io|batch\.kubernetes\.io)/[\w-]+"
)


@dataclass(frozen=True)
class Sources:
    """What an importer may need besides the manifest: `--entrypoint`, and other objects."""

    entrypoint: list[str]
    find: Callable[[str, str, str | None], Manifest]  # by kind, name and namespace


@dataclass
class Draft:
    """Collects a TrainingJob's spec, and notes for the user, from another operator's job.

    An importer calls `take_pod` and sets the rest of `spec`. `manifest` is called last and only
    once, since it adds notes of its own.
    """

    source: Object
    spec: Manifest = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.notes += [f"{path} is not carried over" for path in leftovers(self.source)]

    @property
    def name(self) -> str:
        metadata = self.source.metadata
        return metadata.name or (metadata.generate_name or "").rstrip("-.")

    def take_pod(self, pod: Manifest, main: str, entrypoint: list[str]) -> list[str]:
        """Copies a pod into the spec, except for the command of `main`, which it returns."""
        containers = pod["spec"].get("containers") or []
        found = [container for container in containers if container["name"] == main]
        found = found or containers[:1]
        if not found:
            raise InputError(f"the pod has no containers; add one named {main}")
        trainer = dict(found[0])
        others = [container for container in containers if container is not found[0]]
        if any(other["name"] == TRAINER for other in others):
            raise InputError(f"a sidecar is named {TRAINER}, as ours is; rename it")
        command, arguments = trainer.pop("command", None), trainer.pop("args", [])
        if not (command or entrypoint):
            raise InputError(
                "the container has no command, and the image's entrypoint cannot be read from "
                "here; give it, as in --entrypoint 'python train.py'"
            )
        self.spec |= {name: trainer.pop(name) for name in _TOP_LEVEL if name in trainer}
        self._take_gpus()
        ports = [port for port in trainer.pop("ports", []) if port.get("name") != "pytorchjob-port"]
        trainer = _filled(trainer | {"name": TRAINER, "ports": ports})
        rest = {name: value for name, value in pod["spec"].items() if name != "restartPolicy"}
        rest["containers"] = [trainer, *others] if len(trainer) > 1 or others else None
        template = {"metadata": _filled(pod["metadata"]), "spec": _filled(rest)}
        self.spec["template"] = _filled(template)
        for other in [*others, *rest.get("initContainers", [])]:
            if used := _IDENTITY.search(json.dumps(other)):
                self.notes.append(f"{other['name']} mentions {used[0]}, which only ranks are given")
        return [*(command or entrypoint), *arguments]

    def manifest(self) -> Manifest:
        given = self.source.metadata
        annotations = {
            name: value for name, value in given.annotations.items() if name != _LAST_APPLIED
        }
        metadata = {"name": self.name, "namespace": given.namespace, "labels": given.labels}
        text, name = json.dumps(self.spec), re.escape(self.name)
        if host := re.search(rf"\b{name}-(master|worker|[a-z]+-0)-\d+", text):
            self.notes.append(f"there will be no host {host[0]}; use $(MASTER_ADDR)")
        if label := _THEIR_LABELS.search(text):
            self.notes.append(f"pods will not have {label[0]}; ours begin with rankwise.dev/")
        if QUEUE_LABEL in given.labels and self.spec.pop("suspend", None):
            self.notes.append("suspend is not carried over: Kueue holds the job's pods instead")
        if not given.name:
            self.notes.append(f"generateName is not carried over, so the name is {self.name}")
        size = ("nodes", "minNodes", "spareNodes", "gpusPerNode", "procsPerNode")
        first = (*size, "image", "launch", "command")
        spec = dict.fromkeys(first) | self.spec
        return {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": _filled(metadata | {"annotations": annotations}),
            "spec": _filled(spec),
        }

    def _take_gpus(self) -> None:
        """Moves a request for whole GPUs from `resources` to `gpusPerNode`."""
        resources = self.spec.get("resources", {})
        amounts = resources.get("requests", {}) | resources.get("limits", {})
        for name, amount in amounts.items():
            if name.endswith("/gpu") and str(amount).isdecimal() and int(amount):
                self.spec["gpusPerNode"] = int(amount)
                self.spec["gpuResource"] = None if name == "nvidia.com/gpu" else name
                rest = {
                    part: _filled(given | {name: None}) if isinstance(given, dict) else given
                    for part, given in resources.items()
                }
                self.spec["resources"] = _filled(rest)
                return


def _filled(mapping: dict[str, Any]) -> dict[str, Any]:
    """The mapping without its empty values."""
    return {name: value for name, value in mapping.items() if value not in (None, {}, [])}
