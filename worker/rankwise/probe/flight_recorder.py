"""Reads PyTorch's flight recorder. Its API is private, so any part of it may be missing."""

import collections
import contextlib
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

from rankwise.probe import entries, gpu
from rankwise.probe.entries import Entry
from rankwise.probe.groups import C10D, JoinedGroup, JoinedGroups, world
from rankwise.protocol.rank_state import Collective, Group

_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}


class FlightRecorder:
    """Reads the counters and the latest collectives of this rank's groups, for each backend.

    The sampler owns it. Reading NCCL's entries queries CUDA events, so it never happens during a
    graph capture or without PyTorch's watchdog.
    """

    def __init__(self, folder: str) -> None:
        self.joined_groups = JoinedGroups()
        self._folder = folder
        self._earlier_groups: set[tuple[str, int]] = (
            set()
        )  # an earlier world's groups, by backend and id
        self._capture_lock = threading.Lock()
        self._captures_begun = self._captures_ended = 0

    def is_capturing(self) -> bool:
        """Whether any thread is capturing a CUDA graph."""
        return self._captures_begun > self._captures_ended

    def begin_new_world(self) -> None:
        """Ignores the groups so far, since a new world reuses their names and counts from 1."""
        self.joined_groups.begin_new_world()
        self._earlier_groups = {
            (backend, int(id_)) for backend in _DUMPS for id_ in _statuses(backend)
        }

    def records_collectives(self) -> bool:
        """Whether a collective would show in the counts."""
        if self.joined_groups.uses_nccl:
            return _is_enabled("nccl") and _has_watchdog()
        backend = sys.modules[C10D].get_backend() if world() else ""
        return bool(re.search("gloo|undefined", backend)) and _is_enabled("gloo")

    def counts(self) -> dict[str, list[tuple[int, int]]]:
        """Each group's latest enqueued and completed collective, by backend. It touches no GPU.

        Both numbers start at -1. One that waits in communicator set-up counts as enqueued.
        """
        found = {
            backend: [
                (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
                for status in _statuses(backend).values()
            ]
            for backend in _DUMPS
        }
        found["nccl"] += [(1, -1)] * len(self._connecting())
        return {backend: groups for backend, groups in found.items() if groups}

    def groups(
        self, backend: str, with_lines: bool, has_failed: bool, location: str | None = None
    ) -> list[Group]:
        """Each group's latest collectives on one backend. This takes some 60 ms.

        `has_failed` says that the latest collective may not have completed. `location` is the
        script's current line, which is given to a call that waits in communicator set-up.
        """
        if (recorded := self._entries(backend, with_lines)) is None:
            return []
        if recorded and has_failed:
            recorded[-1]["retired"] = False
        by_name: dict[str, list[Entry]] = collections.defaultdict(list)
        for entry in recorded:
            if (backend, entry["pg_id"]) not in self._earlier_groups:
                by_name[entry["process_group"][0]].append(entry)
        has_all_entries = bool(recorded) and recorded[0]["record_id"] == 0
        is_nccl, found = backend == "nccl", []
        connecting = self._connecting() if is_nccl else []
        for name, member in self.joined_groups.by_name.items():
            if name in self.joined_groups.reused_names:
                continue
            is_unused = is_nccl and member.nccl_id is not None and not member.nccl_calls
            if member in connecting and not by_name[name]:
                first = Collective(1, is_pending=True, location=location)
                found.append(
                    Group(member.key, backend, member.size, True, (first,), is_connecting=True)
                )
            elif by_name[name] or has_all_entries or is_unused:
                has_captured = self._captures_begun > 0
                found.append(
                    entries.summarise(backend, member, by_name[name], has_captured, self._folder)
                )
        return found

    def nccl_totals(self) -> list[Group]:
        """How many collectives each NCCL group has entered, without reading any entries."""
        return [
            Group(member.key, "nccl", member.size, True, (Collective(member.nccl_calls),))
            for name, member in self.joined_groups.by_name.items()
            if member.nccl_id is not None and name not in self.joined_groups.reused_names
        ]

    def guard_captures(self, graphs: ModuleType) -> None:
        """Wraps CUDA graph capture, which reading NCCL's entries at the same time would ruin."""
        graph = graphs.CUDAGraph
        begin, end = graph.capture_begin, graph.capture_end

        @functools.wraps(begin)
        def capture_begin(*args: Any, **options: Any) -> Any:
            with self._capture_lock:
                self._captures_begun += 1
            return begin(*args, **options)

        @functools.wraps(end)
        def capture_end(*args: Any, **options: Any) -> Any:
            try:
                return end(*args, **options)
            finally:
                self._captures_ended += 1

        graph.capture_begin, graph.capture_end = capture_begin, capture_end

    def _connecting(self) -> list[JoinedGroup]:
        """The NCCL groups whose first collective has been called, but is not recorded yet."""
        started = [
            member for member in self.joined_groups.by_name.values() if member.nccl_calls == 1
        ]
        # A collective in a graph's capture is counted too, and never recorded.
        if not started or self._captures_begun or not _is_enabled("nccl") or not world():
            return []
        statuses = _statuses("nccl")
        return [member for member in started if str(member.nccl_id) not in statuses]

    def _entries(self, backend: str, with_lines: bool) -> list[Entry] | None:
        """The recorder's raw entries, or None if they cannot be read safely."""
        dump = _dump_function(_DUMPS[backend])
        if backend == "nccl":
            if not _has_watchdog():  # nothing is retired then, and the entries' events may be gone
                return None
            gpu.select_for_this_thread()
        with self._capture_lock, _without_compiler() if with_lines else contextlib.nullcontext():
            if not dump or (backend == "nccl" and self.is_capturing()):
                return None
            data = dump(True, with_lines, False)
        return list(pickle.loads(data).get("entries", []))  # this process has just written it


def _dump_function(name: str) -> Callable[..., bytes] | None:
    """One of the recorder's dump functions, or None until `torch.distributed` is imported.

    The first dump creates the recorder with the size that is set at that time, so it must not come
    before the probe has set that size.
    """
    if "distributed" not in getattr(sys.modules.get("torch"), "__dict__", ()):
        return None
    return getattr(sys.modules.get("torch._C._distributed_c10d"), name, None)


def _statuses(backend: str) -> dict[str, dict[str, str]]:
    """The recorder's counters, by the id of each group."""
    dump = _dump_function(f"{_DUMPS[backend]}_json")
    return dict(json.loads(dump(False)).get("pg_status", {})) if dump else {}


def _is_enabled(backend: str) -> bool:
    sizes = map(os.environ.get, ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"))
    return bool(_dump_function(f"{_DUMPS[backend]}_json")) and "0" not in sizes


def _has_watchdog() -> bool:
    """Whether NCCL's watchdog thread runs. PyTorch starts none in blocking-wait mode."""
    names = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    return all(os.environ.get(name, "0").lower().startswith(("0", "n", "f")) for name in names)


@contextlib.contextmanager
def _without_compiler() -> Iterator[None]:
    """Keeps PyTorch from importing its compiler in order to name lines, which takes seconds.

    Lines are read only once the attempt has failed, so no healthy script can notice.
    """
    members = vars(sys.modules["torch"])
    placeholder = ModuleType("torch._inductor")
    members.setdefault("_inductor", placeholder)
    try:
        yield
    finally:
        if members["_inductor"] is placeholder:
            del members["_inductor"]
