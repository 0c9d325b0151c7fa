"""Pod templates that the cluster's admin has named, in the chart's values."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from rankwise_operator.api import problems
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import PodTemplate


class ProfileError(Exception):
    """The chart's values are wrong or lack a profile.

    The admin can mend this, so a job waits rather than fails.
    """


@dataclass(frozen=True)
class Profiles:
    """The chart's `profiles` by name, and its `defaultProfile`."""

    # Each is checked only when a job needs it, so that a bad one holds up no other job.
    templates: dict[str, Any] = field(default_factory=dict)
    default: str = ""

    @classmethod
    def from_values(cls, values: Any) -> "Profiles":
        templates = values.get("profiles") or {} if isinstance(values, dict) else None
        if not isinstance(templates, dict):
            raise ProfileError("expected the chart's values, with a mapping under `profiles`")
        return cls(templates, str(values.get("defaultProfile") or ""))

    def choose(self, job: TrainingJob) -> PodTemplate:
        """The job's profile, or an empty template if it has none. Raises `ProfileError`."""
        name = self.default if job.spec.profile is None else job.spec.profile
        if not name:
            return PodTemplate()
        if name not in self.templates:
            known = ", ".join(sorted(self.templates)) or "none"
            raise ProfileError(f"there is no profile {name!r}; the chart's values define {known}")
        try:
            return PodTemplate.model_validate(self.templates[name] or {})
        except ValidationError as error:
            found = "; ".join(problems.describe(error, within=("spec", "template")))
            raise ProfileError(f"the profile {name!r} is not a pod template: {found}") from None
