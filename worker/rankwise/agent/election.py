"""Which coordinator an agent may follow, and when its own pod runs one. It does no I/O."""

import math
from dataclasses import replace

from rankwise.agent.settings import Settings
from rankwise.protocol.history import Policy
from rankwise.protocol.messages import Action, Order, Succession, Welcome
from rankwise.protocol.roster import by_pod, grouped
from rankwise.protocol.timing import LEASE_SECONDS
from rankwise.protocol.voters import Contact, Voters

# After a coordinator has resigned, the voters give its successor this long before they stand.
SUCCESSOR_SECONDS = 2.0


class Election:
    """An agent's part in moving the coordinator.

    An agent that has been sent voters has promised to back their coordinator. It follows no other
    until it has heard nothing from that one for a lease, knows that it has ended, or finds one that
    has won a later term. When the promise lapses, each voter starts a coordinator as a candidate,
    and every candidate gives way to any that it finds with a better claim.

    Without a `contact` none of this applies: the newest pod of node 0 runs the coordinator.
    """

    def __init__(self, settings: Settings, policy: Policy, contact: Contact | None) -> None:
        self.contact = contact
        self._file = policy  # this pod's, in which the operator may list vacancies
        self._vacancies = by_pod(policy.roster.vacancies) if policy.roster else {}  # still true
        self._attempt = -1  # the latest whose start it has seen
        self.policy = policy  # the newest, which may have come from the coordinator
        self.voters: Voters | None = None
        self.followed: Welcome | None = None  # the claim of the coordinator that it last joined
        self.succession: Succession | None = None
        self.is_hosting = not contact and settings.position.node == 0
        self.is_terminating = False  # the pod was told to stop
        self._settings = settings
        self._heard_at = self._resigned_at = -math.inf  # of the promised coordinator
        self._successor: Contact | None = None

    @property
    def leader(self) -> Contact | None:
        """The coordinator that it has promised to back, or the successor that that has named."""
        return self._successor or (self.voters.coordinator if self.voters else None)

    @property
    def redirect(self) -> Contact | None:
        """Where to send a caller, while this pod runs no coordinator."""
        known = [self.leader, *self.voters.everyone] if self.voters else []
        joined = (contact for contact in known if self.followed and self.followed.is_from(contact))
        contact = self._successor or next(joined, self.leader)
        return None if contact == self.contact else contact

    @property
    def has_successor(self) -> bool:
        """Whether its coordinator has resigned, and it has yet to hear from the next."""
        return self._successor is not None

    @property
    def has_quorum(self) -> bool:
        """Whether its coordinator has one, as far as it has been told."""
        return self.followed is not None and self.followed.has_quorum

    @property
    def follows_candidate(self) -> bool:
        """Whether it has lost a coordinator, and found only one that has yet to win a term."""
        return bool(self.voters and self.followed and not self.followed.term)

    def silent_seconds(self, now: float) -> float:
        return now - self._heard_at if self.voters else 0.0

    def addresses(self, with_voters: bool) -> list[tuple[str, int]]:
        """Where a coordinator may be: behind the Service, or in one of the pods that it knows."""
        known = (self.leader, *self.voters.everyone) if self.voters and with_voters else ()
        others = (contact.address for contact in known if contact and contact != self.contact)
        return [(self._settings.coordinator, self._settings.port), *others]

    def news(self) -> Policy:
        """The newest policy that it knows, with what its own file says of lost pods."""
        own, policy = self._file.roster, self.policy
        if not own or not policy.roster:
            return policy
        vacancies = grouped(self._vacancies)
        roster = replace(policy.roster, coordinator=own.coordinator, vacancies=vacancies)
        return replace(policy, roster=roster, history=self._file.history)

    def latest(self, file: Policy) -> Policy:
        """The policy for this pod's own coordinator, given what its file says now."""
        self.note_own_policy(file)
        return self.news()

    def note_own_policy(self, policy: Policy) -> bool:
        """Returns whether the file has changed."""
        has_changed, self._file = policy != self._file, policy
        if has_changed:
            self._vacancies = by_pod(policy.roster.vacancies) if policy.roster else {}
            self.policy = self.policy.merge(policy)
        return has_changed

    def note_welcome(self, welcome: Welcome, now: float) -> None:
        """The agent is joining this coordinator."""
        self.followed = welcome
        if welcome.is_fixed:
            self.contact = self.voters = self._successor = None
        self.note_message(now)

    def note_message(self, now: float) -> None:
        """Anything from the coordinator that it has joined."""
        voters, followed = self.voters, self.followed
        if voters and followed and followed.term and followed.is_from(voters.coordinator):
            self._heard_at = now

    def note_order(self, order: Order, now: float) -> None:
        if order.policy:
            self.policy = self.policy.merge(order.policy)
        if (
            order.action == Action.RUN
            and order.assignment
            and order.history.attempt > self._attempt
        ):
            # While the operator is down, the file goes on listing an index that has a new pod.
            self._attempt = order.history.attempt
            for pod in order.assignment.pods if self._vacancies else ():
                self._vacancies.pop(pod, None)
        if not (voters := order.voters) or (self.voters and voters.version < self.voters.version):
            return
        self.voters, self._heard_at = voters, now
        if order.successor != self._successor:
            self._successor, self._resigned_at = order.successor, now
        if self.followed:
            self.followed = replace(
                self.followed, term=voters.term, has_quorum=not order.is_cut_off
            )

    def accepts(self, welcome: Welcome, now: float) -> bool:
        """Whether it may join this coordinator, while it has none."""
        if not self.contact:
            return not self.followed or welcome.incarnation >= self.followed.incarnation
        if not (voters := self.voters) or welcome.is_fixed:
            return True
        if (welcome.term, welcome.pod) >= voters.version[:2]:
            return welcome.term > voters.term or not self._successor
        is_heir = welcome.has_former_ended and welcome.former == voters.coordinator
        return is_heir or self._is_free(now)

    def prefers(self, welcome: Welcome, own: Welcome | None, now: float) -> bool:
        """Whether to leave its coordinator for this one. `own` is that of this pod's, if any."""
        current = own or self.followed
        if not current or (welcome.is_from(current) and self.contact):
            return False
        if own and self.is_terminating and welcome.is_appointed:
            return True  # this pod was deleted by force, and its replacement knows of no term
        return welcome.claim > current.claim and self.accepts(welcome, now)

    def should_host(self, now: float) -> bool:
        """Whether to start a coordinator in this pod, while it is connected to none."""
        contact, roster = self.contact, self._file.roster
        if not contact or self.is_hosting:
            return False
        if self._successor == contact and self.succession:
            return True
        if self._successor and now - self._resigned_at < SUCCESSOR_SECONDS:
            return False
        is_appointed = roster is not None and roster.coordinator == contact.pod
        is_voter = self.voters is not None and contact in self.voters.everyone
        return (is_appointed or is_voter) and self._is_free(now)

    def _is_free(self, now: float) -> bool:
        """Whether its promise has lapsed."""
        if not self.voters or self._successor or now - self._heard_at >= LEASE_SECONDS:
            return True
        former = self.voters.coordinator
        vacancy = self._vacancies.get(former.pod)
        return former == self.contact or bool(vacancy and former.incarnation < vacancy.incarnation)
