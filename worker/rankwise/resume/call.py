"""One call of `keep`, `train` or `fit`: what it restores, and its snapshots and checkpoints."""

import atexit
import mmap
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rankwise import startup
from rankwise.errors import RestoreError
from rankwise.library.topology import whole_number
from rankwise.probe.groups import world
from rankwise.probe.steps import STEPS
from rankwise.probe.work import WORK
from rankwise.protocol.checkpoints import read_manifest
from rankwise.protocol.sessions import Place, RankOrder, Size
from rankwise.protocol.snapshots import Ending, Round, RoundResult, Snapshot, SnapshotOrder, Write
from rankwise.protocol.work import Reason
from rankwise.resume import restoring
from rankwise.resume.capture import Capture
from rankwise.resume.connection import AgentConnection, Unusable
from rankwise.resume.contents import Contents
from rankwise.resume.dcp import DistributedCheckpoint
from rankwise.resume.formats import Format
from rankwise.resume.shards import Meshes
from rankwise.resume.slots import SlotFiles
from rankwise.resume.writer import CheckpointWriter
from rankwise.text import count, one_line

# At its end, a call waits up to this long for a checkpoint that is being written.
CLOSE_SECONDS = 60.0
# After the last snapshot, the time for SIGTERM to arrive, so that the script's handler runs too.
SIGTERM_SECONDS = 1.0
_LABEL_BYTES = 200


class TrainingCall:
    """What `keep` and the hooks for frameworks are built on.

    Every rank calls `open`, then `restore` if there is an `offer`, then `commit` after each step,
    and may end with `close`. A background thread receives the agent's orders. Once training runs,
    no error of ours reaches the script: it becomes a warning, and snapshots stop.
    """

    _latest: "TrainingCall | None" = None

    @classmethod
    def open(
        cls,
        label: str,
        objects: Callable[[], Iterable[Any]],
        kind: Format = DistributedCheckpoint(),  # noqa: B008
    ) -> "TrainingCall | None":
        """Ends the process's former call, and begins one. Returns None outside a job.

        `label` must be the same on all ranks and in every attempt. `objects` returns the models and
        optimizers, from which replicated tensors and device meshes are found.
        """
        if cls._latest:
            cls._latest.close()
        if startup.SNAPSHOTS not in os.environ:
            return None
        alone = whole_number(os.environ, "RANK"), None
        rank, group_size = group if (group := world()) and group[1] > 1 else alone
        try:
            connection = AgentConnection(rank, one_line(label, _LABEL_BYTES), group_size)
        except OSError as error:
            _warn(f"this process has no snapshots, since it cannot reach its agent: {error}")
            return None
        opened = connection.opened
        if opened.warning:
            _warn(opened.warning)
        if opened.restore.problem:
            raise RestoreError(opened.restore.problem)
        cls._latest = cls(connection, opened.place, objects, kind) if opened.place else None
        return cls._latest

    def __init__(
        self,
        connection: AgentConnection,
        place: Place,
        objects: Callable[[], Iterable[Any]],
        kind: Format,
    ) -> None:
        opened, (step_file, *files) = connection.opened, connection.files
        self.place, self.offer = place, opened.restore.snapshot
        self._connection, self._objects, self._kind = connection, objects, kind
        self._restore = opened.restore
        # After `restore`: how many ranks the state is from, and whose this rank has taken.
        self.former_world_size, self.former_rank = place.world_size, place.rank
        self._step_page = memoryview(mmap.mmap(step_file, 0)).cast("q")
        os.close(step_file)
        self._slots = [SlotFiles(*files[index : index + 2]) for index in range(0, len(files), 2)]
        self._writer = CheckpointWriter(
            opened, place, kind, lambda one: connection.report(write=one)
        )
        self._capture: Capture | None = None
        self._pid, self._is_closed, self._has_given_up = os.getpid(), False, False
        # The condition guards all of these.
        self._changed = threading.Condition()
        self._order, self._step = SnapshotOrder(-1), -1
        self._answered = 0  # the number of the latest round that this rank has dealt with
        self._measured_for: tuple[bool, bool] | None = None  # the order's `shares`, `uses_memory`
        self._allocated: Size | None = None
        self._is_ready = self._is_disconnected = False
        if opened.config.folder:
            kind.prepare(place)
        threading.Thread(target=self._follow_orders, name="rankwise-orders", daemon=True).start()
        atexit.register(self.close)

    @property
    def origin(self) -> str:
        """Names the offered state in a message."""
        folder, step = self._restore.folder, self.offer and self.offer.step
        return f"the checkpoint {folder}" if folder else f"the snapshot of step {step}"

    def restore(self) -> Any:
        """The state that was committed at `offer.step`, with its tensors on their devices.

        Parameters are the exception: they are on the CPU, and must be copied before the next step.
        """
        assert self.offer, "there is nothing to restore"
        self._step_page[0] = self.offer.step
        try:
            with WORK.unwatched():
                state = self._read(self.offer, Meshes(self._objects()))
        except Unusable as error:
            self._connection.report(unusable=str(error))
            raise
        WORK.resume(self._restore.source, self.offer.step)
        STEPS.restore(self.offer.step)
        if self.place.rank == 0:
            print(f"[rankwise] going on from {self.origin}", file=sys.stderr)
        return state

    @property
    def is_resized(self) -> bool:
        """Whether the restored state is from another number of ranks."""
        return self.former_world_size != self.place.world_size

    def warn_of_resize(self, differences: str) -> None:
        """Says once for the job what could not follow the change exactly."""
        if self.place.rank == 0:
            sizes = f"{count(self.former_world_size, 'rank')} to {self.place.world_size}"
            WORK.warn(Reason.STATE_RESIZED, f"{self.origin} has gone from {sizes}: {differences}")

    def commit(self, step: int, state: Callable[[], Any]) -> None:
        """`state` is called only if this step's snapshot is wanted. It must use no collective."""
        if self._is_closed and not self._has_given_up:
            return
        self._step_page[0] = WORK.committed_step = step
        STEPS.commit(step)
        if self._has_given_up:  # its steps still count, since a failure would lose them
            return
        with self._changed:
            self._step, order, is_ready = step, self._order, self._is_ready
            due = order.round if order.round and order.round.snapshot.step <= step else None
            if due and due.snapshot.number <= self._answered:
                due = None
            self._answered = due.snapshot.number if due else self._answered
        try:
            is_taken = self._do_what_is_due(order, due, is_ready, state)
        except Exception as error:
            self._give_up(error)
            return
        if due and due.is_final and is_taken:
            self._wait_for_stop(due)

    def close(self) -> None:
        """Lets a checkpoint that is being written become whole, unless the script has failed."""
        if self._is_closed or os.getpid() != self._pid:
            return
        self._is_closed, has_failed = True, bool(sys.exc_info()[1] or hasattr(sys, "last_value"))
        atexit.unregister(self.close)
        with self._changed:
            self._changed.wait_for(
                lambda: has_failed or self._is_disconnected or not self._is_writing(), CLOSE_SECONDS
            )
        self._connection.close()
        is_hurried = has_failed or self._order.ending
        self._writer.wait(0.2 if is_hurried else CLOSE_SECONDS)
        if self._capture:
            self._capture.release(0.2 if is_hurried else None)

    def _is_writing(self) -> bool:
        """A write that needs a step which this rank will never take is not waited for."""
        write = self._order.write
        return write is not None and write.snapshot.step <= max(self._step, self._step_page[0])

    # On the script's thread

    def _read(self, offer: Snapshot, meshes: Meshes) -> Any:
        place, former_rank = self.place, self._connection.opened.former_rank
        if self._restore.folder:
            folder = Path(self._restore.folder)
            self.former_world_size = read_manifest(folder).world_size
            self.former_rank = place.rank % self.former_world_size
            return restoring.from_checkpoint(folder, self._kind, place, meshes)
        slot = self._slots[offer.slot or 0]
        if former_rank is None:
            return restoring.from_slot(slot, meshes)
        self.former_world_size = offer.nodes * place.position.procs_per_node
        self.former_rank = former_rank
        return restoring.from_other_pods(offer, former_rank, slot, place, meshes)

    def _do_what_is_due(
        self, order: SnapshotOrder, due: Round | None, is_ready: bool, state: Callable[[], Any]
    ) -> bool:
        """Returns whether it has taken a snapshot."""
        capture = self._capture = self._capture or Capture(self.place, self._slots, self._objects())
        capture.note_commit()
        is_measured = self._measured_for == (order.shares, order.uses_memory)
        if due and due.snapshot.step == self._step and is_ready and is_measured:
            if due.snapshot.slot is None and (write := order.write):
                return self._write_live(write, capture, due.snapshot, state)
            if capture.take(due.snapshot, state, lambda one: self._connection.report(round=one)):
                return True
            is_measured = False
        if not is_measured:
            self._measure(capture, order, state())
        if due:
            self._connection.report(round=RoundResult(due.snapshot.number))
        return False

    def _write_live(
        self, write: Write, capture: Capture, snapshot: Snapshot, state: Callable[[], Any]
    ) -> bool:
        """Writes a checkpoint while training waits, unless the state has diverged."""
        try:
            with WORK.unwatched():
                contents = capture.live_contents(state(), snapshot.step)
        except Exception as error:  # it costs only this checkpoint
            self._writer.report_failure(write, error)
        else:
            if not contents:
                self._connection.report(round=RoundResult(snapshot.number))
                return False
            self._writer.write(write, lambda: contents)
        self._connection.report(round=RoundResult(snapshot.number, snapshot))
        return True

    def _measure(self, capture: Capture, order: SnapshotOrder, state: Any) -> None:
        """Asks the agent for room. The rank is ready once the other thread has allocated it."""
        with self._changed:
            self._is_ready, self._measured_for = False, (order.shares, order.uses_memory)
            self._connection.report(replicas=None)
        capture.release()
        size = capture.measure(state, self._step, order.shares)
        while not order.uses_memory and self._slots:
            self._slots.pop().close()
        self._connection.report(size=size)
        self._become_ready_if_possible()

    def _wait_for_stop(self, final: Round) -> None:
        """Holds the script after the last snapshot, unless another rank has missed that step."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._order.ending or self._order.round != final or self._is_disconnected
            )
        if self._order.ending:
            time.sleep(SIGTERM_SECONDS)
        if self._order.ending == Ending.SAVED:
            sys.exit(128 + signal.SIGTERM)

    def _give_up(self, error: Exception) -> None:
        problem = f"{type(error).__name__}: {error}"
        WORK.warn(Reason.NO_SNAPSHOTS, f"rank {self.place.rank} cannot take snapshots: {problem}")
        self._has_given_up = self._is_closed = True
        self._connection.close()

    # On the thread that receives orders

    def _follow_orders(self) -> None:
        try:
            for received in self._connection.orders():
                self._follow(received)
        except Exception as error:
            self._give_up(error)
        with self._changed:
            self._is_disconnected = True
            self._changed.notify_all()

    def _follow(self, received: RankOrder) -> None:
        order = received.order
        with self._changed:
            self._order, ordered = order, order.round and order.round.snapshot
            if ordered and ordered.number > self._answered and ordered.step <= self._step:
                self._answered = ordered.number
                self._connection.report(round=RoundResult(ordered.number))
            self._changed.notify_all()
        self._writer.follow(order, self._read_slot)
        if self._capture and received.granted not in (None, self._allocated) and order.uses_memory:
            self._allocate(self._capture, received.granted)

    def _allocate(self, capture: Capture, size: Size | None) -> None:
        assert size
        try:
            capture.allocate(size)
        except OSError as error:
            self._connection.report(no_room=f"keeps no snapshots: {error.strerror}")
        else:
            self._allocated = size
            self._become_ready_if_possible()

    def _become_ready_if_possible(self) -> None:
        with self._changed:
            capture, measured_for = self._capture, self._measured_for
            if (
                capture
                and measured_for
                and (capture.size == self._allocated or not measured_for[1])
            ):
                self._is_ready = True
                self._connection.report(replicas=capture.digest)

    def _read_slot(self, snapshot: Snapshot) -> Contents:
        return self._slots[snapshot.slot or 0].read()


def _warn(message: str) -> None:
    """Also through Python's warnings, since a process that is no rank has no probe."""
    WORK.warn(Reason.NOT_RESUMABLE, message)
    warnings.warn(message, stacklevel=5)
