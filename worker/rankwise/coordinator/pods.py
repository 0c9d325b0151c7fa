"""The coordinator's knowledge of the job's pods, and what a pod's loss means for an attempt."""

from dataclasses import replace

from rankwise.coordinator.attempt import Attempt
from rankwise.coordinator.membership import Member, Membership
from rankwise.coordinator.quorum import Quorum
from rankwise.coordinator.sizing import Sizing
from rankwise.coordinator.takeover import Takeover
from rankwise.protocol import roster as rosters
from rankwise.protocol.history import MAX_SWAPS, SUSPECT_FAILURES, History, Policy
from rankwise.protocol.messages import Join, Silence, Succession, Welcome
from rankwise.protocol.roster import Predecessor, Roster, Vacancy
from rankwise.protocol.timing import LEASE_SECONDS
from rankwise.protocol.verdict import TOLD_TO_STOP, Cause, Verdict
from rankwise.protocol.voters import Contact

# With a spare at hand, a machine is left after fewer failures in a row than without.
SUSPECT_FAILURES_WITH_SPARE = 2
_SILENT = f"silent for {LEASE_SECONDS:.0f} s"
_HAS_LEFT = Predecessor(Verdict(Cause.DISRUPTED, TOLD_TO_STOP, time=""), gone=True)


class Pods:
    """Passes news of pods on to its parts, and to the attempt in terms of nodes.

    The parts are `members` (who has joined), `quorum` (who backs this coordinator), `takeover` (who
    may still run an earlier coordinator's ranks) and `sizing` (who runs the next attempt). Verdicts
    here name a pod's index. `Attempt.locate` turns that into a node once one is picked.
    """

    def __init__(
        self, nodes: int, procs: int, contact: Contact | None, succession: Succession | None
    ) -> None:
        """`contact` is the coordinator's own pod. Without it, the coordinator cannot move."""
        self.contact, self.own = contact, contact.pod if contact else 0
        self.roster = Roster(nodes, nodes)
        self.members = Membership(nodes, procs, has_fixed_size=not contact)
        self.quorum = Quorum(self.members, contact)
        self.takeover = Takeover(self.members, bool(succession and succession.is_fenced))
        self.sizing = Sizing(self.members, procs, self.own)
        self.observed_at = 0.0  # when the operator is last known to have heard this coordinator
        self.blamed_failures = 0  # of the pod that was last asked to leave

    @property
    def has_left(self) -> bool:
        """Whether the agent in the coordinator's own pod has left the job."""
        return self.own in self.members and self.members[self.own].has_left

    def holds_quorum(self, now: float) -> bool:
        return self.quorum.is_held(self.roster.all_indices, now)

    def welcome(self, welcome: Welcome, now: float) -> Welcome:
        """Adds this coordinator's claim to its pod's first message."""
        if not self.contact:
            return welcome
        voters = self.quorum.voters if self.quorum.has_term else None
        return replace(
            welcome,
            has_quorum=self.has_backing(now),
            term=voters.term if voters else 0,
            former=self.takeover.former,
            has_former_ended=self.takeover.has_former_ended,
        )

    def has_backing(self, now: float) -> bool:
        """Like `holds_quorum`, but also true during the moment that a change of voters takes."""
        return self.quorum.has_term and self.quorum.silent_share(now) < 0.5

    def may_be_outvoted(self, now: float) -> bool:
        """Whether pods that are out of touch could be running an attempt of their own."""
        members, voters = self.members, self.quorum.voters

        def may_be_elsewhere(pod: int) -> bool:
            """A pod that the operator has given up on counts, since it may not know of that."""
            known, member = members.predecessor(pod), members.get(pod)
            if known and not known.gone:
                return True
            is_present = member and not member.may_witness_loss(now)
            return not (is_present or members.vacancy(pod))

        if not self.roster.is_elastic or (voters and not self.quorum.has_rival_majority(now)):
            return False
        return sum(map(may_be_elsewhere, self.roster.all_indices)) >= self.roster.min_nodes

    def join(self, join: Join, attempt: Attempt | None, now: float) -> None:
        former = self.members.admit(join, now)
        self.quorum.hear(join, now)
        self.takeover.hear(join, now)
        if not attempt:
            self.sizing.note(join.history.attempt, join.assignment)
        elif (node := attempt.nodes.get(join.node)) is None:
            pass
        elif former:
            self._note_replacement(former, join.predecessor, attempt)
        elif attempt.participants.instances[node] is None:
            self._inherit_node(node, attempt, now)

    def add_vacancies(self, vacancies: tuple[Vacancy, ...], attempt: Attempt | None) -> None:
        for pod, vacancy in rosters.by_pod(vacancies).items():
            if not self.members.add_vacancy(pod, vacancy) or not self.members.vacancy(pod):
                continue
            self.quorum.is_deposed |= pod == self.own and pod in self.members
            if attempt and (member := self.members.get(pod)):
                self._note_replacement(member, self.members.predecessor(pod), attempt)
            if attempt and attempt.is_inherited and (node := attempt.nodes.get(pod)) is not None:
                self._lose_inherited_node(node, attempt)

    def vacancies(self) -> tuple[Vacancy, ...]:
        """All that this coordinator knows of, for its successor."""
        known = {pod: one for pod in self.members.vacancies if (one := self.members.vacancy(pod))}
        for pod, member in self.members.items():
            if member.has_left and pod not in known:
                known[pod] = Vacancy((), member.join.incarnation + 1, _HAS_LEFT)
        return rosters.grouped(known)

    def advance(self, now: float) -> None:
        if self.own in self.members:
            self.quorum.advance(self.roster.all_indices, now)
        if self.quorum.has_term:
            self.takeover.begin(now, self.quorum.was_elected)

    def choose_voters(self, now: float) -> None:
        if self.contact and self.quorum.has_term:
            nodes = set(self.sizing.nodes(self.roster))
            self.quorum.choose_voters(nodes, self.roster.all_indices, now)

    def inherit(self, attempt: Attempt, now: float) -> None:
        """Enters what is known of each node of an attempt that an earlier coordinator started."""
        former, heard_at = self.takeover.former_pod, self.takeover.heard_at
        verdict = self._lost(former, "the coordinator was replaced")
        attempt.add_failure(attempt.nodes.get(former), verdict, now)
        attempt.interrupted_at = heard_at
        for node in range(len(attempt.pods)):
            self._inherit_node(node, attempt, now)

    def check_leases(self, attempt: Attempt, stop_grace: float, now: float) -> None:
        for node in attempt.fence.live - attempt.fence.unreachable:
            if (member := self.members[attempt.pods[node]]).is_silent(now):
                verdict = member.state.unfit or member.lost(_SILENT)
                attempt.lose_contact(node, verdict, member.last_contact)
        if attempt.fence.unreachable:
            may_go_on = self.roster.is_elastic and self.holds_quorum(now)
            attempt.fence.expire(now, stop_grace, needs_contact=not may_go_on)

    def cut_off(self, attempt: Attempt, is_observed: bool, now: float) -> Verdict | None:
        """Why the attempt must stop, if another coordinator may be about to take over.

        A majority of the voters can elect one. The operator can appoint one if a node's pod, or
        half of the voters, confirm the loss of this one. That matters even if such a node had
        finished, since a new coordinator would run its ranks again.
        """
        finished = {attempt.pods[node] for node in attempt.participants.done}
        if self.quorum.silent_share(now, finished) > 0.5:
            return self._lost(self.own, "was cut off from most of the job's pods")
        if not is_observed or now - self.observed_at < LEASE_SECONDS:
            return None
        for pod in attempt.pods:
            member = self.members.get(pod)
            if member and member.may_witness_loss(now) and not self.members.vacancy(pod):
                return member.lost(f"{_SILENT}, and so was the operator")
        if self.roster.is_elastic and self.quorum.silent_share(now) >= 0.5:
            return self._lost(self.own, "was cut off from the operator and from the spares")
        return None

    def silences(self, now: float) -> tuple[Silence, ...]:
        """It counts a former coordinator as silent since an agent last heard it."""
        silences = self.members.silences(self.roster.all_indices, now)
        former, heard_at = self.takeover.former, self.takeover.heard_at
        if not former or heard_at is None or former.pod in self.members:
            return silences
        leases = (now - heard_at) / LEASE_SECONDS
        known = [Silence((former.pod,), former.incarnation, leases >= 2)] if leases >= 1 else []
        return (*known, *silences)

    def last_heard_all(self, attempt: Attempt, now: float) -> float:
        """The latest time by which every node whose ranks still run had been heard from."""
        unfinished = attempt.fence.live - attempt.participants.done
        contacts = (self.members[attempt.pods[node]].last_contact for node in unfinished)
        return min(contacts, default=now)

    def idle_machines(self, attempt: Attempt) -> dict[int, str | None]:
        """The machine of each pod that runs no node, and is connected and staying."""
        return {
            pod: member.join.machine
            for pod, member in self.members.items()
            if pod not in attempt.nodes and member.is_connected
            if not self.members.is_leaving(member)
        }

    def successor(self, among: list[int]) -> Contact | None:
        """The pod to hand the coordinator to: the first of these that can take it, or any other."""
        members = self.members
        for pod in (*among, *sorted(members)):
            member = members.get(pod) if pod != self.own else None
            is_able = member and member.is_connected and not members.is_leaving(member)
            if member and is_able and member.join.contact:
                return member.join.contact
        return None

    def setup_failure(self) -> Verdict | None:
        """Why the job can never have enough pods. One that has enough replaces an unfit pod."""
        members, roster = self.members, self.roster
        if not (unfit := [pod for pod in members.unfit if pod < roster.pods]):
            return None
        # A job that has been scaled up must not fail for the pods that it has yet to grow into.
        needed = min(roster.min_nodes, len(self.sizing.nodes(roster)))
        if len(unfit) > roster.pods - needed or len(unfit) == len(members):
            return members.unfit[unfit[0]]
        return None

    def dismiss_unfit_pod(self) -> None:
        """Asks one pod that will never be ready to leave, so that it gets a replacement."""
        members = self.members
        present = [pod for pod in members.unfit if members[pod].is_connected]
        if present and not any(
            member.join.instance == members.asked_to_leave and member.is_connected
            for member in members.values()
        ):
            members.ask_to_leave(present[0])

    def move_if_suspect(
        self, verdict: Verdict, attempt: Attempt, history: History, policy: Policy, now: float
    ) -> None:
        """Asks a pod to leave a machine that has a GPU fault, or on which it keeps failing.

        With a spare on another machine that is cheap, so it is done before the restarts run out.
        """
        members = self.members
        member = None if verdict.pod is None else members.get(verdict.pod)
        if not member or attempt.node_of(member.join) is None or members.vacancy(member.join.node):
            return
        failures, machine = history.failures_on_one_machine, member.join.machine
        spares = self.sizing.spares(self.roster, attempt, now)
        has_spare_elsewhere = any(members[pod].join.machine != machine for pod in spares)
        if has_spare_elsewhere and not verdict.is_disruption:
            limit = 1 if history.restarts >= policy.max_restarts else SUSPECT_FAILURES_WITH_SPARE
            is_suspect = failures >= limit
        else:
            has_other_machine = any(other.join.machine != machine for other in members.values())
            is_suspect = has_other_machine and failures == SUSPECT_FAILURES
        if is_suspect or verdict.cause == Cause.GPU_FAULT:
            members.ask_to_leave(member.join.node)
            self.blamed_failures = failures

    def node_to_swap(
        self, attempt: Attempt, history: History, seconds: float, now: float
    ) -> int | None:
        """A node that has been slow for so long, and that a spare could take elsewhere.

        One that is slow on a second machine too is slow by itself, so none is swapped twice.
        """
        if len(history.swapped_nodes) >= MAX_SWAPS or attempt.stall:
            return None
        slow = attempt.slow.nodes_slow_for(seconds)
        node = next((node for node in slow if node not in history.swapped_nodes), None)
        return node if node is not None and self._has_spare_for(node, attempt, now) else None

    def swap(self, attempt: Attempt, now: float) -> bool:
        """Once an attempt has stopped for a slow node, asks its pod to leave that machine.

        Returns False if there is no such node, or if its pod or the spare has gone meanwhile.
        """
        if (node := attempt.slow_node) is None or not self._has_spare_for(node, attempt, now):
            return False
        member = self.members[attempt.pods[node]]
        if attempt.node_of(member.join) is None or self.members.vacancy(member.join.node):
            return False
        self.members.ask_to_leave(member.join.node)
        self.sizing.slow_machine = member.join.machine
        return True

    def _has_spare_for(self, node: int, attempt: Attempt, now: float) -> bool:
        spares = self.sizing.spares(self.roster, attempt, now)
        return any(self.members[pod].join.machine != attempt.plan.machines[node] for pod in spares)

    def _note_replacement(
        self, former: Member, known: Predecessor | None, attempt: Attempt
    ) -> None:
        """An agent has no place in the job any more. If it had ranks, its node is lost."""
        if (node := attempt.node_of(former.join)) is None:
            return
        verdict = known.verdict if known else former.lost("another agent took its place")
        last_contact = None if known and known.gone else former.last_contact
        attempt.lose_node(node, former.state.unfit or verdict, last_contact)
        if node not in attempt.participants.done:
            attempt.note_interruption(former.last_contact)

    def _inherit_node(self, node: int, attempt: Attempt, now: float) -> None:
        pod, instances = attempt.pods[node], attempt.participants.instances
        member = None if self.members.vacancy(pod) else self.members.get(pod)
        has_run_it = member and member.state.attempt == attempt.plan.number
        if self.members.predecessor(pod) and not (has_run_it and member and member.state.busy):
            instances[node] = None
            self._lose_inherited_node(node, attempt)
        elif member:
            instances[node] = member.join.instance
            if has_run_it:
                attempt.update(node, member.state, now)
            elif not member.state.busy:
                attempt.fence.mark_gone(node)
        elif self.members.vacancy(pod):  # its pod has yet to start
            attempt.fence.mark_gone(node)
        elif pod == self.takeover.former_pod:
            attempt.lose_contact(node, self._lost(pod, _SILENT), self.takeover.last_contact(pod))
        else:  # it may only be slow to find this coordinator, so it is not blamed
            attempt.fence.wait_for_contact(node, self.takeover.last_contact(pod))

    def _lose_inherited_node(self, node: int, attempt: Attempt) -> None:
        pod = attempt.pods[node]
        if (known := self.members.predecessor(pod)) and not attempt.participants.instances[node]:
            last_contact = None if known.gone else self.takeover.last_contact(pod)
            attempt.lose_node(node, known.verdict, last_contact)

    def _lost(self, pod: int, message: str) -> Verdict:
        former = self.takeover.former
        machine = member.join.machine if (member := self.members.get(pod)) else None
        machine = former.machine if former and former.pod == pod else machine
        return Verdict(Cause.NODE_LOST, message, node_index=pod, node_name=machine)
