"""One call of a framework's `train` or `fit`: what both do alike, and what becomes of errors."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rankwise.errors import RestoreError, SetupError, StateMismatchError
from rankwise.probe.groups import world
from rankwise.probe.work import WORK
from rankwise.protocol.work import Reason
from rankwise.resume import divergence, generators
from rankwise.resume.call import TrainingCall
from rankwise.resume.formats import Format
from rankwise.resume.frameworks.hooks import Hooks
from rankwise.text import one_line

_PROBLEM_BYTES = 400


class Training(Hooks):
    """It is open for as long as the framework's method runs, and holds the hooks on its objects.

    Code that only follows a healthy job runs under `guarded`, where an error ends the snapshots.
    Code that restores runs under `loading`, where an error ends the attempt.
    """

    running = 0  # how many are open in this process

    def __init__(self, name: str) -> None:
        super().__init__()
        self.call: TrainingCall | None = None  # None while the framework is left alone
        self._name, self._origin = name, "the state"
        self._is_restoring = self._has_committed = False
        Training.running += 1
        self.callback(self._end)

    def open(self, model: Any, objects: Callable[[], Iterable[Any]], kind: Format) -> None:
        self.call = TrainingCall.open(f"{self._name} of {type(model).__name__}", objects, kind)
        self._origin = self.call.origin if self.call else self._origin

    def leave_alone(self, obstacle: str) -> None:
        """`obstacle` completes the words "since"."""
        WORK.warn(
            Reason.NOT_RESUMABLE,
            f"this call of {self._name} has no snapshots or checkpoints from Rankwise, since "
            f"{obstacle}; it resumes only from what the script itself saves and loads",
        )
        if self.call:
            self.call.close()
            self.call = WORK.committed_step = None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except (RestoreError, SetupError):
            raise
        except Exception as error:
            if self._is_restoring:  # to go on would be to start over, or from half a state
                raise RestoreError(f"cannot go on from {self._origin}: {_text(error)}") from error
            self.leave_alone(f"Rankwise cannot follow this version or set-up ({_text(error)})")

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        try:
            with WORK.unwatched():
                yield
        except (RestoreError, SetupError):
            raise
        except Exception as error:
            # These are what optimizers and modules raise for other parameters.
            if isinstance(error, ValueError) or "loading state_dict" in str(error):
                problem = one_line(str(error), _PROBLEM_BYTES)
                raise StateMismatchError(
                    f"{self._origin} does not fit this script: {problem}"
                ) from error
            raise RestoreError(f"cannot go on from {self._origin}: {_text(error)}") from error

    def before(self, owner: Any, name: str, action: Callable[[], object]) -> None:
        def hook(real: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
            self._do(action)
            return real(*args, **options)

        self.wrap(owner, name, hook)

    def after(self, owner: Any, name: str, action: Callable[[], object]) -> None:
        def hook(real: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
            result = real(*args, **options)
            self._do(action)
            return result

        self.wrap(owner, name, hook)

    def resumes(self, read_own: Callable[[], tuple[int, Iterable[Any]]]) -> bool:
        """Whether the job has a state, and the script's own checkpoint is no further or has NaNs.

        `read_own` returns that checkpoint's step and weights, and raises an error if there is none.
        The ranks decide together, since that checkpoint may be on a disk that only some can see.
        """
        import torch.distributed as dist

        if not self.call or not self.call.offer:
            return False
        steps = [-1]
        with contextlib.suppress(Exception), WORK.unwatched():  # it may be missing or cut short
            step, weights = read_own()
            if step > self.call.offer.step and divergence.have_nans(weights):
                WORK.warn(
                    Reason.CHECKPOINT_SKIPPED,
                    f"the script's own checkpoint of step {step} has weights that are NaN, so the "
                    f"job goes on from {self._origin}",
                )
            else:
                steps = [step]
        if (group := world()) and group[1] > 1:
            own, steps = steps[0], [-1] * group[1]
            dist.all_gather_object(steps, own)
        self._is_restoring = min(steps) <= self.call.offer.step
        return self._is_restoring

    def commit(self, step: int, state: Callable[[], Any]) -> None:
        def without_draws() -> Any:
            with generators.unchanged():  # it runs the script's code, at steps that vary
                return state()

        if not self._has_committed:
            # Later the ranks may call `state` at different steps, and a collective would hang.
            self._is_restoring, self._has_committed, before = False, True, _count_collectives()
            without_draws()
            if _count_collectives() != before:
                self.leave_alone("the ranks have to communicate to save its state")
        if self.call:
            self.call.commit(step, without_draws)

    def _do(self, action: Callable[[], object]) -> None:
        if self.call:
            with self.guarded():
                action()

    def _end(self) -> None:
        Training.running -= 1
        if self.call:
            self.call.close()


def _count_collectives() -> int | None:
    with contextlib.suppress(Exception):
        return int(sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group())
    return None


def _text(error: Exception) -> str:
    return one_line(f"{type(error).__name__}: {error}", _PROBLEM_BYTES)
