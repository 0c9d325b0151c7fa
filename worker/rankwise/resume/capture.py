"""Copies a rank's state into its agent's memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from rankwise.probe.work import WORK
from rankwise.protocol.sessions import Place, Size
from rankwise.protocol.snapshots import Copy, RoundResult, Snapshot
from rankwise.protocol.work import Reason
from rankwise.resume import gpu_copy, replicas
from rankwise.resume.contents import Contents, Packer
from rankwise.resume.divergence import WeightSample
from rankwise.resume.gpu_copy import GpuCopier, Transfer
from rankwise.resume.slots import Layout, SlotFiles

# Room for a state that grows a little, so that it need not be allocated again at once.
_SPARE_BYTES = 2**16


class Capture:
    """Takes one call's snapshots. Apart from `allocate`, it runs on the script's thread."""

    def __init__(self, place: Place, slots: Sequence[SlotFiles], objects: Iterable[Any]) -> None:
        self.size: Size | None = None  # what each slot must have room for
        self.digest = ""  # of the replicated tensors' values, when they were first measured
        self._place, self._slots, self._replicas = place, slots, replicas.Replicas(objects)
        self._layout, self._shares, self._is_replicated = Layout([]), True, False
        self._gpu: GpuCopier | None = None
        self._device: Any = None  # a GPU that the state is on, and so has a context
        self._may_defer, self._steady_since = False, (time.perf_counter(), 0)

    def measure(self, state: Any, step: int, shares: bool) -> Size:
        """Works out how much memory this state needs."""
        self._shares = shares
        contents = self._pack(state)[0]
        pairs = zip(contents.infos, contents.tensors, strict=True)
        alike = [tensor for info, tensor in pairs if info.is_replicated]
        self.digest = (self.digest or replicas.digest(alike)) if alike else ""
        has_shards = any(info.sharding for info in contents.infos)
        self._is_replicated = bool(alike) and not has_shards and self._replicas.are_all_replicated()
        if device := next((one.device for one in contents.tensors if one.is_cuda), None):
            self._gpu, self._device = gpu_copy.copier(), device
        own = self._layout.size.own + len(self._layout.table) + len(contents.skeleton)
        self.size = Size(own + _SPARE_BYTES, self._layout.size.shared)
        self._steady_since = time.perf_counter(), step
        return self.size

    def allocate(self, size: Size) -> None:
        for slot in self._slots:
            slot.allocate(size)

    def note_commit(self) -> None:
        self._may_defer = bool(self._gpu and self._gpu.note_commit())

    def take(
        self, snapshot: Snapshot, state: Callable[[], Any], on_done: Callable[[RoundResult], None]
    ) -> bool:
        """Returns False, and does nothing, if the state must be measured again.

        With a GPU, `on_done` is called later and from another thread.
        """
        import torch

        assert self.size
        if self._gpu:
            self._gpu.wait()
            buffers = (buffer for slot in self._slots for buffer in slot.buffers.values())
            self._gpu.pin(buffers, self._device)
        began = time.perf_counter()
        contents, originals = self._pack(state())
        layout, slot = self._layout, self._slots[snapshot.slot or 0]
        if layout.size.own > self.size.own or layout.size.shared > self.size.shared:
            return False
        if not self._gpu and any(one.is_cuda for one in contents.tensors):
            return False
        slot.erase()
        parameters, steady = self._replicas.steady() if self._may_defer else (set(), set())
        from_gpu = []
        with torch.no_grad():
            for index, target in slot.targets(layout, self._place).items():
                if (source := contents.tensors[index]).is_cuda:
                    kind = source.data_ptr() in steady, source.data_ptr() in parameters
                    from_gpu.append(Transfer(target, source, originals[index], *kind))
                else:
                    target.copy_(source)
        # `finish` is called once these GPUs have done their copies, and so the sample's too.
        awaited = {one.source.device for one in from_gpu}
        readable = [one for one in contents.tensors if not one.is_cuda or one.device in awaited]
        weights = WeightSample(readable, self._replicas.trainable())
        taken = replace(snapshot, layout=layout.digest, is_replicated=self._is_replicated)
        since, first_step = self._steady_since
        step_seconds = (began - since) / max(snapshot.step - first_step, 1)
        pause = self._gpu.take_stall_seconds() if self._gpu else 0.0

        def finish(is_whole: bool) -> None:
            # Without a seal, the round is void, and the other slot keeps the last good snapshot.
            is_whole = is_whole and not self._has_diverged(weights, snapshot.step)
            if is_whole:
                slot.seal(Copy(self._place.position.node, taken), layout, contents.skeleton)
            held_up = pause + (ended or time.perf_counter()) - began
            on_done(
                RoundResult(snapshot.number, taken if is_whole else None, held_up, step_seconds)
            )

        ended = 0.0
        if self._gpu and from_gpu:
            with torch.no_grad():
                self._gpu.start(from_gpu, finish)
        else:
            finish(True)
        ended = time.perf_counter()
        self._steady_since = ended, snapshot.step
        return True

    def live_contents(self, state: Any, step: int) -> Contents | None:
        """The state without any copy, for a checkpoint that is written while training waits.

        None if it has diverged.
        """
        contents = self._pack(state)[0]
        weights = WeightSample(contents.tensors, self._replicas.trainable())
        weights.wait()
        return None if self._has_diverged(weights, step) else contents

    def release(self, seconds: float | None = None) -> None:
        """Lets go of the slots' memory, after waiting up to `seconds` for a copy from the GPU."""
        if self._gpu:
            self._gpu.wait(seconds)
            if seconds is None:
                self._gpu.unpin()

    def _has_diverged(self, weights: WeightSample, step: int) -> bool:
        if has_diverged := weights.has_diverged:
            WORK.warn(
                Reason.DIVERGED,
                f"rank {self._place.rank}'s weights are NaN at step {step}, so no snapshot or "
                "checkpoint is taken of them; a restart goes back to the last good one",
            )
        return has_diverged

    def _pack(self, state: Any) -> tuple[Contents, list[Any]]:
        replicated = self._replicas.replicated() if self._shares else ()
        packer = Packer(replicated, self._replicas.loaded_in_place())
        contents = packer.pack(state)
        if contents.infos != self._layout.infos:
            self._layout = Layout(contents.infos)
        return contents, packer.originals
