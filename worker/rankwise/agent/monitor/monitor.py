"""Watches one node's ranks through one attempt, and tells the coordinator what it sees."""

import asyncio
import contextlib
import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from rankwise.agent.monitor import exits, quiescence, rank_state, stacks
from rankwise.agent.monitor.blocked import BlockedRanks
from rankwise.agent.monitor.gpu_check import GpuCheck
from rankwise.agent.monitor.probe_server import ProbedRank, ProbeServer
from rankwise.agent.monitor.unprobed import LOOKOUT_SECONDS, UnprobedCheck
from rankwise.agent.process.ranks import Launch, Ranks
from rankwise.agent.process.reaper import Child, Reaper
from rankwise.agent.settings import Settings
from rankwise.agent.setup.preflight import Inspection
from rankwise.diagnosis import hints
from rankwise.diagnosis.blame import blame
from rankwise.diagnosis.exits import explain
from rankwise.machine.limits import oom_kills
from rankwise.protocol import samples
from rankwise.protocol.messages import Triage
from rankwise.protocol.progress import ProgressSample, combine
from rankwise.protocol.queries import Stacks
from rankwise.protocol.rank_state import (
    STILL_SECONDS,
    URGENT_STILL_SECONDS,
    RankActivity,
    RankState,
)
from rankwise.protocol.standby import ImportRecord
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.startup import PROBE

LOOK_SECONDS = 0.5
URGENT_LOOK_SECONDS = 0.2
TRIAGE_LOOK_SECONDS = 0.02
SAMPLES_PER_SECOND = 500  # from all of a large job's nodes together


class Monitor:
    def __init__(
        self,
        attempt: int,
        settings: Settings,
        inspection: Inspection,
        launches: Sequence[Launch],
        reaper: Reaper,
        send: Callable[[ProgressSample | RankState], None],
        on_change: Callable[[], None],
        release: Callable[[Sequence[Launch]], Mapping[int | None, Child]],
    ) -> None:
        self.settled: Triage | None = None  # the triage to which this node has nothing to add
        self._attempt, self._send, self._on_change = attempt, send, on_change
        self._place, self._locate = settings.place, settings.locate
        self._started, self._oom_kills = time.monotonic(), oom_kills()
        self._probes, self._lookout = ProbeServer(self._ranks_changed), UnprobedCheck()
        probed = [replace(it, env=it.env | {PROBE: self._probes.address}) for it in launches]
        self.ranks = Ranks(probed, reaper, self._ranks_changed, release(probed))
        self.blocked = BlockedRanks(self.ranks, self._probes, on_change)
        self.gpu_check = GpuCheck(inspection, settings.place, on_change)
        self._triage: Triage | None = None
        self._frozen: list[ProbedRank] | None = None  # as they were before they were told to stop
        self._verdicts: dict[int | None, Verdict] = {}
        self._mistake: Verdict | None = None
        self._told: dict[int, RankState] = {}
        self._progress, self._progress_sent_at = ProgressSample(attempt), self._started
        self._was_at_rest = self._is_closed = self._is_urgent = False
        self._woken = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def failure(self) -> Verdict | None:
        setup_errors = filter(None, [*self.ranks.setup_errors, self._mistake, self.gpu_check.fault])
        return blame([*setup_errors, *self._verdicts.values()])

    def progress(self) -> ProgressSample:
        probed_ranks = sorted(exits.principals(self._probed_ranks).items())
        samples = [
            replace(it.sample.progress, usual_pause=round(it.pauses[0]) if it.pauses[1:] else 0)
            for _, it in probed_ranks
        ]
        age = time.monotonic() - self._started
        return replace(combine(samples), attempt=self._attempt, lines=self.ranks.lines, age=age)

    @property
    def exit_codes(self) -> tuple[int, ...]:
        """A wrapper's own count too, since it may turn its script's into another."""
        own = {rank: it.exit_code for rank, it in self._verdicts.items() if not it.secondary}
        codes = [it for rank, it in self.ranks.exit_codes.items() if own and rank in (None, *own)]
        return tuple(sorted(it for it in {*codes, *own.values()} if it and it > 0))

    def recipes(self) -> dict[int | None, ImportRecord]:
        """What each rank has imported, once all of them are stepping steadily."""
        direct = [
            it for it in self._probed_ranks if it.is_connected and it.hello.pid in self.ranks.pids
        ]
        if all(it.is_steady for it in direct) and not all(it.recipe for it in direct):
            self._probes.ask(samples.RECIPE)
        return {it.hello.rank: it.recipe for it in direct if it.recipe}

    async def stacks(self) -> Stacks:
        return await stacks.take(self._probes, self.ranks.running)

    def resend_states(self) -> None:
        """For a new connection, on which the coordinator has forgotten all states."""
        self._told.clear()

    def set_triage(self, triage: Triage | None, is_urgent: bool) -> None:
        if (triage, is_urgent) != (self._triage, self._is_urgent):
            self._triage, self._is_urgent, self._was_at_rest = triage, is_urgent, False
            self._woken.set()

    def stop(self, grace: float) -> None:
        if self._frozen is None:
            self._probes.catch_up()
            self._frozen = [copy.copy(it) for it in self._probes.probed_ranks]
            self._judge()
            self._tell_progress()
            self.blocked.start_testing()
        self.ranks.stop(grace, spare=self._is_leaving)

    @property
    def _probed_ranks(self) -> list[ProbedRank]:
        return self._probes.probed_ranks if self._frozen is None else self._frozen

    def _is_leaving(self, pid: int) -> bool:
        """After its own exception, a script's exit handlers may be saving something."""
        return any(
            it.hello.pid == pid
            and (ending := it.sample.ending)
            and not (it.sample.is_goodbye or hints.secondary_failure_in(ending.chain))
            for it in self._probes.probed_ranks
        )

    def _ranks_changed(self) -> None:
        if self._is_closed:
            return
        self._probes.catch_up()
        if self.ranks.gone:
            self._is_closed = True
            self._task.cancel()
            self._probes.close()
        self._judge()
        if self.ranks.gone and (failure := self.failure) and failure.rank is not None:
            self.ranks.reveal(failure.rank)
        if self.ranks.done or self._verdicts or self._progress.step is None:
            self._tell_progress()
        self._on_change()

    async def _run(self) -> None:
        while self._frozen is None:
            before, now = (self.failure, self.settled), time.monotonic()
            self._probes.catch_up()
            self._judge()
            self._check_ranks(now)
            self._tell_states(now)
            if now - self._progress_sent_at >= max(1, self._place.nodes / SAMPLES_PER_SECOND):
                self._tell_progress()
            if self._triage:
                is_at_rest = self._is_at_rest(now)
                self.settled = self._triage if is_at_rest and self._was_at_rest else None
                self._was_at_rest = is_at_rest
                is_survey = self._triage == Triage.SURVEY
                self._probes.ask(samples.SURVEY if is_survey else samples.SAMPLE_NOW)
            elif self._is_urgent:
                self._probes.ask(samples.READ_EARLY)
            if before != (self.failure, self.settled):
                self._on_change()
            self._woken.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                seconds = URGENT_LOOK_SECONDS if self._is_urgent else LOOK_SECONDS
                seconds = TRIAGE_LOOK_SECONDS if self._triage else seconds
                await asyncio.wait_for(self._woken.wait(), seconds)

    def _judge(self) -> None:
        out_of_memory = (
            bool(self._triage or self.ranks.exit_codes) and oom_kills() > self._oom_kills
        )
        for death in exits.deaths(self.ranks, self._probed_ranks, self._triage, out_of_memory):
            verdict = explain(death)
            known = self._verdicts.get(death.rank, verdict)
            self._verdicts[death.rank] = replace(verdict, time=known.time)
        has_failed = self._triage or self._frozen is not None
        hidden = map(rank_state.exception_of, self._probed_ranks if has_failed else ())
        failure = blame([*self._verdicts.values(), *filter(None, hidden)])
        self.gpu_check.consider(failure, has_hung=self._triage == Triage.SURVEY)

    def _check_ranks(self, now: float) -> None:
        expected, probed_ranks = self._place.world_size, self._probed_ranks
        for hello in (it.hello for it in probed_ranks if self.ranks.has_launcher):
            if hello.world_size not in (None, expected) and not self._mistake:
                self._mistake = Verdict(
                    Cause.SETUP,
                    f"the launcher gave its ranks a WORLD_SIZE of {hello.world_size}, but nodes x "
                    f"procsPerNode is {expected}; make the spec and the launcher's flags agree, "
                    "and remove any --standalone",
                )
        probed = {it.hello.rank for it in probed_ranks if it.is_connected}
        unprobed = {rank: pid for rank, pid in self.ranks.running.items() if rank not in probed}
        if unprobed and not self._triage and LOOK_SECONDS < now - self._started < LOOKOUT_SECONDS:
            self._mistake = self._mistake or self._lookout.look(unprobed)

    def _tell_progress(self) -> None:
        self._progress_sent_at = time.monotonic()
        if (progress := self.progress()) != self._progress:
            self._progress = progress
            self._send(progress)

    def _tell_states(self, now: float) -> None:
        is_survey = self._triage == Triage.SURVEY
        live = exits.principals(it for it in self._probed_ranks if it.is_connected)
        probed_ranks = exits.principals(self._probed_ranks) | live
        for rank in probed_ranks.keys() | self.ranks.running.keys():
            state: RankState | None = RankState(
                rank, RankActivity.UNPROBED, still=now - self._started
            )
            if probed := probed_ranks.get(rank):
                verdict = self._verdicts.get(rank)
                rank_state.dump_if_silent(probed, is_survey, now)
                state = rank_state.sight(probed, bool(verdict and verdict.secondary), now)
                if state and (exception := rank_state.exception_of(probed)):
                    state = replace(state, exception=self._as_first_told(rank, exception))
            is_urgent = self._is_urgent or (state and state.exception)
            patience = URGENT_STILL_SECONDS if is_urgent else STILL_SECONDS
            if not state or not (is_survey or state.still >= patience):
                state = RankState(rank, RankActivity.MOVING)
            if state != self._told.get(rank, RankState(rank, RankActivity.MOVING)):
                self._told[rank] = state
                self._send(replace(state, attempt=self._attempt))

    def _as_first_told(self, rank: int, exception: Verdict) -> Verdict:
        """With the time at which it was first seen, so that it does not count as news again."""
        told = self._told[rank].exception if rank in self._told else None
        return self._locate(replace(exception, time=(told or exception).time))

    def _is_at_rest(self, now: float) -> bool:
        live = [it for it in self._probed_ranks if it.is_connected]
        if self._triage == Triage.SURVEY and not all(
            quiescence.is_surveyed(it, now) for it in live
        ):
            return False
        return quiescence.is_at_rest(
            self.ranks, self._place.procs_per_node, live, self._verdicts, now
        )
