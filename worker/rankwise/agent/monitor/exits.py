"""One node's account of why its ranks failed, from their exits and their probes."""

import time
from collections.abc import Iterable, Iterator, Sequence

from rankwise.agent.monitor.probe_server import ProbedRank
from rankwise.agent.process import process_tree
from rankwise.agent.process.ranks import Ranks
from rankwise.diagnosis.exits import ProcessExit
from rankwise.protocol.messages import Triage

# Behind a wrapper, which may try again, an exception counts only once the process hangs on.
LINGER_SECONDS = 5.0


def principals(probed_ranks: Iterable[ProbedRank]) -> dict[int, ProbedRank]:
    """Each rank's latest process, or its latest that trained."""
    return {it.hello.rank: it for it in sorted(probed_ranks, key=lambda it: it.is_trainer)}


def deaths(
    ranks: Ranks, probed_ranks: Sequence[ProbedRank], triage: Triage | None, ran_out_of_memory: bool
) -> Iterator[ProcessExit]:
    """In the order in which they came."""
    codes, found = dict(ranks.exit_codes), False
    ordered = sorted(principals(probed_ranks).values(), key=lambda it: (it.ended, it.has_vanished))
    first_closed = min((it.closed for it in ordered if it.has_failed or it.has_vanished), default=0)
    for probed in ordered:
        rank, ending = probed.hello.rank, probed.sample.ending
        is_direct, code = probed.hello.pid in ranks.pids, codes.pop(rank, None)
        if is_direct and code and ending and not ending.is_uncaught and 0 < code != ending.code:
            ending = None  # that exit was caught
        if not is_direct and probed.has_vanished and code is not None and code > 128:
            code = 128 - code  # a shell's way to say that a signal killed its command
        if code is not None or (probed.has_raised and (is_direct or _lingers(probed))):
            counts = True
        elif rank in ranks.finished and not probed.has_raised:
            counts = False
        elif is_direct:
            counts = triage == Triage.SURVEY and probed.has_failed  # its exit is slow to come
        else:  # the wrapper may yet recover, so this is only evidence once the attempt has failed
            counts = bool(triage or None in codes) and (
                probed.has_failed or _was_killed(probed, ranks, first_closed)
            )
        if counts:
            found, tail, folder = True, ranks.tail(rank), probed.hello.folder
            yield ProcessExit(rank, code, tail, ending, probed.dump, folder, ran_out_of_memory)
    for other, code in codes.items():
        if other is not None or not found:
            yield ProcessExit(other, code, ranks.tail(other), ran_out_of_memory=ran_out_of_memory)


def _was_killed(probed: ProbedRank, ranks: Ranks, first_closed: float) -> bool:
    """Once one rank has gone, a launcher kills the others itself."""
    is_suspect = probed.closed == first_closed if ranks.has_launcher else probed.is_trainer
    return is_suspect and probed.has_vanished and not process_tree.is_alive(probed.hello.pid)


def _lingers(probed: ProbedRank) -> bool:
    waited = time.monotonic() - probed.ended
    return probed.is_connected and probed.sample.has_joined and waited >= LINGER_SECONDS
