"""Makes sure that all nodes of an attempt have one revision, and that it is the newest."""

from collections.abc import Collection

from rankwise.coordinator.membership import Membership
from rankwise.protocol.history import History
from rankwise.protocol.revisions import MAX_CONFLICTS, Revision
from rankwise.text import enumerate_as


class Revisions:
    """Knows the newest revision, which each order asks the agents to get ready.

    A healthy attempt is stopped only once all of its pods have that ready. So code that reaches
    no pod changes nothing, and neither does code that no pod can unpack.
    """

    def __init__(self, members: Membership) -> None:
        self.wanted = Revision()
        self._members = members

    def note(self, revision: Revision | None) -> None:
        """Takes one that was asked for, or that a pod has, as a replacement may be the first to."""
        if revision and revision.number > self.wanted.number:
            self.wanted = revision

    def is_new(self, history: History) -> bool:
        """Whether a revision has been asked for since the latest attempt began."""
        return self.wanted.number > history.revision

    def have_wanted(self, pods: Collection[int]) -> bool:
        return all(self.of(pod).number == self.wanted.number for pod in pods)

    def for_attempt(self, pods: Collection[int], history: History) -> Revision | None:
        """The revision with which these pods can start, or None while some have yet to get it."""
        is_shared = not self._behind(pods, self._newest_in_pods(history))
        return self.of(next(iter(pods))) if is_shared else None

    def of(self, pod: int) -> Revision:
        member = self._members.get(pod)
        return (member and member.state.revision) or Revision()

    def holders(self, code: str) -> list[int]:
        """The connected pods that have this archive."""
        return [pod for pod in self._connected() if self.of(pod).code == code]

    def problem(self) -> str | None:
        """Why some pod cannot unpack the newest code."""
        for pod in self._connected():
            if problem := self._members[pod].state.code_problem:
                return f"pod {pod} cannot take revision {self.wanted.number}: {problem}"
        return None

    def conflicts(self) -> tuple[str, ...]:
        found = {text for member in self._members.values() for text in member.state.code_conflicts}
        return tuple(sorted(found)[:MAX_CONFLICTS])

    def reason_to_wait(self) -> str | None:
        """Names the pods that lack the newest revision, if any do."""
        if not (behind := self._behind(self._connected(), self.wanted.number)):
            return None
        waiting = (
            f"waiting for revision {self.wanted.number} to reach {enumerate_as('pod', behind)}"
        )
        return self.problem() or waiting

    def _newest_in_pods(self, history: History) -> int:
        return max([history.revision, *(self.of(pod).number for pod in self._connected())])

    def _behind(self, pods: Collection[int], number: int) -> set[int]:
        return {pod for pod in pods if self.of(pod).number < number}

    def _connected(self) -> list[int]:
        return [pod for pod, member in self._members.items() if member.is_connected]
