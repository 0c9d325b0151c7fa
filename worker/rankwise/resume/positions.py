"""Moves a loader or a schedule to the same share of its length, when a resize has changed that."""

import contextlib
from typing import Any

# In the state of torchdata's StatefulDataLoader: the counters of samples, and those of batches.
_SAMPLES = ("samples_yielded", "yielded")
_BATCHES = ("_sampler_iter_yielded", "_num_yielded", "_snapshot_step")
_OF_DATASET = ("dataset_state", "_worker_snapshots")

Lengths = tuple[int, int]  # of a loader's epoch on one rank: in samples, and in batches


def lengths_of(loader: Any) -> Lengths | None:
    """None unless it is a StatefulDataLoader whose sampler decides what comes next."""
    from torch.utils.data import IterableDataset

    if hasattr(loader, "next_iter_state") and not isinstance(loader.dataset, IterableDataset):
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(loader.sampler), len(loader)
    return None


def at_same_share(loader: Any, state: Any, then: Lengths, world_sizes: tuple[int, int]) -> Any:
    """The loader's state, for the place in today's epoch that matches its place in `then`'s.

    A DistributedSampler deals one order of the samples out to all ranks, so it skips no sample,
    and repeats fewer than one global batch.
    """
    from torch.utils.data import DistributedSampler

    if not (now := lengths_of(loader)) or now == then or not all(then):
        return state
    samples, batches = _find(state, _SAMPLES[0]), _find(state, _BATCHES[0]) or 0
    if samples is None or batches >= then[1]:
        return at_batch(loader, state, min(batches, then[1]) * now[1] // then[1])
    is_dealt = isinstance(loader.sampler, DistributedSampler)
    before, after = world_sizes if is_dealt else (now[0], then[0])
    return at_batch(loader, state, samples * before // after // (loader.batch_size or 1))


def at_batch(loader: Any, state: Any, batches: int) -> Any:
    """The loader's state, with so many batches of the epoch done."""
    if not (lengths := lengths_of(loader)):
        return state
    batches = min(batches, lengths[1])
    samples = min(batches * (loader.batch_size or 1), lengths[0])
    counters = dict.fromkeys(_SAMPLES, samples) | dict.fromkeys(_BATCHES, batches)
    return _with(state, counters | {"_steps_since_snapshot": 0})


def stretched(scheduler: Any, state: Any) -> Any:
    """A OneCycleLR's state for the length that the script has now given it.

    It raises an error beyond its last step, which an epoch with more batches would reach.
    """
    import torch

    is_one_cycle = isinstance(scheduler, torch.optim.lr_scheduler.OneCycleLR)
    if not is_one_cycle or state["total_steps"] == scheduler.total_steps:
        return state
    # A loader that has rounded its place down has up to one more step to go.
    step = max(state["last_epoch"] * scheduler.total_steps // state["total_steps"] - 1, 0)
    lengths = {name: getattr(scheduler, name) for name in ("total_steps", "_schedule_phases")}
    return state | lengths | {"last_epoch": step}


def _find(state: Any, key: str) -> int | None:
    if not isinstance(state, dict):
        return None
    inner = (_find(value, key) for name, value in state.items() if name not in _OF_DATASET)
    return state[key] if key in state else next((one for one in inner if one is not None), None)


def _with(state: Any, counters: dict[str, int]) -> Any:
    if not isinstance(state, dict):
        return state
    return {
        key: value if key in _OF_DATASET else counters.get(key, _with(value, counters))
        for key, value in state.items()
    }
