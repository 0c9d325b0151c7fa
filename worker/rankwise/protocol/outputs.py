"""A job's folder inside `spec.outputPath`, and what agents report about the files that ranks write.

Users keep these folders, so a name that has been released never changes.
"""

import re
import time
from dataclasses import dataclass

# The variables in which ranks and `prepare` find the job's name and its folder.
JOB_NAME, OUTPUT_DIR = "RANKWISE_JOB_NAME", "RANKWISE_OUTPUT_DIR"

# Holds a `LogFile` for each pod that a job with this folder has had.
LOGS_FOLDER = "pod-logs"
# The first line of such a pod's log goes on with the first attempt that the pod can run.
LOG_START = "[rankwise] this pod's log begins before attempt "
# A file is copied under such a name, in the job's folder itself, and renamed once it is whole.
PARTIAL_PREFIX = ".rankwise-partial-"

_LOG_NAME = re.compile(r"(.+)-(\d+)-(\d+)-(\d{8}T\d{6}Z)\.log")


@dataclass(frozen=True)
class LogFile:
    """The name of one pod's log, such as `gpt-4be1c07d-2-0-20260131T090500Z.log`."""

    job: str  # its name, and the start of its UID
    pod: int  # its index
    incarnation: int
    started: str  # when its agent did, since a job's placements have the same indices

    @staticmethod
    def of(job: str, uid: str, pod: int, incarnation: int, started: float) -> "LogFile":
        return LogFile(f"{job}-{uid[:8]}", pod, incarnation, _stamp(started))

    @staticmethod
    def parse(name: str) -> "LogFile | None":
        found = _LOG_NAME.fullmatch(name)
        return LogFile(found[1], int(found[2]), int(found[3]), found[4]) if found else None

    @property
    def name(self) -> str:
        return f"{self.job}-{self.pod}-{self.incarnation}-{self.started}.log"


def node_folder(node: int) -> str:
    """Holds a copy of what that node's ranks have written to their working folder."""
    return f"node-{node}"


def earlier_folder(node: int, replaced: float) -> str:
    """Holds the copies that a pod which started at this time has displaced from the node's."""
    return f"{node_folder(node)}.before-{_stamp(replaced)}"


def _stamp(moment: float) -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(moment))


@dataclass(frozen=True)
class WrittenFiles:
    """What has become of the files that a pod's ranks have written to their working folder."""

    is_pending: bool = False  # its ranks have ended, and their files are being counted or copied
    unkept: int = 0  # how many of them would die with the pod
    example: str | None = None  # one of those, relative to that folder
    problem: str | None = None  # why the job's output folder lacks some files or some of the log
