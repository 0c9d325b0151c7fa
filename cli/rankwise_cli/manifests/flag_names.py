"""Rewords a problem with a job's spec for a user who gave flags, and has seen no manifest."""

import contextlib
import re
from collections.abc import Iterator

from rankwise_cli.errors import InputError

SOURCE = "the flags"  # stands where a manifest's file name would

# The flag that sets each field, with what lies below it. The first match counts.
_FLAGS = {
    "metadata.name": "--name",
    "spec.command": "the command",
    "spec.resumeArgs": "--resume-arg",
    "spec.checkpoint.path": "--checkpoint",
    "spec.checkpoint.from": "--checkpoint-from",
    "spec.outputPath": "--output-path",
    "spec.nodes": "--nodes",
    "spec.minNodes": "--min-nodes",
    "spec.spareNodes": "--spare-nodes",
    "spec.leaseSeconds": "--lease-seconds",
    "spec.gpusPerNode": "--gpus",
    "spec.procsPerNode": "--procs",
    "spec.image": "--image",
    "spec.prepare": "--prepare",
    "spec.profile": "--profile",
    "spec.env": "--env or --secret",
    "spec.resources.limits.cpu": "--cpu",
    "spec.resources.limits.memory": "--memory",
    "spec.failurePolicy.maxRestarts": "--max-restarts",
    "spec.failurePolicy.holdSeconds": "--hold",
    "spec.scheduling.gang": "--gang",
    "spec.scheduling": "--queue",
}
_PHRASES = {
    r"\bprocsPerNode\b": "--procs",
    r"\bgpusPerNode\b": "--gpus",
    r"\bminNodes\b": "--min-nodes",
    r"\bspareNodes\b": "--spare-nodes",
    r"\b(but|set|lower|raise|exceed|below) nodes\b": r"\1 --nodes",
    r"set launch: PerNode( in the spec)?": "add --per-node",
    r"^queue needs a gang of": "needs a --gang of",
}


@contextlib.contextmanager
def in_errors() -> Iterator[None]:
    """Rewords each problem of an InputError that begins with `SOURCE`, and leaves the others."""
    try:
        yield
    except InputError as error:
        raise InputError(*map(_reword, error.args)) from None


def _reword(problem: str) -> str:
    if not (match := re.fullmatch(rf"{SOURCE}: ((?:spec|metadata)\S*): (.*)", problem, re.DOTALL)):
        return problem.removeprefix(f"{SOURCE}: ")
    path, text = match.groups()
    for phrase, in_flags in _PHRASES.items():
        text = re.sub(phrase, in_flags, text)
    flag = next((flag for field, flag in _FLAGS.items() if path.startswith(field)), None)
    return f"{flag}: {text}" if flag else text
