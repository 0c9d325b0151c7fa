"""The parts of a pod that the operator has to understand. Kubernetes checks all the others."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, WithJsonSchema, model_validator

from rankwise_operator.api.base import Manifest, Model, OpenModel, rules

DEFAULT_GRACE_SECONDS = 30  # Kubernetes' default for terminationGracePeriodSeconds
TRAINER = "trainer"

_QUANTITY = r"^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$"
_ONE_SOURCE = "give value or valueFrom, not both"


def _check_quantity(value: Any) -> Any:
    if not re.fullmatch(_QUANTITY, str(value)):
        raise ValueError(f"{value!r} is not a quantity; write one like 500m, 2 or 16Gi")
    return value


# Untyped, since int-or-string would refuse the `cpu: 0.5` that a container accepts.
Quantity = Annotated[
    Any,
    AfterValidator(_check_quantity),
    WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True, "pattern": _QUANTITY}),
]


class EnvVar(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("!has(self.valueFrom) || !has(self.value) || self.value == ''", _ONE_SOURCE)
        )
    )

    name: str = Field(pattern=r"^[ -<>-~]+$")
    """The variable's name."""
    value: str | None = None
    """Its value. `$(OTHER)` expands to an earlier variable, and `$$` to `$`."""
    value_from: dict[str, Manifest] | None = None
    """A source for the value, such as `secretKeyRef`, as in a container."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.value and self.value_from is not None:
            raise ValueError(_ONE_SOURCE)
        return self


class Resources(Model):
    limits: dict[str, Quantity] | None = None
    """The most that the container may use."""
    requests: dict[str, Quantity] | None = None
    """What the scheduler sets aside for it."""
    claims: list[Manifest] | None = None
    """Entries of the pod's `resourceClaims` that the container uses."""


class Container(OpenModel):
    name: str = Field(max_length=63)
    """The container's name. The one that runs the ranks is `trainer`."""
    image: str | None = None
    """The container's image."""
    env: list[EnvVar] | None = Field(default=None, max_length=1000)
    """Its environment variables."""
    resources: Resources | None = None
    """Its requests and limits."""
    volume_mounts: list[Manifest] | None = None
    """Its mounts, merged by `mountPath`."""


class PodSpec(OpenModel):
    containers: list[Container] | None = Field(default=None, max_length=64)
    """Sidecars, and changes to `trainer`."""
    init_containers: list[Container] | None = Field(default=None, max_length=64)
    """Containers that run first, and native sidecars."""
    volumes: list[Manifest] | None = None
    """Volumes, merged by name."""
    termination_grace_period_seconds: int | None = Field(default=None, ge=0)
    """How long the ranks get after SIGTERM when a pod is told to stop. Kubernetes gives 30."""


class PodMetadata(Model):
    labels: dict[str, str] | None = None
    """Labels for every pod."""
    annotations: dict[str, str] | None = None
    """Annotations for every pod."""


class PodTemplate(Model):
    metadata: PodMetadata = PodMetadata()
    """The pods' labels and annotations."""
    spec: PodSpec = PodSpec()
    """Any field of a pod's spec."""


def trainer(pod: Manifest) -> Manifest:
    """The spec of the container that runs the agent and the ranks."""
    containers: list[Manifest] = pod["spec"]["containers"]
    return next(container for container in containers if container["name"] == TRAINER)
