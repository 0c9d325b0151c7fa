"""The phases that a coordinator goes through, and which can follow which."""

import enum


class CoordinatorPhase(enum.Enum):
    """Finer than the `Phase` that a job's status shows."""

    WAITING = enum.auto()  # no attempt is running: for enough pods, the back-off, or a hold's end
    RUNNING = enum.auto()
    TRIAGE = enum.auto()  # something has failed; the other ranks run on while evidence is gathered
    STOPPING = enum.auto()  # until no node can have a rank left
    FINISHED = enum.auto()


TRANSITIONS: dict[CoordinatorPhase, dict[CoordinatorPhase, str]] = {
    CoordinatorPhase.WAITING: {
        CoordinatorPhase.RUNNING: "enough pods are ready, and the back-off is over",
        CoordinatorPhase.STOPPING: "an earlier coordinator left an attempt running",
        CoordinatorPhase.FINISHED: "a node cannot start or never comes, or a hold runs out",
    },
    CoordinatorPhase.RUNNING: {
        CoordinatorPhase.TRIAGE: "a rank or a node fails, or a hang is found",
        CoordinatorPhase.STOPPING: "the size or revision changes, or the coordinator is cut off",
        CoordinatorPhase.FINISHED: "every rank has exited 0",
    },
    CoordinatorPhase.TRIAGE: {
        CoordinatorPhase.STOPPING: "the evidence is complete, or its time is up",
        CoordinatorPhase.FINISHED: "every rank has exited 0 after all",
    },
    CoordinatorPhase.STOPPING: {
        CoordinatorPhase.WAITING: "no rank is left, and the job may restart or is held",
        CoordinatorPhase.FINISHED: "no rank is left, and the job has failed or had just succeeded",
    },
    CoordinatorPhase.FINISHED: {},
}
