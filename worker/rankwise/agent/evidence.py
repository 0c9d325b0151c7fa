"""One node's account of why its ranks failed, from their exits and their probes."""

import time
from collections.abc import Iterable, Iterator, Sequence

from rankwise.agent import processes
from rankwise.agent.probes import Subject
from rankwise.agent.ranks import Ranks
from rankwise.diagnosis.deaths import Death

# Behind a wrapper, which may try again, an exception counts only once the process hangs on.
LINGER_SECONDS = 5.0


def principals(subjects: Iterable[Subject]) -> dict[int, Subject]:
    """Each rank's latest process, or its latest that trained."""
    return {it.hello.rank: it for it in sorted(subjects, key=lambda it: it.is_trainer)}


def deaths(
    ranks: Ranks, subjects: Sequence[Subject], has_failed: bool, ran_out_of_memory: bool
) -> Iterator[Death]:
    """In the order in which they came. `has_failed` says that the attempt has, in any case."""
    codes = dict(ranks.exit_codes)
    has_failed = has_failed or None in codes  # a launcher
    ordered, found = sorted(principals(subjects).values(), key=lambda it: it.ended), False
    for subject in ordered:
        rank, ending = subject.hello.rank, subject.sample.ending
        is_direct, code = subject.hello.pid in ranks.pids, codes.pop(rank, None)
        if is_direct and code is not None and ending and not ending.is_uncaught:
            ending = ending if ending.code == code else None  # that exit was caught
        if not is_direct and subject.has_vanished and code is not None and code > 128:
            code = 128 - code  # a shell's way to say that a signal killed its command
        # A launcher ends the other ranks itself, so only the first to vanish was killed.
        was_killed = (
            subject.has_vanished
            and not (is_direct or found or processes.is_alive(subject.hello.pid))
            and (subject.is_trainer or ranks.has_launcher)
        )
        if (
            code is not None
            or (has_failed and not is_direct and (subject.has_failed or was_killed))
            or (ending and ending.is_uncaught and (is_direct or _lingers(subject)))
        ):
            found, tail, folder = True, ranks.tail(rank), subject.hello.folder
            yield Death(rank, code, tail, ending, subject.dump, folder, ran_out_of_memory)
    for other, code in codes.items():
        if other is not None or not found:
            yield Death(other, code, ranks.tail(other), ran_out_of_memory=ran_out_of_memory)


def _lingers(subject: Subject) -> bool:
    waited = time.monotonic() - subject.ended
    return subject.is_connected and subject.sample.has_joined and waited >= LINGER_SECONDS
