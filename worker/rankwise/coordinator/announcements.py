"""Puts the coordinator's state into its order, its report and the answer to `rankwise status`."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rankwise.coordinator.attempt import Attempt
from rankwise.protocol.messages import (
    AWAITING_FETCH,
    PREPARING,
    Action,
    Order,
    Phase,
    Report,
    Silence,
)
from rankwise.protocol.progress import Progress
from rankwise.protocol.queries import NodeView
from rankwise.protocol.rank_state import RankActivity
from rankwise.text import count, enumerate_as, name_nodes

if TYPE_CHECKING:
    from rankwise.coordinator.state import Coordinator

# After scaling down, a surplus pod is kept at most this long for the snapshots in its memory.
RELEASE_SECONDS = 600


@dataclass(frozen=True)
class Overview:
    """What is worked out only on each tick, since it takes a look at every pod."""

    progress: Progress | None = None
    is_cut_off: bool = False
    released: tuple[int, ...] = ()
    silences: tuple[Silence, ...] = ()
    spares: int = 0
    has_quorum: bool = False
    may_be_outvoted: bool = False


def overview(
    coordinator: "Coordinator",
    progress: Progress | None,
    is_cut_off: bool,
    now: float,
) -> Overview:
    pods = coordinator.pods
    return Overview(
        progress,
        is_cut_off,
        _released(coordinator, now),
        pods.silences(now),
        len(pods.sizing.spares(pods.roster, coordinator.attempt, now)),
        pods.has_backing(now),
        pods.may_be_outvoted(now),
    )


def _released(coordinator: "Coordinator", now: float) -> tuple[int, ...]:
    """The pods that scaling down has made surplus, once nothing in their memory is needed."""
    if not (attempt := coordinator.running_attempt):
        return ()
    is_overdue = now - attempt.started >= RELEASE_SECONDS
    return tuple(
        pod
        for pod, member in coordinator.members.items()
        if pod >= coordinator.pods.roster.pods and member.is_connected and pod not in attempt.nodes
        if is_overdue or not (member.state.has_snapshots and coordinator.snapshots.needs_spare(pod))
    )


def order(coordinator: "Coordinator") -> Order:
    attempt, policy, pods = coordinator.attempt, coordinator.policy, coordinator.pods
    is_deposed = pods.quorum.is_deposed and not coordinator.outcome
    is_candidate = bool(pods.contact) and not pods.quorum.has_term
    make = functools.partial(
        Order,
        history=coordinator.history.brief(),
        grace=policy.stop_grace_seconds,
        stop_grace=policy.stop_grace_seconds,
        is_cut_off=coordinator.overview.is_cut_off or is_candidate or is_deposed,
        max_restarts=policy.max_restarts,
        warm_restart=policy.warm_restart,
        protects_checkpoints=policy.protect_checkpoints,
        asked_to_leave=pods.members.asked_to_leave,
        blamed_failures=pods.blamed_failures,
        assignment=pods.sizing.assignment,
        policy=policy if pods.contact else None,
        voters=pods.quorum.voters if pods.quorum.has_term else None,
        successor=coordinator.successor,
        revision=coordinator.revisions.wanted if coordinator.revisions.wanted.number else None,
    )
    if outcome := coordinator.outcome:
        action = Action.SUCCEED if outcome.phase == Phase.SUCCEEDED else Action.FAIL
        return make(action, message=outcome.message, progress=outcome.progress)
    if not attempt or is_deposed:
        return make(Action.STOP)
    if not coordinator.running_attempt:
        return make(
            Action.STOP,
            grace=attempt.fence.grace,
            kills_blocked=attempt.is_grace_useless,
            is_planned=attempt.is_stop_planned,
        )
    return make(
        Action.RUN,
        store=attempt.plan.store,
        p2p_limitation=attempt.plan.p2p_limitation,
        resumes=attempt.plan.resumes,
        triage=attempt.triage.step,
        is_urgent=attempt.hangs.is_urgent,
        released=coordinator.overview.released,
        wants_imports=pods.roster.pods > len(attempt.pods),
    )


def report(coordinator: "Coordinator") -> Report:
    attempt, seen, pods = coordinator.attempt, coordinator.overview, coordinator.pods
    make = functools.partial(
        Report,
        message=_describe(coordinator),
        history=coordinator.history,
        progress=seen.progress,
        assignment=attempt.plan.assignment if attempt else None,
        warnings=tuple(coordinator.warnings.values()),
        silences=seen.silences,
        spares=seen.spares,
        has_quorum=seen.has_quorum or not pods.contact,
        may_be_outvoted=seen.may_be_outvoted,
        voters=pods.quorum.voters.everyone if pods.quorum.voters else (),
        waiting_reason=AWAITING_FETCH if coordinator.ending.awaits_fetch else None,
    )
    if coordinator.running_attempt and attempt:
        # The silence of a node ends the attempt, so only a spare's is news while that runs.
        idle = (
            replace(one, nodes=tuple(pod for pod in one.nodes if pod not in attempt.nodes))
            for one in seen.silences
        )
        silences = tuple(one for one in idle if one.nodes)
        return make(Phase.RUNNING, is_stalled=bool(coordinator.stall), silences=silences)
    phase = Phase.PENDING if coordinator.history.attempt < 0 else Phase.RESTARTING
    is_preparing = not attempt and pods.members.is_running_prepare
    is_preparing &= not coordinator.ending.awaits_fetch
    return make(phase, waiting_reason=PREPARING) if is_preparing else make(phase)


def view(coordinator: "Coordinator", pod: int) -> NodeView:
    """One pod, as `rankwise status` shows it."""
    attempt, member = coordinator.attempt, coordinator.members.get(pod)
    node = coordinator.pods.sizing.node_of(pod)
    shown = NodeView(pod, runs_node=node, is_spare=attempt is not None and node is None)
    if not member:
        return shown
    state = member.state
    shown = replace(
        shown,
        is_connected=member.is_connected,
        gpus=state.hardware.gpus,
        preparing=state.preparing,
        is_warm=state.has_standbys,
    )
    if not (attempt and state.busy) or node is None:
        return shown
    if state.done:
        return replace(shown, activities=(RankActivity.EXITED,) * coordinator.procs)
    ranks = range(node * coordinator.procs, (node + 1) * coordinator.procs)
    shown = replace(shown, activities=tuple(map(attempt.hangs.activity_of, ranks)))
    sample = coordinator.accounts.tracker.samples.get(node)
    if not (sample and coordinator.running_attempt and member.is_connected):
        return shown
    return replace(shown, splits=sample.splits, readings=sample.readings)


def _describe(coordinator: "Coordinator") -> str:
    if not (attempt := coordinator.attempt):
        return _describe_wait(coordinator)
    if not coordinator.running_attempt:
        return _describe_stop(coordinator, attempt)
    number, size, wanted = attempt.plan.number, len(attempt.pods), coordinator.pods.roster.nodes
    if attempt.participants.are_all_done:
        return f"every rank has exited with code 0; {_describe_ending(coordinator)}"
    if attempt.stall:
        return f"attempt {number} has stalled: {attempt.stall.with_hint}"
    nodes = f"{size} of {wanted} nodes" if size < wanted else count(size, "node")
    running = f"attempt {number} is running on {nodes}"
    return "; ".join(filter(None, [running, _awaited_revision(coordinator), attempt.wait.text]))


def _describe_ending(coordinator: "Coordinator") -> str:
    if coordinator.ending.awaits_fetch:
        return "waiting for its files to be fetched"
    return "copying its files" if coordinator.ending.is_copying else "finishing"


def _awaited_revision(coordinator: "Coordinator") -> str | None:
    revisions = coordinator.revisions
    is_awaited = revisions.is_new(coordinator.history) or not coordinator.attempt
    return revisions.reason_to_wait() if is_awaited else None


def _describe_wait(coordinator: "Coordinator") -> str:
    pods, roster, history = coordinator.pods, coordinator.pods.roster, coordinator.history
    if coordinator.successor:
        return f"waiting for pod {coordinator.successor.pod} to take over as the coordinator"
    if history.current_hold and not coordinator.revisions.is_new(history):
        failure = history.held_failure
        is_ending = coordinator.ending.awaits_fetch
        return f"{_describe_ending(coordinator)}; {failure}" if is_ending else failure
    if len(pods.members.ready) < roster.min_nodes:
        return pods.members.reason_to_wait(roster)
    if not pods.quorum.has_term or (pods.contact and not coordinator.overview.has_quorum):
        missing = set(roster.all_indices) - pods.members.ready.keys()
        who = enumerate_as("pod", missing) if missing else "the pods"
        return f"waiting for word from {who}, or from the operator, that no other attempt runs"
    if (awaited := pods.takeover.awaited) is not None:
        return f"waiting until node {awaited}'s former pod can have no ranks left"
    if awaited_revision := _awaited_revision(coordinator):
        return awaited_revision
    if history.backoff:
        return coordinator.accounts.recovery.reason_to_wait(history)
    return "waiting for the other pods to answer"


def _describe_stop(coordinator: "Coordinator", attempt: Attempt) -> str:
    fence = attempt.fence
    if not fence.live:
        return f"attempt {attempt.plan.number} has failed; {_describe_ending(coordinator)}"
    message = f"stopping attempt {attempt.plan.number} on {name_nodes(fence.live)}"
    if attempt.next_size:
        message += f" to go on with {count(attempt.next_size, 'node')}"
    elif coordinator.revisions.is_new(coordinator.history):
        message += f" to go on with revision {coordinator.revisions.wanted.number}"
    if coordinator.accounts.tracker.is_saving:
        message += ", once the script has finished saving"
    elif coordinator.snapshots.is_finishing:
        message += ", once the ranks have finished their step and saved it"
    silent = fence.live & fence.unreachable
    return f"{message}; no word from {name_nodes(silent)}" if silent else message
