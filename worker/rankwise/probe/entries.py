"""Turns one group's flight recorder entries into what can be compared with its peers'."""

import math
import re
import sys
from collections.abc import Sequence
from typing import Any

from rankwise.diagnosis import frames
from rankwise.diagnosis.frames import Frame
from rankwise.probe.groups import JoinedGroup
from rankwise.protocol.rank_state import Collective, Group

Entry = dict[str, Any]

_KEPT = 4  # collectives on each side of the first that is pending
# Gives all variants of a collective the same name. Sends and coalesced calls do not match.
_KIND = re.compile(
    r"\w+:_?(?:all_reduce_(?=barrier))?"
    r"(all_reduce|all_gather|all_to_all|reduce_scatter|barrier|broadcast|reduce|gather|scatter)"
    r"(?:_base|v)?"
)
# In these, every rank's input must be of the same size.
_EQUAL_INPUTS = ("all_reduce", "all_gather", "reduce_scatter", "barrier", "broadcast", "reduce")


def summarise(
    backend: str, member: JoinedGroup, entries: Sequence[Entry], has_captured: bool, folder: str
) -> Group:
    """One group's collectives around the first that is pending, and its very last one.

    `has_captured` says whether the rank has ever captured a CUDA graph.
    """
    has_sends = any(entry["is_p2p"] or entry.get("p2p_seq_id") for entry in entries)
    # Gloo matches calls by these very numbers. NCCL's are only a count, which sends, coalescing
    # and graphs can advance on some ranks alone.
    is_skewed = any(entry["op_id"] != entry["collective_seq_id"] for entry in entries)
    is_comparable = backend == "gloo" or not (has_captured or has_sends or is_skewed)
    calls = _without_batched(entries)
    pending = next((index for index, call in enumerate(calls) if not call["retired"]), len(calls))
    kept = calls[max(0, pending - _KEPT) : pending + _KEPT] + calls[pending + _KEPT :][-1:]
    collectives = tuple(_collective(call, backend, folder) for call in kept)
    return Group(member.key, backend, member.size, is_comparable, collectives, has_sends)


def _without_batched(entries: Sequence[Entry]) -> list[Entry]:
    """Leaves out the calls of a batch, as from `batch_isend_irecv`, which are never retired.

    They are followed by one `coalesced` entry with the same numbers, and that one is.
    """

    def numbers(entry: Entry) -> tuple[int, int]:
        return entry["collective_seq_id"], entry.get("p2p_seq_id", 0)

    def is_batch(entry: Entry) -> bool:
        return bool(entry["profiling_name"] == "nccl:coalesced")

    batches = {numbers(entry) for entry in entries if is_batch(entry)}
    return [
        entry
        for entry in entries
        if entry["retired"] or is_batch(entry) or numbers(entry) not in batches
    ]


def _collective(entry: Entry, backend: str, folder: str) -> Collective:
    kind = (match := _KIND.fullmatch(entry["profiling_name"])) and match[1]
    stack = [
        Frame(call["filename"], call["line"], call["name"]) for call in entry.get("frames", [])
    ]
    payload = _payload(entry) if backend == "nccl" and kind in _EQUAL_INPUTS else None
    location = frames.user_location([frame for frame in stack[::-1] if frame.line], folder)
    # The stack of the main thread, or of any that Python started, has one of these at its base.
    is_from_backward = "frames" in entry and not any(
        frame.function in ("<module>", "_bootstrap") for frame in stack
    )
    if is_from_backward and location and location.startswith("torch/"):  # such as FSDP's hooks
        location = None
    return Collective(
        entry["collective_seq_id"],
        kind,
        not entry["retired"],
        location,
        is_from_backward,
        *(payload or ()),
    )


def _payload(entry: Entry) -> tuple[str, int] | None:
    """The collective's input as text, such as "72 x float32", and its size in bytes."""
    torch, name = sys.modules["torch"], next(iter(entry.get("input_dtypes", [])), "")
    dtype = vars(torch).get({"Byte": "uint8", "Char": "int8"}.get(name, name.lower()))
    if not isinstance(dtype, torch.dtype):
        return None
    count = sum(map(math.prod, entry["input_sizes"]))
    return f"{count} x {str(dtype).removeprefix('torch.')}", count * dtype.itemsize
