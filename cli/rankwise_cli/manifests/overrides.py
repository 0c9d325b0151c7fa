"""The flags of `rankwise run` that change a job, whether it comes from flags or from a manifest."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankwise_cli.manifests import labels
from rankwise_operator.api.base import Manifest
from rankwise_operator.plan.merge import merge

# How long pods wait for `run --fetch` to begin. It extends that for as long as it copies.
FETCH_SECONDS = 600


@dataclass(frozen=True)
class Overrides:
    """Changes to a job. Each field takes what the flag of that name takes."""

    label: Sequence[str] = ()
    hold: int | None = None
    output_path: str | None = None
    fetch: Sequence[str] = ()

    def apply(self, manifest: Manifest) -> Manifest:
        """Returns a changed copy of the manifest, which has yet to be validated."""
        policy = given(holdSeconds=self.hold)
        spec = given(
            outputPath=self.output_path,
            fetchSeconds=FETCH_SECONDS if self.fetch else None,
            failurePolicy=policy,
        )
        metadata = given(labels=dict(map(labels.parse, self.label)))
        return merge(manifest, given(metadata=metadata, spec=spec))


def given(**values: object) -> Manifest:
    """The arguments that are set and not empty, as a mapping."""
    return {name: value for name, value in values.items() if value not in (None, [], {})}
