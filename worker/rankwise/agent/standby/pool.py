"""Keeps a standby for each of a node's ranks, whenever that is safe."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rankwise.agent.monitor.monitor import Monitor
from rankwise.agent.process.ranks import Launch
from rankwise.agent.process.reaper import Child, Reaper
from rankwise.agent.standby import interpreter
from rankwise.agent.standby.standby import Standby
from rankwise.console import log
from rankwise.machine.memory import Gauge, private_memory
from rankwise.protocol.standby import ImportRecord, StandbyOrder, StandbyReport

LOOK_SECONDS = 0.2
HEADROOM = 2  # times the standbys' size, on top of the job's peak
_MIB = 2**20


@dataclass(frozen=True)
class NextAttempt:
    """What the node's next attempt would be, as far as that is known."""

    launches: Sequence[Launch] = ()  # none if there is not going to be one, or not a warm one
    cold_reason: str = "the node has only just become ready"
    monitor: Monitor | None = None  # of the attempt that is running


class StandbyPool:
    def __init__(
        self,
        node: int,
        reaper: Reaper,
        outlook: Callable[[], NextAttempt],
        on_change: Callable[[], None],
    ) -> None:
        self.started_warm = False  # the latest attempt
        self._node, self._reaper = node, reaper
        self._outlook, self._on_change = outlook, on_change
        self._waiting: dict[int | None, Standby] = {}
        self._released: dict[int | None, Standby] = {}  # asyncio would let their tasks be freed
        self._recipes: dict[int | None, ImportRecord] = {}
        self._barred: set[str] = set()
        self._objections: dict[tuple[str, ...], str | None] = {}  # by command
        self._why_cold = NextAttempt.cold_reason
        self._has_died = False  # a standby, since the latest attempt began
        self._gauge, self._least_free = Gauge(), math.inf
        self._said: set[str] = set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            launches = self._outlook().launches
            if launches and (command := launches[0].command) not in self._objections:
                self._objections[command] = await interpreter.objection(launches[0], self._reaper)
            else:
                self._look(self._outlook())

    def release(self, launches: Sequence[Launch], is_restart: bool) -> dict[int | None, Child]:
        """Makes ranks of those that fit, however far they have got."""
        self._drop_misfits(launches)
        released = self._released = self._waiting
        self._waiting, self._has_died = {}, False
        for launch in launches:
            if launch.rank in released:
                released[launch.rank].release(launch.env)
        ready = [it for it in released.values() if it.is_loaded and it.has_recipe]
        self.started_warm = len(ready) == len(launches)
        if is_restart and not self.started_warm:
            log(f"node {self._node} starts cold: {self._why_cold}")
        self._why_cold = "its ranks had not been stepping steadily"
        return {rank: it.child for rank, it in released.items()}

    def _look(self, outlook: NextAttempt) -> None:
        launches, monitor = outlook.launches, outlook.monitor
        self._drop_misfits(launches)
        if not launches:
            self._why_cold = outlook.cold_reason
        elif objection := self._objections[launches[0].command]:
            self._why_cold = objection
        elif not monitor:
            for standby in self._waiting.values():
                standby.hurry()
            for launch in launches:
                self._start(launch, is_paced=False)
        else:
            self._look_beside(monitor, launches)

    def _look_beside(self, monitor: Monitor, launches: Sequence[Launch]) -> None:
        """Beside running ranks, standbys load one at a time."""
        sizes = {rank: private_memory(it.child.pid) for rank, it in self._waiting.items()}
        self._least_free = min(self._least_free, self._gauge.free() + sum(sizes.values()))
        recipes = monitor.recipes()
        self._recipes.update(recipes.items())
        expected = {rank: it.size for rank, it in self._recipes.items()}
        size = sum(max(sizes.get(rank, 0), it) for rank, it in expected.items())
        if self._least_free < HEADROOM * size:
            self._end_all()
            self._why_cold = (
                f"standbys take {size // _MIB} MiB and need twice that to be free, but at the "
                f"job's peak only {max(self._least_free, 0) // _MIB:.0f} MiB were"
            )
            self._say(f"has no standbys: {self._why_cold}", once_for="memory")
        elif len(recipes) == len(launches) and all(it.is_loaded for it in self._waiting.values()):
            missing = [it for it in launches if it.rank not in self._waiting]
            if missing and not monitor.ranks.stopping:
                self._start(missing[0], is_paced=True)

    def _start(self, launch: Launch, is_paced: bool) -> None:
        if launch.rank in self._waiting or self._has_died:
            return
        cue = StandbyOrder(self._recipes.get(launch.rank), tuple(self._barred), is_paced)
        try:
            self._waiting[launch.rank] = Standby(launch, cue, self._reaper, self._hear)
        except OSError as error:
            self._has_died, self._why_cold = True, f"a standby could not be started: {error}"
        if cue.recipe and is_paced and not self._has_died:
            self._why_cold = "its standbys were still loading"
            if cue.recipe.ends:
                self._say(f"has standbys that stop early: {cue.recipe.ends}")

    def _hear(self, standby: Standby, notice: StandbyReport) -> None:
        if notice.barred:
            self._barred.add(notice.barred)
        if notice.skipped:
            what = f"{notice.skipped} and other new libraries"
            self._say(f"has standbys that leave out {what}: it may start CUDA on import")
        if not notice.objection:
            loaded = [it for it in self._waiting.values() if it.is_loaded and it.has_recipe]
            if standby in loaded and len(loaded) == len(self._recipes):
                log(f"node {self._node} is ready for a warm restart")
        elif standby.is_released:
            log(f"{standby.launch.label} starts over, cold: {notice.objection}")
            self.started_warm = False
            self._on_change()
        else:
            self._say(f"has standbys that stop early: {notice.objection}")
            self._waiting.pop(standby.launch.rank).end()
            self._has_died |= not notice.barred

    def _drop_misfits(self, launches: Sequence[Launch]) -> None:
        wanted = {it.rank: it for it in launches}
        for rank, standby in list(self._waiting.items()):
            if standby.child.exit.done():
                self._has_died, self._why_cold = True, "a standby had died"
            elif rank not in wanted or not standby.can_become(wanted[rank]):
                self._why_cold = "its standbys were started for another command"
            else:
                continue
            self._waiting.pop(rank).end()

    def _end_all(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1].end()

    def _say(self, text: str, once_for: str | None = None) -> None:
        if (topic := once_for or text) not in self._said:
            self._said.add(topic)
            log(f"node {self._node} {text}")
