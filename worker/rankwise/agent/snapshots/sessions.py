"""The connections of one attempt's ranks to the snapshot service, and what they add up to."""

import asyncio
from dataclasses import dataclass, replace

from rankwise.protocol import codec
from rankwise.protocol.sessions import Open, RankOrder, RankReport, Size
from rankwise.protocol.snapshots import Round, RoundResult, SnapshotReport, Write, WriteResult


@dataclass
class Session:
    """One rank's connection, for one call of `keep`, `train` or `fit`."""

    request: Open
    call: int
    writer: asyncio.StreamWriter
    is_open: bool = True
    takes_orders: bool = False  # it has been told what to restore
    report: RankReport = RankReport()
    granted: Size | None = None
    _sent: RankOrder | None = None

    def send(self, order: RankOrder) -> None:
        if self.takes_orders and order != self._sent and not self.writer.is_closing():
            self._sent = order
            self.writer.write(codec.dump_line(order))


class Sessions(dict[int, Session]):
    """The latest session of each local rank. It stays after its connection has closed."""

    def __init__(self, procs: int) -> None:
        self._procs = procs

    @property
    def are_together(self) -> bool:
        """Whether all of the node's ranks are in the same call."""
        calls = {session.call if session.is_open else None for session in self.values()}
        return len(self) == self._procs and len(calls) == 1 and None not in calls

    @property
    def sizes(self) -> list[Size] | None:
        """What each rank needs for a snapshot, once all have said so."""
        sizes = [one.report.size for _, one in sorted(self.items()) if one.report.size]
        return sizes if self.are_together and len(sizes) == self._procs else None

    def describe(self, report: SnapshotReport) -> SnapshotReport:
        """Adds the ranks' call, their readiness and their problems to a report."""
        reports = [session.report for session in self.values()]
        report = replace(
            report,
            no_room=report.no_room or next((one.no_room for one in reports if one.no_room), None),
            unusable=report.unusable
            or next((one.unusable for one in reports if one.unusable), None),
        )
        if not self.are_together:
            return report
        digests = [one.replicas for one in reports if one.replicas is not None]
        replicas = tuple(sorted(set(digests))) if len(digests) == self._procs else None
        return replace(report, call=self[0].call, label=self[0].request.label, replicas=replicas)

    def result_of_round(self, ordered: Round) -> RoundResult | None:
        """None while some rank has yet to take the snapshot, and none has missed it."""
        number = ordered.snapshot.number
        answers = (session.report.round for session in self.values())
        results = [result for result in answers if result and result.number == number]
        if not all(result.taken for result in results):
            return RoundResult(number)
        if len(results) < self._procs:
            return None
        taken = results[0].taken
        if taken and any(result.taken != taken for result in results):
            return RoundResult(number, are_unlike=True)
        pause = max(result.pause for result in results)
        return RoundResult(number, taken, pause, min(result.step_seconds for result in results))

    def result_of_write(self, ordered: Write) -> WriteResult | None:
        """None while some rank is still writing, and none has failed."""
        answers = (session.report.write for session in self.values())
        results = [result for result in answers if result and result.key == ordered.snapshot.key]
        failed = next((result for result in results if result.problem), None)
        return failed or (self[0].report.write if len(results) == self._procs else None)
