"""The flags of `rankwise run` that change a job, whether it comes from flags or from a manifest."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise_cli.errors import InputError
from rankwise_cli.manifests import labels
from rankwise_cli.manifests.restricted import restrict
from rankwise_operator.api.base import DNS_NAME, Manifest
from rankwise_operator.plan.merge import merge

# How long the pods wait for `run --fetch` to begin copying.
FETCH_SECONDS = 600


@dataclass(frozen=True)
class Overrides:
    """Changes to a job. Each field takes what the flag of that name takes."""

    label: Sequence[str] = ()
    hold: int | None = None
    hang_timeout: int | None = None
    output_path: str | None = None
    fetch: Sequence[str] = ()
    exclude_machine: Sequence[str] = ()
    restricted: bool = False
    unset: Sequence[str] = ()
    set: Sequence[str] = ()

    def apply(self, manifest: Manifest) -> Manifest:
        """Returns a changed copy of the manifest. `unset` and then `set` have the last word."""
        spec = given(
            outputPath=self.output_path,
            fetchSeconds=FETCH_SECONDS if self.fetch else None,
            failurePolicy=given(holdSeconds=self.hold, hangTimeoutSeconds=self.hang_timeout),
            scheduling=given(excludeMachines=_excluded(manifest, self.exclude_machine)),
        )
        metadata = given(labels=dict(map(labels.parse, self.label)))
        manifest = merge(manifest, given(metadata=metadata, spec=spec))
        if self.restricted:
            manifest["spec"] = restrict(manifest["spec"])
        # Unlike deepcopy, this also separates the places that share one value.
        changed: Manifest = json.loads(json.dumps(manifest))
        if self.set or self.unset:
            # Only now, since loading the types of a pod's fields takes a third of a second.
            from rankwise_cli.manifests.field_paths import set_field, unset_field

            for path in self.unset:
                unset_field(changed, path)
            for flag in self.set:
                set_field(changed, flag)
        return changed

    @property
    def set_fields(self) -> list[str]:
        """The paths in `set` and `unset`, each up to its first list."""
        return [re.split(r"[\[=]", flag)[0] for flag in (*self.set, *self.unset)]


def given(**values: object) -> Manifest:
    """The arguments that are set and not empty, as a mapping."""
    return {name: value for name, value in values.items() if value not in (None, [], {})}


def _excluded(manifest: Manifest, machines: Sequence[str]) -> list[str]:
    """The machines that the manifest excludes, and these."""
    for machine in machines:
        if not re.fullmatch(DNS_NAME, machine):
            raise InputError(
                f"--exclude-machine: {machine!r} is no machine's name; "
                "give one as `rankwise status` shows it, and repeat the flag for several"
            )
    own = (manifest["spec"].get("scheduling") or {}).get("excludeMachines") or []
    return [*own, *machines]
