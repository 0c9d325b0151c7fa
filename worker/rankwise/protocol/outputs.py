"""A job's folder inside `spec.outputPath`, and what agents report about the files that ranks write.

Users keep these folders, so a name that has been released never changes.
"""

from dataclasses import dataclass

# Holds POD.log for each pod that a job with this folder has had.
LOGS_FOLDER = "pod-logs"


def node_folder(node: int) -> str:
    """Holds a copy of what that node's ranks have written to their working folder."""
    return f"node-{node}"


@dataclass(frozen=True)
class WrittenFiles:
    """What has become of the files that a pod's ranks have written to their working folder."""

    is_pending: bool = False  # its ranks have ended, and their files are being counted or copied
    unkept: int = 0  # how many of them would die with the pod
    example: str | None = None  # one of those, relative to that folder
    problem: str | None = None  # why the job's output folder lacks some files or some of the log
