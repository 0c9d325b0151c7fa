"""Watches one node's ranks through one attempt, and tells the coordinator what it sees."""

import asyncio
import contextlib
import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from rankwise.agent import evidence, glimpses, rest, sightings
from rankwise.agent.blocked import BlockedRanks
from rankwise.agent.gpu_check import GpuCheck
from rankwise.agent.lookout import LOOKOUT_SECONDS, Lookout
from rankwise.agent.preflight import Inspection
from rankwise.agent.probes import Probes, Subject
from rankwise.agent.ranks import Launch, Ranks
from rankwise.agent.reaper import Child, Reaper
from rankwise.agent.settings import Settings
from rankwise.diagnosis import deaths, hints
from rankwise.diagnosis.blame import blame
from rankwise.machine.limits import oom_kills
from rankwise.protocol import samples
from rankwise.protocol.inquiries import Stacks
from rankwise.protocol.messages import Inquest
from rankwise.protocol.recipes import Recipe
from rankwise.protocol.signs import (
    STILL_SECONDS,
    URGENT_STILL_SECONDS,
    Pulse,
    Sighting,
    Stance,
    combine,
)
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.startup import PROBE

LOOK_SECONDS = 0.5
URGENT_LOOK_SECONDS = 0.2
INQUEST_LOOK_SECONDS = 0.02
PULSES_PER_SECOND = 500  # from all of a large job's nodes together


class Watch:
    def __init__(
        self,
        attempt: int,
        settings: Settings,
        inspection: Inspection,
        launches: Sequence[Launch],
        reaper: Reaper,
        send: Callable[[Pulse | Sighting], None],
        on_change: Callable[[], None],
        release: Callable[[Sequence[Launch]], Mapping[int | None, Child]],
    ) -> None:
        self.settled: Inquest | None = None  # the inquest to which this node has nothing to add
        self._attempt, self._send, self._on_change = attempt, send, on_change
        self._place, self._locate = settings.place, settings.locate
        self._started, self._oom_kills = time.monotonic(), oom_kills()
        self._probes, self._lookout = Probes(self._ranks_changed), Lookout()
        probed = [replace(it, env=it.env | {PROBE: self._probes.address}) for it in launches]
        self.ranks = Ranks(probed, reaper, self._ranks_changed, release(probed))
        self.blocked = BlockedRanks(self.ranks, self._probes, on_change)
        self.gpu_check = GpuCheck(inspection, settings.place, on_change)
        self._inquest: Inquest | None = None
        self._frozen: list[Subject] | None = None  # as they were before they were told to stop
        self._verdicts: dict[int | None, Verdict] = {}
        self._mistake: Verdict | None = None
        self._told: dict[int, Sighting] = {}
        self._pulse, self._pulsed = Pulse(attempt), self._started
        self._was_at_rest = self._is_closed = self._is_urgent = False
        self._woken = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def failure(self) -> Verdict | None:
        mistakes = filter(None, [*self.ranks.mistakes, self._mistake, self.gpu_check.fault])
        return blame([*mistakes, *self._verdicts.values()])

    def pulse(self) -> Pulse:
        subjects = sorted(evidence.principals(self._subjects).items())
        pulses = [
            replace(it.sample.pulse, usual_pause=round(it.pauses[0]) if it.pauses[1:] else 0)
            for _, it in subjects
        ]
        age = time.monotonic() - self._started
        return replace(combine(pulses), attempt=self._attempt, lines=self.ranks.lines, age=age)

    @property
    def exit_codes(self) -> tuple[int, ...]:
        """A wrapper's own count too, since it may turn its script's into another."""
        own = {rank: it.exit_code for rank, it in self._verdicts.items() if not it.echo}
        codes = [it for rank, it in self.ranks.exit_codes.items() if own and rank in (None, *own)]
        return tuple(sorted(it for it in {*codes, *own.values()} if it and it > 0))

    def recipes(self) -> dict[int | None, Recipe]:
        """What each rank has imported, once all of them are stepping steadily."""
        direct = [
            it for it in self._subjects if it.is_connected and it.hello.pid in self.ranks.pids
        ]
        if all(it.is_steady for it in direct) and not all(it.recipe for it in direct):
            self._probes.ask(samples.RECIPE)
        return {it.hello.rank: it.recipe for it in direct if it.recipe}

    async def stacks(self) -> Stacks:
        return await glimpses.take(self._probes, self.ranks.running)

    def start_afresh(self) -> None:
        """For a new connection, on which the coordinator has forgotten all sightings."""
        self._told.clear()

    def inquire(self, inquest: Inquest | None, is_urgent: bool) -> None:
        if (inquest, is_urgent) != (self._inquest, self._is_urgent):
            self._inquest, self._is_urgent, self._was_at_rest = inquest, is_urgent, False
            self._woken.set()

    def stop(self, grace: float) -> None:
        if self._frozen is None:
            self._probes.catch_up()
            self._frozen = [copy.copy(it) for it in self._probes.subjects]
            self._judge()
            self._tell_pulse()
            self.blocked.start_testing()
        self.ranks.stop(grace, spare=self._is_leaving)

    @property
    def _subjects(self) -> list[Subject]:
        return self._probes.subjects if self._frozen is None else self._frozen

    def _is_leaving(self, pid: int) -> bool:
        """After its own exception, a script's exit handlers may be saving something."""
        return any(
            it.hello.pid == pid
            and (ending := it.sample.ending)
            and not (it.sample.is_goodbye or hints.echo_in(ending.chain))
            for it in self._probes.subjects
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
        if self.ranks.done or self._verdicts or self._pulse.step is None:
            self._tell_pulse()
        self._on_change()

    async def _run(self) -> None:
        while self._frozen is None:
            before, now = (self.failure, self.settled), time.monotonic()
            self._probes.catch_up()
            self._judge()
            self._check_ranks(now)
            self._tell_sightings(now)
            if now - self._pulsed >= max(1, self._place.nodes / PULSES_PER_SECOND):
                self._tell_pulse()
            if self._inquest:
                is_at_rest = self._is_at_rest(now)
                self.settled = self._inquest if is_at_rest and self._was_at_rest else None
                self._was_at_rest = is_at_rest
                is_survey = self._inquest == Inquest.SURVEY
                self._probes.ask(samples.SURVEY if is_survey else samples.SAMPLE_NOW)
            elif self._is_urgent:
                self._probes.ask(samples.READ_EARLY)
            if before != (self.failure, self.settled):
                self._on_change()
            self._woken.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                seconds = URGENT_LOOK_SECONDS if self._is_urgent else LOOK_SECONDS
                seconds = INQUEST_LOOK_SECONDS if self._inquest else seconds
                await asyncio.wait_for(self._woken.wait(), seconds)

    def _judge(self) -> None:
        out_of_memory = (
            bool(self._inquest or self.ranks.exit_codes) and oom_kills() > self._oom_kills
        )
        for death in evidence.deaths(self.ranks, self._subjects, self._inquest, out_of_memory):
            verdict = deaths.explain(death)
            known = self._verdicts.get(death.rank, verdict)
            self._verdicts[death.rank] = replace(verdict, time=known.time)
        has_failed = self._inquest or self._frozen is not None
        hidden = map(sightings.exception_of, self._subjects if has_failed else ())
        failure = blame([*self._verdicts.values(), *filter(None, hidden)])
        self.gpu_check.consider(failure, has_hung=self._inquest == Inquest.SURVEY)

    def _check_ranks(self, now: float) -> None:
        expected, subjects = self._place.world_size, self._subjects
        for hello in (it.hello for it in subjects if self.ranks.has_launcher):
            if hello.world_size not in (None, expected) and not self._mistake:
                self._mistake = Verdict(
                    Cause.SETUP,
                    f"the launcher gave its ranks a WORLD_SIZE of {hello.world_size}, but nodes x "
                    f"procsPerNode is {expected}; make the spec and the launcher's flags agree, "
                    "and remove any --standalone",
                )
        probed = {it.hello.rank for it in subjects if it.is_connected}
        unprobed = {rank: pid for rank, pid in self.ranks.running.items() if rank not in probed}
        if unprobed and not self._inquest and LOOK_SECONDS < now - self._started < LOOKOUT_SECONDS:
            self._mistake = self._mistake or self._lookout.look(unprobed)

    def _tell_pulse(self) -> None:
        self._pulsed = time.monotonic()
        if (pulse := self.pulse()) != self._pulse:
            self._pulse = pulse
            self._send(pulse)

    def _tell_sightings(self, now: float) -> None:
        is_survey = self._inquest == Inquest.SURVEY
        live = evidence.principals(it for it in self._subjects if it.is_connected)
        subjects = evidence.principals(self._subjects) | live
        for rank in subjects.keys() | self.ranks.running.keys():
            sighting: Sighting | None = Sighting(rank, Stance.UNSEEN, still=now - self._started)
            if subject := subjects.get(rank):
                verdict = self._verdicts.get(rank)
                sightings.dump_if_silent(subject, is_survey, now)
                sighting = sightings.sight(subject, bool(verdict and verdict.echo), now)
                if sighting and (exception := sightings.exception_of(subject)):
                    sighting = replace(sighting, exception=self._as_first_told(rank, exception))
            is_urgent = self._is_urgent or (sighting and sighting.exception)
            patience = URGENT_STILL_SECONDS if is_urgent else STILL_SECONDS
            if not sighting or not (is_survey or sighting.still >= patience):
                sighting = Sighting(rank, Stance.MOVING)
            if sighting != self._told.get(rank, Sighting(rank, Stance.MOVING)):
                self._told[rank] = sighting
                self._send(replace(sighting, attempt=self._attempt))

    def _as_first_told(self, rank: int, exception: Verdict) -> Verdict:
        """With the time at which it was first seen, so that it does not count as news again."""
        told = self._told[rank].exception if rank in self._told else None
        return self._locate(replace(exception, time=(told or exception).time))

    def _is_at_rest(self, now: float) -> bool:
        live = [it for it in self._subjects if it.is_connected]
        if self._inquest == Inquest.SURVEY and not all(rest.is_surveyed(it, now) for it in live):
            return False
        return rest.is_at_rest(self.ranks, self._place.procs_per_node, live, self._verdicts, now)
