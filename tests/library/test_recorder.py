"""Reading NCCL's recorder, which a CPU build lacks, from a stand-in in the format of Gloo's."""

import json
import pickle
import types

import pytest
import torch

from rankwise.probe.recorder import Recorder


def entry(sequence, name, retired=True, **more):
    return {
        "record_id": sequence,
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": sequence,
        "op_id": sequence,
        "is_p2p": False,
        "profiling_name": f"nccl:{name}",
        "retired": retired,
    } | more


@pytest.fixture
def nccl(monkeypatch):
    core = torch._C._distributed_c10d
    nccl = types.SimpleNamespace(entries=[], enqueued=1, recorder=Recorder("/"), dumps=0)

    def dump(*_):
        nccl.dumps += 1
        return pickle.dumps({"entries": nccl.entries})

    def status(with_entries):
        assert not with_entries
        counts = {"last_enqueued_collective": nccl.enqueued, "last_completed_collective": -1}
        return json.dumps({"pg_status": {"0": counts}})

    monkeypatch.setattr(core, "_dump_nccl_trace", dump, raising=False)
    monkeypatch.setattr(core, "_dump_nccl_trace_json", status, raising=False)
    nccl.recorder.memberships = {"0": ("world", 2)}
    nccl.read = lambda: nccl.recorder.groups("nccl", with_lines=False, has_failed=False)
    return nccl


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("all_reduce_barrier", "barrier"),
        ("_all_gather_base", "all_gather"),
        ("_reduce_scatter_base", "reduce_scatter"),
        ("all_to_all", "all_to_all"),
        ("allreduce_coalesced", None),
        ("_broadcast_oop", None),
        ("send 0->1", None),
    ],
)
def test_kinds(nccl, name, kind):
    nccl.entries = [entry(1, "all_reduce"), entry(2, name, retired=False)]
    [group] = nccl.read()
    assert (group.pending.sequence, group.pending.kind, group.is_comparable) == (2, kind, True)


@pytest.mark.parametrize("skew", [{"is_p2p": True}, {"op_id": 9}])
def test_after_a_send_or_coalescing_a_groups_numbers_are_not_compared(nccl, skew):
    nccl.entries = [entry(1, "coalesced", **skew), entry(2, "all_reduce", retired=False)]
    assert not nccl.read()[0].is_comparable


def test_no_event_is_queried_during_a_capture(nccl):
    class CUDAGraph:
        capture_begin = capture_end = lambda self: None

    nccl.entries = [entry(1, "all_reduce", retired=False)]
    nccl.recorder.guard_captures(types.SimpleNamespace(CUDAGraph=CUDAGraph))
    CUDAGraph().capture_begin()
    assert (nccl.read(), nccl.dumps) == ([], 0)
    CUDAGraph().capture_end()
    assert [it.is_comparable for it in nccl.read()] == [False]


def test_no_event_is_queried_without_a_watchdog(nccl):
    nccl.enqueued = -1
    assert (nccl.read(), nccl.dumps) == ([], 0)


def test_a_pytorch_without_a_recorder_has_no_counts(monkeypatch):
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        monkeypatch.delattr(torch._C._distributed_c10d, name, raising=False)
    assert Recorder("/").counts() == {}
