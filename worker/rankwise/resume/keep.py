"""`rankwise.keep()`: a training loop's state survives failures and planned stops."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rankwise.probe.steps import STEPS

if TYPE_CHECKING:
    from rankwise.resume.kept import KeptObjects


class State:
    """What `keep` returns. `step` is the number of steps that have been committed so far."""

    def __init__(self, kept: KeptObjects) -> None:
        self._kept = kept
        self.step = kept.restore()
        STEPS.expect(None)

    def steps(self, total: int) -> range:
        """`range(self.step, total)`. It also lets status show the total and the time left."""
        remaining = range(self.step, total)
        STEPS.expect(remaining.stop if 0 < remaining.stop < 2**53 else None)
        return remaining

    def commit(self) -> None:
        """Counts a step, and makes the kept objects as they are now a state to come back to.

        Every rank calls it once at the end of each step. It takes no part in any collective. In a
        planned stop, it does not return once the state is safe.
        """
        self.step += 1
        self._kept.commit(self.step)


def keep(**objects: Any) -> State:
    """Restores the objects if the job has a state to go on from, and keeps them from now on.

    Every rank calls it once, just before the training loop. It takes anything that has `state_dict`
    and `load_state_dict`, and tensors, random generators and dicts. The global random generators
    are always kept. Outside a job it only counts steps.
    """
    from rankwise.resume.kept import KeptObjects  # here, so that `import rankwise` stays quick

    return State(KeptObjects(objects))
