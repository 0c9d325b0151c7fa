"""Records on a job how its code was packed, so that `sync` can pack the folder in the same way."""

import contextlib
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

from rankwise.protocol import codec
from rankwise_cli.client import left_out
from rankwise_cli.client.code import Archive
from rankwise_operator.api.base import GROUP
from rankwise_operator.api.job import TrainingJob

ANNOTATION = f"{GROUP}/shipment"


@dataclass(frozen=True)
class Shipment:
    digest: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    # The shipped files that the command names. A folder without them is the wrong one.
    named_files: tuple[str, ...] = ()


def annotations(job: TrainingJob, code: Archive) -> dict[str, str]:
    named = sorted(set(_possible_files(job)).intersection(code.files))
    shipment = Shipment(code.digest, code.include, code.exclude, tuple(named))
    return {
        ANNOTATION: codec.dumps(shipment),
        left_out.ANNOTATION: left_out.annotation([*code.ignored, *code.withheld]),
    }


def recorded(job: TrainingJob) -> Shipment:
    with contextlib.suppress(ValueError):
        return codec.loads(Shipment, (job.metadata.annotations or {}).get(ANNOTATION, ""))
    return Shipment()


def _possible_files(job: TrainingJob) -> Iterator[str]:
    """Each word of the command as a path, and as the module of `python -m`."""
    for word in " ".join(job.spec.command).split():
        module = word.replace(".", "/")
        for name in (word, f"{module}.py", f"{module}/__main__.py"):
            yield posixpath.normpath(posixpath.join(job.spec.working_dir or "", name))
