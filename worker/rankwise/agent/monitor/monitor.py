"""Watches one node's ranks through one attempt, and tells the coordinator what it sees."""

import asyncio
import contextlib
import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from rankwise.agent import tasks
from rankwise.agent.monitor import exits, quiescence, rank_state, stacks
from rankwise.agent.monitor.blocked import BlockedRanks
from rankwise.agent.monitor.gpu_check import GpuCheck
from rankwise.agent.monitor.hidden_failures import HiddenFailures
from rankwise.agent.monitor.launcher import LauncherCheck
from rankwise.agent.monitor.probe_server import ProbedRank, ProbeServer
from rankwise.agent.monitor.readings import Meter
from rankwise.agent.monitor.saves import SaveGuard
from rankwise.agent.monitor.unprobed import UNPROBED_CHECK_SECONDS, UnprobedCheck
from rankwise.agent.process.ranks import Launch, Ranks
from rankwise.agent.process.reaper import Child, Reaper
from rankwise.agent.settings import Settings
from rankwise.agent.setup.launches import is_as_submitted
from rankwise.agent.setup.preflight import Inspection
from rankwise.diagnosis import hints
from rankwise.diagnosis.blame import blame
from rankwise.diagnosis.exits import explain
from rankwise.protocol import samples
from rankwise.protocol.messages import Triage
from rankwise.protocol.progress import ProgressSample, combine
from rankwise.protocol.queries import Stacks
from rankwise.protocol.rank_state import (
    IDLE_SECONDS,
    URGENT_IDLE_SECONDS,
    RankActivity,
    RankState,
)
from rankwise.protocol.standby import ImportRecord
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.protocol.work import combine_work
from rankwise.startup import PROBE

POLL_SECONDS = 0.5
URGENT_POLL_SECONDS = 0.2
TRIAGE_POLL_SECONDS = 0.02
SAMPLES_PER_SECOND = 500  # from all of a large job's nodes together
MAX_SPLITS = 128  # of a node's ranks, so that its sample fits into a message


class Monitor:
    """Starts one attempt's ranks on this node, and turns what it sees of them into reports.

    The agent creates one for each attempt. Progress samples and rank states go to the coordinator
    through `send`. `on_change` tells the agent to read `failure`, `finished_triage` and the state
    of `ranks` again. `stop` keeps a copy of the probes' evidence, so that nothing that the stop
    itself causes is taken for a failure.
    """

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
        """`release` is given the final launches, and returns the standbys that will run them."""
        self.finished_triage: Triage | None = None  # the step to which this node has nothing to add
        self._attempt, self._send, self._on_change = attempt, send, on_change
        self._position, self._locate = settings.position, settings.locate
        self._started, self.hidden_failures = time.monotonic(), HiddenFailures()
        self._probes, self._unprobed_check = ProbeServer(self._ranks_changed), UnprobedCheck()
        with_probe = [
            replace(launch, env=launch.env | {PROBE: self._probes.address}) for launch in launches
        ]
        self.ranks = Ranks(
            with_probe, reaper, self._ranks_changed, release(with_probe), self._probed_pids
        )
        self._launcher_check = LauncherCheck(settings.position, is_as_submitted(settings, attempt))
        self.blocked = BlockedRanks(self.ranks, self._probes, on_change)
        self._saves = SaveGuard(self.ranks, self._probes, self._send_progress)
        self.gpu_check = GpuCheck(inspection, settings.position, on_change)
        self._meter = Meter(inspection)
        self._triage: Triage | None = None
        self._evidence: list[ProbedRank] | None = None  # the probed ranks just before the stop
        self._verdicts: dict[int | None, Verdict] = {}
        self._handled_exceptions: dict[samples.Hello, Verdict] = {}  # see `exception_of`
        self._setup_error: Verdict | None = None
        self._sent_states: dict[int, RankState] = {}
        self._progress, self._progress_sent_at = ProgressSample(attempt), self._started
        self._was_quiescent = self._is_closed = self._is_urgent = False
        self._woken = asyncio.Event()
        self._task = tasks.start(self._run())

    @property
    def failure(self) -> Verdict | None:
        """The verdict that best explains this node's failures so far, if there are any."""
        node_failures = [*self.ranks.setup_errors, self._setup_error, self.gpu_check.fault]
        return blame([*filter(None, node_failures), *self._verdicts.values()])

    @property
    def is_done(self) -> bool:
        """Whether every rank has finished its work without being told to stop."""
        return self.ranks.done and not self.hidden_failures.fatal

    def progress(self) -> ProgressSample:
        """The combined progress of this node's ranks."""
        probed_ranks = sorted(exits.main_processes(self._probed_ranks).items())
        per_rank = [
            replace(
                probed.sample.progress,
                usual_pause=round(probed.longest_pauses[0]) if probed.longest_pauses[1:] else 0,
            )
            for _, probed in probed_ranks
        ]
        return replace(
            combine(per_rank),
            attempt=self._attempt,
            writes=self.ranks.writes,
            age=time.monotonic() - self._started,
            # Not from the evidence of the stop: ranks may still take a step and save after it.
            work=combine_work(probed.sample.progress.work for probed in self._probes.probed_ranks),
            splits=tuple(split for sample in per_rank for split in sample.splits)[:MAX_SPLITS],
            readings=self._meter.latest,
        )

    @property
    def exit_codes(self) -> tuple[int, ...]:
        """The exit codes of the ranks that failed by themselves, for the failure policy.

        A wrapper's code is included, since it may exit with another code than its script did.
        """
        own = {
            rank: verdict.exit_code
            for rank, verdict in self._verdicts.items()
            if not verdict.secondary
        }
        codes = [
            code for rank, code in self.ranks.exit_codes.items() if own and rank in (None, *own)
        ]
        return tuple(sorted(code for code in {*codes, *own.values()} if code and code > 0))

    def import_records(self) -> dict[int | None, ImportRecord]:
        """The import records so far, by local rank. They are requested once all step steadily."""
        local_ranks = self.ranks.local_ranks
        direct = [
            probed
            for probed in self._probed_ranks
            if probed.is_connected and probed.hello.pid in local_ranks
        ]
        are_steady = all(probed.is_steady for probed in direct)
        if are_steady and not all(probed.import_record for probed in direct):
            self._probes.ask(samples.IMPORT_RECORD)
        return {
            local_ranks[probed.hello.pid]: probed.import_record
            for probed in direct
            if probed.import_record
        }

    def steady_launches(self) -> list[Launch]:
        """How a launcher has started those of its ranks that step steadily."""
        steady = (one for one in self._probed_ranks if one.is_connected and one.is_steady)
        return [launch for one in steady if (launch := self.ranks.launched.get(one.hello.pid))]

    async def stacks(self) -> Stacks:
        return await stacks.take(self._probes, self.ranks.running)

    def resend_states(self) -> None:
        """Sends all rank states again, since the coordinator drops them on a new connection."""
        self._sent_states.clear()

    def set_triage(self, triage: Triage | None, is_urgent: bool) -> None:
        """Follows the coordinator's latest order. In a triage or when urgent, it polls faster."""
        if (triage, is_urgent) != (self._triage, self._is_urgent):
            self._triage, self._is_urgent, self._was_quiescent = triage, is_urgent, False
            self._woken.set()

    def stop(self, grace: float, is_finishing: Callable[[], bool]) -> None:
        """Records the evidence as it stands, and then stops the ranks.

        SIGTERM waits while `is_finishing` says that they are taking their last snapshot.
        """
        if self._evidence is None:
            self._meter.close()
            self._probes.catch_up()
            self._evidence = [copy.copy(probed) for probed in self._probes.probed_ranks]
            self._update_verdicts()
            self._send_progress()
            self.blocked.start_testing()
            self._saves.begin(grace)
        self.ranks.stop(
            grace, lambda pid: is_finishing() or self._saves.defers_sigterm or self._is_exiting(pid)
        )

    @property
    def _probed_ranks(self) -> list[ProbedRank]:
        return self._probes.probed_ranks if self._evidence is None else self._evidence

    def _probed_pids(self) -> set[int]:
        return {probed.hello.pid for probed in self._probes.probed_ranks}

    @property
    def _awaits_launcher(self) -> bool:
        """Whether the command is to start ranks, and none of them is running."""
        is_running = self.ranks.has_launcher and self.ranks.pids and not self.ranks.done
        return bool(is_running) and not any(probed.is_connected for probed in self._probed_ranks)

    def _is_exiting(self, pid: int) -> bool:
        """Whether a script is exiting by itself. Its exit handlers may be saving something."""
        return any(
            probed.hello.pid == pid
            and (script_exit := probed.sample.script_exit)
            and not (probed.sample.is_final or hints.secondary_failure_in(script_exit.chain))
            for probed in self._probes.probed_ranks
        )

    def _ranks_changed(self) -> None:
        if self._is_closed:
            return
        self._probes.catch_up()
        if self.ranks.gone:
            self._is_closed = True
            self._task.cancel()
            self._meter.close()
            self._probes.close()
        self._update_verdicts()
        if self.ranks.gone and (failure := self.failure) and failure.rank is not None:
            self.ranks.reveal(failure.rank)
        if self.ranks.done or self.ranks.gone or self._verdicts or self._progress.step is None:
            self._send_progress()
        self._on_change()

    async def _run(self) -> None:
        while self._evidence is None:
            before, now = (self.failure, self.finished_triage), time.monotonic()
            self._probes.catch_up()
            self._update_verdicts()
            self._check_setup(now)
            self._send_states(now)
            if now - self._progress_sent_at >= max(1, self._position.nodes / SAMPLES_PER_SECOND):
                self._send_progress()
            if self._triage:
                is_quiescent = self._is_quiescent(now)
                self.finished_triage = (
                    self._triage if is_quiescent and self._was_quiescent else None
                )
                self._was_quiescent = is_quiescent
                is_survey = self._triage == Triage.SURVEY
                self._probes.ask(samples.SURVEY if is_survey else samples.SAMPLE_NOW)
            elif self._is_urgent:
                self._probes.ask(samples.READ_EARLY)
            if before != (self.failure, self.finished_triage):
                self._on_change()
            self._woken.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                seconds = URGENT_POLL_SECONDS if self._is_urgent else POLL_SECONDS
                seconds = TRIAGE_POLL_SECONDS if self._triage else seconds
                await asyncio.wait_for(self._woken.wait(), seconds)

    def _update_verdicts(self) -> None:
        """Updates the verdicts on failed ranks and on the exceptions that waiting ranks handle.

        It also starts the GPU check if one of them calls for it.
        """
        hidden = self.hidden_failures
        hidden.update(self.ranks, self._probed_ranks)
        failed = exits.failed_processes(
            self.ranks, self._probed_ranks, self._triage, hidden.has_seen_kill
        )
        for process_exit in (*failed, *hidden.fatal):
            verdict = explain(process_exit)
            known = self._verdicts.get(process_exit.rank, verdict)
            self._verdicts[process_exit.rank] = replace(verdict, time=known.time)
        self._handled_exceptions = {
            probed.hello: exception
            for probed in self._probed_ranks
            if (exception := rank_state.exception_of(probed))
        }
        has_failed = self._triage or self._evidence is not None
        handled = self._handled_exceptions.values() if has_failed else ()
        failure = blame([*self._verdicts.values(), *handled])
        self.gpu_check.consider(failure, has_hung=self._triage == Triage.SURVEY)

    def _check_setup(self, now: float) -> None:
        """Looks for setup errors: a launcher that cannot start the job's ranks, or a nested one."""
        if self._awaits_launcher and not self._setup_error:
            self._setup_error = self.ranks.refusal or self._launcher_check.check(
                self.ranks.pids[0], now
            )
        expected, probed_ranks = self._position.world_size, self._probed_ranks
        for hello in (probed.hello for probed in probed_ranks if self.ranks.has_launcher):
            if hello.world_size not in (None, expected) and not self._setup_error:
                self._setup_error = Verdict(
                    Cause.SETUP,
                    f"the launcher gave its ranks a WORLD_SIZE of {hello.world_size}, but nodes x "
                    f"procsPerNode is {expected}; make the spec and the launcher's flags agree",
                )
        connected = {probed.hello.rank for probed in probed_ranks if probed.is_connected}
        unprobed = {rank: pid for rank, pid in self.ranks.running.items() if rank not in connected}
        is_starting = POLL_SECONDS < now - self._started < UNPROBED_CHECK_SECONDS
        if unprobed and is_starting and not self._triage:
            self._setup_error = self._setup_error or self._unprobed_check.check(unprobed)

    def _send_progress(self) -> None:
        self._progress_sent_at = time.monotonic()
        if (progress := self.progress()) != self._progress:
            self._progress = progress
            self._send(progress)

    def _send_states(self, now: float) -> None:
        """Sends each rank's state that has changed. A rank that makes progress is just `MOVING`.

        It must follow `_update_verdicts`, whose results it uses.
        """
        is_survey = self._triage == Triage.SURVEY
        live = exits.main_processes(probed for probed in self._probed_ranks if probed.is_connected)
        probed_ranks = exits.main_processes(self._probed_ranks) | live
        unseen = {*self.ranks.running, *(self._position.ranks if self._awaits_launcher else ())}
        for rank in probed_ranks.keys() | unseen | self._sent_states.keys():
            state: RankState | None = None
            if rank in unseen:
                state = RankState(rank, RankActivity.UNPROBED, idle_seconds=now - self._started)
            if probed := probed_ranks.get(rank):
                verdict = self._verdicts.get(rank)
                rank_state.dump_if_silent(probed, is_survey, now)
                state = rank_state.state_of(probed, bool(verdict and verdict.secondary), now)
                if state and probed.has_died and not self.ranks.finished.isdisjoint({rank, None}):
                    state = replace(state, activity=RankActivity.EXITED, groups=(), has_died=True)
                if state and (exception := self._handled_exceptions.get(probed.hello)):
                    state = replace(state, exception=self._with_first_time(rank, exception))
            if state and self._awaits_launcher:
                state = replace(state, launcher=self._launcher_check.program)
            is_urgent = self._is_urgent or (state and state.exception)
            threshold = URGENT_IDLE_SECONDS if is_urgent else IDLE_SECONDS
            if not state or not (is_survey or state.idle_seconds >= threshold):
                state = RankState(rank, RankActivity.MOVING)
            if state != self._sent_states.get(rank, RankState(rank, RankActivity.MOVING)):
                self._sent_states[rank] = state
                self._send(replace(state, attempt=self._attempt))

    def _with_first_time(self, rank: int, exception: Verdict) -> Verdict:
        """Keeps the time at which an exception was first sent, so that it is not sent again."""
        sent = self._sent_states[rank].exception if rank in self._sent_states else None
        return self._locate(replace(exception, time=(sent or exception).time))

    def _is_quiescent(self, now: float) -> bool:
        """Whether this node has nothing more to add to the triage."""
        live = [probed for probed in self._probed_ranks if probed.is_connected]
        if self._triage == Triage.SURVEY and not all(
            quiescence.is_surveyed(probed, now) for probed in live
        ):
            return False
        return quiescence.is_quiescent(
            self.ranks, self._position.procs_per_node, live, self._verdicts, now
        )
