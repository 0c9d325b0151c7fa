"""Reading NCCL's recorder, from made-up entries. `tests/faults` reads the real one."""

import json
import pickle
import types

import pytest
import torch

from rankwise.probe.flight_recorder import FlightRecorder
from rankwise.probe.groups import JoinedGroup
from rankwise.probe.sampler import Sampler


def entry(sequence, name, retired=True, **more):
    """One entry as NCCL's flight recorder dumps it."""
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
    """A `FlightRecorder` over fake dump functions. Tests set its entries and its counters."""
    core = torch._C._distributed_c10d
    nccl = types.SimpleNamespace(
        entries=[], enqueued=1, completed=-1, recorder=FlightRecorder("/"), dumps=0
    )

    def dump(*_):
        nccl.dumps += 1
        return pickle.dumps({"entries": nccl.entries})

    def status(with_entries):
        assert not with_entries
        counts = {
            "last_enqueued_collective": nccl.enqueued,
            "last_completed_collective": nccl.completed,
        }
        return json.dumps({"pg_status": {"0": counts}})

    monkeypatch.setattr(core, "_dump_nccl_trace", dump, raising=False)
    monkeypatch.setattr(core, "_dump_nccl_trace_json", status, raising=False)
    nccl.recorder.joined_groups.by_name = {"0": JoinedGroup("world", 2, nccl_id=0, nccl_calls=2)}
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
def test_variants_of_a_collective_have_one_kind_and_sends_have_none(nccl, name, kind):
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
    assert [group.is_comparable for group in nccl.read()] == [False]


def test_no_event_is_queried_without_a_watchdog(nccl, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    assert (nccl.read(), nccl.dumps) == ([], 0)


def test_a_first_collective_that_blocks_before_it_is_enqueued_is_pending(nccl):
    nccl.enqueued, nccl.entries = -1, [entry(1, "broadcast", retired=False)]
    assert nccl.read()[0].pending.kind == "broadcast"


@pytest.mark.parametrize("is_over", [True, False])
def test_a_batch_of_sends_is_pending_only_while_its_coalesced_entry_is(nccl, is_over):
    nccl.entries = [
        entry(1, "send 0->1", retired=False, is_p2p=True, p2p_seq_id=1),
        entry(1, "recv 0<-1", retired=False, is_p2p=True, p2p_seq_id=1),
        entry(1, "coalesced", retired=is_over, p2p_seq_id=1),
    ]
    [group] = nccl.read()
    assert (group.pending is None, group.has_sends) == (is_over, True)


@pytest.mark.parametrize(
    ("name", "payload"), [("all_reduce", ("6 x bfloat16", 12)), ("all_to_all", (None, None))]
)
def test_sizes_are_given_only_where_they_must_be_equal(nccl, name, payload):
    nccl.entries = [entry(1, name, retired=False, input_sizes=[[2, 3]], input_dtypes=["BFloat16"])]
    call = nccl.read()[0].pending
    assert (call.payload, call.payload_bytes) == payload


def test_an_exiting_rank_reports_its_last_collective_even_if_that_completes_meanwhile(nccl):
    sampler = Sampler("/")
    sampler.recorder, nccl.enqueued = nccl.recorder, 2
    sampler.sample(rank=0, is_final=True)
    sampler.read_last_collectives(timeout=0)
    nccl.completed = 2  # PyTorch's watchdog thread notices this up to 0.1 s late
    [group] = sampler.sample(rank=0, is_final=True).state.groups
    assert (group.key, group.last) == ("world", 2)


def test_a_pytorch_without_a_recorder_has_no_counts(monkeypatch):
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        monkeypatch.delattr(torch._C._distributed_c10d, name, raising=False)
    assert FlightRecorder("/").counts() == {}
