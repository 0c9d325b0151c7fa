"""The TrainingJob itself."""

import re
from typing import Literal

from pydantic import field_validator

from rankwise_operator.api.base import DNS_NAME, Model, OpenModel, rules
from rankwise_operator.api.spec import Spec
from rankwise_operator.api.status import Status

MAX_NAME = 63
_LONG_NAME = f"a job's name may have at most {MAX_NAME} characters, because it is a label's value"

JOB_RULES = rules((f"size(self.metadata.name) <= {MAX_NAME}", _LONG_NAME))


class Metadata(OpenModel):
    name: str
    namespace: str | None = None
    uid: str | None = None
    generation: int | None = None
    creation_timestamp: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None

    @field_validator("name")
    @classmethod
    def _is_a_legal_name(cls, name: str) -> str:
        if len(name) > MAX_NAME:
            raise ValueError(_LONG_NAME)
        if not re.fullmatch(DNS_NAME, name):
            raise ValueError(
                "use lower-case letters, digits, '-' and '.', with a letter or digit at each end"
            )
        return name


class TrainingJob(Model):
    """Runs a training script on one or more nodes, and restarts it in place when it fails."""

    api_version: Literal["rankwise.dev/v1"]
    kind: Literal["TrainingJob"]
    metadata: Metadata
    spec: Spec
    """What to run, and on how many nodes and GPUs."""
    status: Status = Status()
    """The job's current state. The operator writes this."""
