"""Reads PyTorch's flight recorder. All of it is private, so whatever is missing is done without."""

import collections
import functools
import json
import os
import pickle
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from rankwise.diagnosis import frames
from rankwise.diagnosis.frames import Frame
from rankwise.protocol.signs import Collective, Group

C10D = "torch.distributed.distributed_c10d"
MAX_GROUPS = 32
_KEPT = 4  # collectives on each side of the first that is pending
_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
# The forms of one collective have one name. Sends and coalesced calls have none.
_KIND = re.compile(
    r"\w+:_?(?:all_reduce_(?=barrier))?"
    r"(all_reduce|all_gather|all_to_all|reduce_scatter|barrier|broadcast|reduce|gather|scatter)"
    r"(?:_base|v)?"
)

_Entry = dict[str, Any]


class Recorder:
    def __init__(self, folder: str) -> None:
        self.memberships: dict[str, tuple[str, int]] = {}  # each group's key and size, by name
        self.reused_names: set[str] = set()  # of destroyed groups, which a new one may take
        self._folder = folder
        self._former: set[tuple[str, int]] = set()  # an earlier world's groups, by backend and id
        self._capture = threading.Lock()
        self._captures_begun = self._captures_ended = 0

    def world(self) -> tuple[int, int] | None:
        """This process's rank and the world's size, while it has a process group."""
        c10d = sys.modules.get(C10D)
        group = getattr(getattr(c10d, "_world", None), "default_pg", None)
        return None if group is None else (group.rank(), group.size())

    def begin_anew(self) -> None:
        """A second world's groups have the first one's names, and count from 1 again."""
        if not self.world():
            self.memberships, self.reused_names = {}, set()
            self._former = {(backend, int(it)) for backend in _DUMPS for it in _statuses(backend)}

    def sees_everything(self, counts: dict[str, list[tuple[int, int]]]) -> bool:
        """Whether a collective would show in these counts."""
        if counts:
            return all(enqueued >= 0 for groups in counts.values() for enqueued, _ in groups)
        sizes = map(os.environ.get, ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"))
        backend = sys.modules[C10D].get_backend() if self.world() else ""
        is_recorded = re.search("gloo|nccl|undefined", backend)
        return bool(is_recorded and _function("_dump_fr_trace") and "0" not in sizes)

    def note_memberships(self) -> None:
        """They are kept once the groups are destroyed, since peers may still be waiting."""
        if self.world():
            world = sys.modules[C10D]._world
            ranks = dict(world.pg_group_ranks)
            groups = [(name, tuple(ranks.get(it, ()))) for it, name in dict(world.pg_names).items()]
            # Disjoint groups can share a name.
            self.memberships = {
                name: (f"{name[:16]}/{hash(members):x}", len(members))
                for name, members in groups[:MAX_GROUPS]
            }

    def counts(self) -> dict[str, list[tuple[int, int]]]:
        """Each group's latest enqueued and completed collective, by backend. It touches no GPU."""
        found = {
            backend: [
                (int(it["last_enqueued_collective"]), int(it["last_completed_collective"]))
                for it in _statuses(backend).values()
            ]
            for backend in _DUMPS
        }
        return {backend: groups for backend, groups in found.items() if groups}

    def groups(self, backend: str, with_lines: bool, has_failed: bool) -> list[Group]:
        """Takes some 60 ms. `has_failed` says that the latest collective may not have completed."""
        # To name lines PyTorch would first import its compiler, which takes seconds.
        entries = self._entries(backend, with_lines and "torch._inductor" in sys.modules)
        if entries and has_failed:
            entries[-1]["retired"] = False
        by_name: dict[str, list[_Entry]] = collections.defaultdict(list)
        for entry in entries:
            if (backend, entry["pg_id"]) not in self._former:
                by_name[entry["process_group"][0]].append(entry)
        is_whole = bool(entries) and entries[0]["record_id"] == 0
        return [
            self._group(backend, key, size, by_name[name])
            for name, (key, size) in self.memberships.items()
            if (by_name[name] or is_whole) and name not in self.reused_names
        ]

    def guard_captures(self, graphs: ModuleType) -> None:
        """Reading NCCL's entries queries CUDA events, which would ruin a graph's capture."""
        graph = graphs.CUDAGraph
        begin, end = graph.capture_begin, graph.capture_end

        @functools.wraps(begin)
        def capture_begin(*args: Any, **options: Any) -> Any:
            with self._capture:
                self._captures_begun += 1
            return begin(*args, **options)

        @functools.wraps(end)
        def capture_end(*args: Any, **options: Any) -> Any:
            try:
                return end(*args, **options)
            finally:
                self._captures_ended += 1

        graph.capture_begin, graph.capture_end = capture_begin, capture_end

    def _entries(self, backend: str, with_lines: bool) -> list[_Entry]:
        dump = _function(_DUMPS[backend])
        if backend == "nccl":
            # Without a watchdog nothing is counted or retired, and the events may be gone.
            if any(enqueued < 0 for enqueued, _ in self.counts()[backend]):
                return []
            _use_the_ranks_gpu()
        with self._capture:
            if not dump or (backend == "nccl" and self._captures_begun > self._captures_ended):
                return []
            data = dump(True, with_lines, False)
        return list(pickle.loads(data).get("entries", []))  # this process has just written it

    def _group(self, backend: str, key: str, size: int, entries: list[_Entry]) -> Group:
        # Gloo matches calls by these very numbers. NCCL's are only a count, which sends, coalescing
        # and graphs can advance on some ranks alone.
        is_comparable = backend == "gloo" or not (
            self._captures_begun
            or any(it["is_p2p"] or it["op_id"] != it["collective_seq_id"] for it in entries)
        )
        pending = next((at for at, it in enumerate(entries) if not it["retired"]), len(entries))
        kept = entries[max(0, pending - _KEPT) : pending + _KEPT] + entries[pending + _KEPT :][-1:]
        return Group(key, backend, size, is_comparable, tuple(self._collectives(kept)))

    def _collectives(self, entries: list[_Entry]) -> Iterator[Collective]:
        for entry in entries:
            kind = _KIND.fullmatch(entry["profiling_name"])
            stack = [
                Frame(it["filename"], it["line"], it["name"]) for it in entry.get("frames", [])
            ]
            yield Collective(
                entry["collective_seq_id"],
                kind and kind[1],
                not entry["retired"],
                frames.own_line([it for it in stack[::-1] if it.line], self._folder),
            )


def _function(name: str) -> Callable[..., bytes] | None:
    return getattr(sys.modules.get("torch._C._distributed_c10d"), name, None)


def _statuses(backend: str) -> dict[str, _Entry]:
    dump = _function(f"{_DUMPS[backend]}_json")
    return dict(json.loads(dump(False)).get("pg_status", {})) if dump else {}


def _use_the_ranks_gpu() -> None:
    """A CUDA call from a thread with no device of its own would make a context on GPU 0."""
    cuda, core = sys.modules["torch.cuda"], sys.modules["torch._C"]
    if threading.get_ident() != threading.main_thread().ident and cuda.is_initialized():
        used = [it for it in range(cuda.device_count()) if core._cuda_hasPrimaryContext(it)]
        cuda.set_device(used[-1])
