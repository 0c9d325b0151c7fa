"""The objects that a script has given to `keep`, as one state to take and to restore."""

import warnings
from typing import Any

from rankwise.probe.work import WORK
from rankwise.protocol.work import Reason
from rankwise.resume import buckets, generators, objects
from rankwise.resume.call import TrainingCall
from rankwise.resume.resizing import Resizing

# The key of what is kept without being asked for. No keyword argument can have this name.
_IMPLICIT = "rankwise.implicit"


class KeptObjects:
    """One call of `keep`. A later call in the same process takes its place."""

    _latest: "KeptObjects | None" = None
    _step = 0

    def __init__(self, named: dict[str, Any]) -> None:
        for name, kept in named.items():
            objects.check(name, kept)
        if (former := KeptObjects._latest) and not former._step:
            warnings.warn(
                "this call of keep() replaces the one before; give all objects to a single call",
                stacklevel=3,
            )
        KeptObjects._latest = self
        self._named = named
        self._call = TrainingCall.open(f"keep({', '.join(sorted(named))})", named.values)
        self._buckets = buckets.BucketOrders(named.values())
        self._resizing = Resizing(named, self._call) if self._call else None

    def restore(self) -> int:
        """Loads the state that the job has for this call, if any, and returns its step."""
        if not self._call or not self._call.offer:
            return 0
        self._step, saved = self._call.offer.step, self._call.restore()
        objects.check_names(self._named, saved.keys() - {_IMPLICIT}, self._call.origin)
        resizing = self._resizing if self._call.is_resized else None
        former_facts = saved[_IMPLICIT].get("resizing", {})
        for name, kept in self._named.items():
            if name in saved and resizing:
                resizing.load(name, saved[name], former_facts)
            elif name in saved:
                objects.load(name, kept, saved[name], self._call.origin)
            else:
                message = f"{self._call.origin} has nothing named {name}, so that starts afresh"
                WORK.warn(Reason.NOT_RESUMABLE, message)
        self._buckets.restore(saved[_IMPLICIT]["buckets"])
        generators.set_states(saved[_IMPLICIT]["generators"])
        if resizing:
            resizing.finish(self._step, former_facts)
        return self._step

    def commit(self, step: int) -> None:
        self._step = step
        if self._call:
            self._call.commit(step, self._state)

    def _state(self) -> dict[str, Any]:
        state = {name: objects.state_of(kept) for name, kept in self._named.items()}
        implicit = {"generators": generators.get_states(), "buckets": self._buckets.state()}
        facts = self._resizing.facts if self._resizing else {}
        return state | {_IMPLICIT: implicit | {"resizing": facts}}
