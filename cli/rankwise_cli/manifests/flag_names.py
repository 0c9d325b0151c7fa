"""Rewords a problem with a job's spec for a user who gave flags, and has seen no manifest."""

import contextlib
import re
from collections.abc import Collection, Iterator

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
    "spec.failurePolicy.hangTimeoutSeconds": "--hang-timeout",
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
def in_errors(set_fields: Collection[str] = (), has_manifest: bool = False) -> Iterator[None]:
    """Rewords each problem of an InputError that begins with `SOURCE`, and leaves the others.

    A field that the user has named by its path, in `set_fields`, keeps that name.
    """
    try:
        yield
    except InputError as error:
        raise InputError(*(_reword(one, set_fields, has_manifest) for one in error.args)) from None


def _reword(problem: str, set_fields: Collection[str], has_manifest: bool) -> str:
    if not (match := re.fullmatch(rf"{SOURCE}: ((?:spec|metadata)\S*): (.*)", problem, re.DOTALL)):
        return problem.removeprefix(f"{SOURCE}: ")
    path, text = match.groups()
    if any(path.startswith(field) for field in set_fields):
        return f"{path}: {text}"
    for phrase, in_flags in () if has_manifest else _PHRASES.items():
        text = re.sub(phrase, in_flags, text)
    flag = next((flag for field, flag in _FLAGS.items() if path.startswith(field)), None)
    if flag or path == "spec":
        return f"{flag}: {text}" if flag else text
    return f"{path}: {text}"
