"""One node's account of why its ranks failed, from their exits and their probes."""

import time
from collections.abc import Iterable, Iterator, Sequence

from rankwise.agent import processes
from rankwise.agent.probes import Subject
from rankwise.agent.ranks import Ranks
from rankwise.diagnosis.deaths import Death
from rankwise.protocol.messages import Inquest

# Behind a wrapper, which may try again, an exception counts only once the process hangs on.
LINGER_SECONDS = 5.0


def principals(subjects: Iterable[Subject]) -> dict[int, Subject]:
    """Each rank's latest process, or its latest that trained."""
    return {it.hello.rank: it for it in sorted(subjects, key=lambda it: it.is_trainer)}


def deaths(
    ranks: Ranks, subjects: Sequence[Subject], inquest: Inquest | None, ran_out_of_memory: bool
) -> Iterator[Death]:
    """In the order in which they came."""
    codes, found = dict(ranks.exit_codes), False
    ordered = sorted(principals(subjects).values(), key=lambda it: (it.ended, it.has_vanished))
    first_closed = min((it.closed for it in ordered if it.has_failed or it.has_vanished), default=0)
    for subject in ordered:
        rank, ending = subject.hello.rank, subject.sample.ending
        is_direct, code = subject.hello.pid in ranks.pids, codes.pop(rank, None)
        if is_direct and code and ending and not ending.is_uncaught and 0 < code != ending.code:
            ending = None  # that exit was caught
        if not is_direct and subject.has_vanished and code is not None and code > 128:
            code = 128 - code  # a shell's way to say that a signal killed its command
        if code is not None or (subject.has_raised and (is_direct or _lingers(subject))):
            counts = True
        elif rank in ranks.finished and not subject.has_raised:
            counts = False
        elif is_direct:
            counts = inquest == Inquest.SURVEY and subject.has_failed  # its exit is slow to come
        else:  # the wrapper may yet recover, so this is only evidence once the attempt has failed
            counts = bool(inquest or None in codes) and (
                subject.has_failed or _was_killed(subject, ranks, first_closed)
            )
        if counts:
            found, tail, folder = True, ranks.tail(rank), subject.hello.folder
            yield Death(rank, code, tail, ending, subject.dump, folder, ran_out_of_memory)
    for other, code in codes.items():
        if other is not None or not found:
            yield Death(other, code, ranks.tail(other), ran_out_of_memory=ran_out_of_memory)


def _was_killed(subject: Subject, ranks: Ranks, first_closed: float) -> bool:
    """Once one rank has gone, a launcher kills the others itself."""
    is_suspect = subject.closed == first_closed if ranks.has_launcher else subject.is_trainer
    return is_suspect and subject.has_vanished and not processes.is_alive(subject.hello.pid)


def _lingers(subject: Subject) -> bool:
    waited = time.monotonic() - subject.ended
    return subject.is_connected and subject.sample.has_joined and waited >= LINGER_SECONDS
