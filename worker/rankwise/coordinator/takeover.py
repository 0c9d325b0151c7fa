"""How long a new coordinator must wait for ranks that an earlier one may have started."""

import math

from rankwise.coordinator.membership import Membership
from rankwise.protocol.messages import Join
from rankwise.protocol.timing import LEASE_SECONDS, fence_seconds
from rankwise.protocol.voters import Contact


class Takeover:
    """Works out until when each pod that is out of touch may have heard from its coordinator.

    The wait applies even if no attempt is known to be running. The former coordinator may have been
    cut off just after it started one that nobody here has heard of.
    """

    def __init__(self, members: Membership, is_fenced: bool = False) -> None:
        """`is_fenced` says that the former coordinator resigned while no pod could have ranks."""
        self.former: Contact | None = None
        self.heard_at: float | None = None  # when an agent of ours last heard from `former`
        self.is_over = is_fenced
        self.awaited: int | None = None  # the index that it waits for longest
        self._members = members
        self._version: tuple[int, ...] = ()  # of the voters that name `former`
        self._began_at: float | None = None
        self._has_majority = False

    @property
    def former_pod(self) -> int:
        return self.former.pod if self.former else 0

    @property
    def has_former_ended(self) -> bool:
        former = self.former
        return bool(former and self._members.has_ended(former.pod, former.incarnation))

    def hear(self, join: Join, now: float) -> None:
        """Takes what an agent knows of the former coordinator, up to our own first quorum."""
        if not join.voters or self._began_at is not None:
            return
        heard_at = now - join.silent_seconds
        self.heard_at = heard_at if self.heard_at is None else max(self.heard_at, heard_at)
        if join.voters.version > self._version:
            self.former, self._version = join.voters.coordinator, join.voters.version

    def begin(self, now: float, has_majority: bool) -> None:
        """Called once this coordinator has a quorum, and says of which kind that is."""
        if self._began_at is None:
            self._began_at, self._has_majority = now, has_majority

    def last_contact(self, pod: int) -> float:
        """The latest moment from which the lease of this index's earlier pod can have run."""
        assert self._began_at is not None, "the takeover has begun"
        known, began_at = self._members.predecessor(self.former_pod), self._began_at
        # The former coordinator stops its attempt a lease after this moment.
        if self._has_majority and self.heard_at is not None:
            lost_quorum_at = self.heard_at
        else:
            lost_quorum_at = began_at - (LEASE_SECONDS if known and known.was_silent else 0)
        if pod == self.former_pod:
            return lost_quorum_at
        if not self.former or (known and known.gone):
            return began_at
        return max(began_at, lost_quorum_at + LEASE_SECONDS)  # until then it renews leases

    def is_finished(self, indices: range, stop_grace: float, now: float) -> bool:
        if not self.is_over and self._began_at is not None:
            last = max(indices, key=self._latest_lease)
            self.is_over = now >= self._latest_lease(last) + fence_seconds(stop_grace)
            self.awaited = None if self.is_over else last
        return self.is_over

    def _latest_lease(self, pod: int) -> float:
        members = self._members
        member, known, vacancy = members.get(pod), members.predecessor(pod), members.vacancy(pod)
        is_accounted_for = known.gone if known else bool(member or vacancy)
        latest = -math.inf if is_accounted_for else self.last_contact(pod)
        if member and member.state.busy and not (vacancy and is_accounted_for):
            return max(latest, member.last_contact)
        return latest
