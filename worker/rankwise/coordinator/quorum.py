"""Whether this coordinator is the one that may start attempts."""

import collections
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from rankwise.coordinator.membership import Member, Membership
from rankwise.protocol.messages import Join
from rankwise.protocol.voters import Contact, Voters

MAX_VOTERS = 7

_Test = Callable[[Member], bool]


class Quorum:
    """Counts the agents that back this coordinator, and keeps the set of voters up to date.

    A coordinator has a quorum in one of two ways. Either a majority of the voters is with it, which
    needs no operator. Or every pod is with it, except for those that the operator has declared
    vacant. With its first quorum a coordinator claims a term, and so deposes all earlier ones.

    Without a `contact`, the coordinator cannot move. It then has no voters, and needs every pod.
    """

    def __init__(self, members: Membership, contact: Contact | None) -> None:
        self.voters: Voters | None = None  # until it has a term, the latest of an earlier one
        self.has_term = self.is_deposed = False
        self.was_elected = False  # its first quorum was a majority
        self._members, self._contact = members, contact

    def hear(self, join: Join, now: float) -> None:
        """Takes note of the voters that a joining agent knows."""
        theirs, ours = join.voters, self.voters
        if not (theirs and self._contact) or (ours and theirs.version <= ours.version):
            return
        self._members.note_started((theirs.coordinator, *theirs.everyone))
        if not (self.has_term and ours):
            self.voters = theirs
        elif self._has_majority(lambda one: one.is_connected and self._acknowledges(one, now)):
            # The other coordinator never had its term acknowledged by a majority.
            self.voters = replace(ours, term=theirs.term + 1)
        else:
            self.is_deposed = True

    def advance(self, indices: range, now: float) -> None:
        """Claims a term, forgets voters that have left, and completes a change of voters."""
        if not self.has_term:
            self.was_elected = self._has_majority(_may_elect)
            if self.was_elected or self._has_everyone(indices, self._is_present):
                self._claim_term()
        if not (self.has_term and (voters := self.voters)):
            return
        # An agent that has left votes for nobody else, so this needs no agreement.
        current, former = self._remaining(voters.current), self._remaining(voters.former)
        if former and self.is_held(indices, now):
            former = ()
        self._change(current, former)

    def choose_voters(self, nodes: Collection[int], indices: range, now: float) -> None:
        """Begins a change of voters, if others would be better. `nodes` are the pods with ranks."""
        voters = self.voters
        if not (self.has_term and voters) or voters.former:
            return
        chosen = self._best_voters(nodes, voters.current, now)
        if set(chosen) != set(voters.current) and self.is_held(indices, now):
            self._change(chosen, voters.current)

    def is_held(self, indices: range, now: float) -> bool:
        """Whether a quorum has acknowledged the latest voters, so that an attempt may start."""
        if not self.has_term or self.is_deposed:
            return False
        if not self.voters or self._has_majority(lambda one: self._acknowledges(one, now)):
            return True
        voting = (self._member(one) for one in self.voters.everyone)
        return self._has_everyone(indices, lambda member: member.votes(now)) and all(
            self._acknowledges(member, now) for member in voting if member and not member.has_left
        )

    def silent_share(self, now: float, finished: Collection[int] = ()) -> float:
        """The share of the voters that may be backing another coordinator by now.

        The pods in `finished` have run their ranks to the end, and so elect nobody.
        """

        def is_silent(contact: Contact) -> bool:
            member = self._member(contact)
            has_ended = self._members.has_ended(contact.pod, contact.incarnation)
            return not (has_ended or contact.pod in finished or (member and member.votes(now)))

        return max((sum(map(is_silent, one)) / len(one) for one in self._sets), default=0.0)

    def has_rival_majority(self, now: float) -> bool:
        """Whether most voters may be alive and out of touch, whatever the operator has said.

        It is stricter than `silent_share`, and true no later than those pods are reported silent.
        Or the operator could give up on a majority, one pod after another.
        """

        def may_vote_elsewhere(contact: Contact) -> bool:
            if member := self._member(contact):
                return member.is_silent(now) or not member.votes(now)
            known = self._members.predecessor(contact.pod)
            has_ended = self._members.has_ended(contact.pod, contact.incarnation)
            return not (has_ended and known and known.gone)

        return any(2 * sum(map(may_vote_elsewhere, one)) > len(one) for one in self._sets)

    @property
    def _sets(self) -> list[tuple[Contact, ...]]:
        voters = self.voters
        return [one for one in (voters.current, voters.former) if one] if voters else []

    def _remaining(self, contacts: tuple[Contact, ...]) -> tuple[Contact, ...]:
        members = zip(contacts, map(self._member, contacts), strict=True)
        return tuple(contact for contact, member in members if not (member and member.has_left))

    def _member(self, contact: Contact) -> Member | None:
        """The agent of this very pod, if it has joined and is still part of the job."""
        member = self._members.get(contact.pod)
        is_same = member and member.join.incarnation == contact.incarnation
        return member if is_same and not self._members.vacancy(contact.pod) else None

    def _acknowledges(self, member: Member, now: float) -> bool:
        version = self.voters and self.voters.version
        return member.votes(now) and member.state.voters_version == version

    def _is_present(self, member: Member) -> bool:
        """If the coordinator cannot move, an agent that has joined it can join no other."""
        return member.is_connected or not self._contact

    def _has_majority(self, test: _Test) -> bool:
        def votes(contacts: Sequence[Contact]) -> int:
            return sum(test(member) for member in map(self._member, contacts) if member)

        return bool(self._sets) and all(2 * votes(one) > len(one) for one in self._sets)

    def _has_everyone(self, indices: range, test: _Test) -> bool:
        members = self._members
        if len(members) + len(members.vacancies) < len(indices):
            return False
        others = (members.get(pod) for pod in indices if not members.vacancy(pod))
        return all(member and (member.has_left or test(member)) for member in others)

    def _claim_term(self) -> None:
        self.has_term = True
        if contact := self._contact:
            known = self.voters or Voters(contact, 0, current=(contact,))
            self.voters = replace(known, coordinator=contact, term=known.term + 1, serial=0)

    def _change(self, current: tuple[Contact, ...], former: tuple[Contact, ...]) -> None:
        if (voters := self.voters) and (current, former) != (voters.current, voters.former):
            self.voters = replace(voters, serial=voters.serial + 1, current=current, former=former)

    def _best_voters(
        self, nodes: Collection[int], current: Collection[Contact], now: float
    ) -> tuple[Contact, ...]:
        """Nodes before spares, on as many machines as possible, with as few changes as possible.

        Spares are never a majority, so that losing them all takes nothing from a running attempt.
        """
        able = [
            contact
            for pod, member in sorted(self._members.items())
            if (contact := member.join.contact) and self._member(contact) and member.votes(now)
            if contact in current or (member.is_connected and member.state.leaving_in is None)
        ]
        able.sort(key=lambda one: (one != self._contact, one.pod not in nodes, one not in current))
        on_machine: collections.Counter[str | None] = collections.Counter()
        place = {}
        for contact in able:
            place[contact] = on_machine[contact.machine]
            on_machine[contact.machine] += 1
        able.sort(key=place.__getitem__)
        working = [one for one in able if one.pod in nodes or one == self._contact]
        spares = [one for one in able if not (one.pod in nodes or one == self._contact)]
        return tuple([*working, *spares[: len(working)]][:MAX_VOTERS])


def _may_elect(member: Member) -> bool:
    """An agent whose ranks have finished must not depose a coordinator whose own still run."""
    return member.is_connected and not (member.state.done and member.join.history.is_open)
