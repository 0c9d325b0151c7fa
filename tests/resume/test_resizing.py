"""What becomes of each rank's own state at another size, without a job."""

import collections
import random
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from rankwise.probe.work import WORK
from rankwise.resume import generators, positions, seeds
from rankwise.resume.contents import Packer
from rankwise.resume.frameworks.trainer.resizing import Values, replan
from rankwise.resume.resizing import Resizing
from rankwise.resume.tensor_paths import find_paths

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
SAMPLES = range(60)


def loaders(ranks, sampler, batch=2, **options):
    return [
        StatefulDataLoader(SAMPLES, batch, sampler=sampler(SAMPLES, ranks, rank), **options)
        for rank in range(ranks)
    ]


@pytest.mark.parametrize(
    ("before", "after", "steps", "sampler", "options"),
    [
        (2, 3, 13, DistributedSampler, {}),  # beyond the end of the new, shorter epoch
        (3, 2, 5, StatefulDistributedSampler, {}),
        (2, 3, 15, DistributedSampler, {}),  # the epoch's last batch
        (2, 3, 4, StatefulDistributedSampler, {"num_workers": 1}),
        (3, 2, 4, DistributedSampler, {"num_workers": 1}),
    ],
)
def test_loaders_skip_no_sample_and_repeat_less_than_a_batch(
    before, after, steps, sampler, options
):
    seen, old = collections.Counter(), loaders(before, sampler, **options)
    for loader in old:
        batches = iter(loader)
        seen.update(sample for _ in range(steps) for sample in next(batches).tolist())
    for rank, loader in enumerate(loaders(after, sampler, **options)):
        former = old[rank % before]
        state, lengths = former.state_dict(), positions.lengths_of(former)
        loader.load_state_dict(positions.at_same_share(loader, state, lengths, (before, after)))
        seen.update(sample for batch in loader for sample in batch.tolist())
        assert len(list(loader)) == len(loader), "the next epoch is whole"
    assert set(seen) == set(SAMPLES)
    assert seen.total() - len(SAMPLES) < 2 * after


def test_a_one_cycle_schedule_lasts_to_the_end_of_a_longer_run():
    def schedule(total):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total)
        optimizer.step()
        return scheduler

    old, new = schedule(100), schedule(150)
    for _ in range(60):
        old.step()
    new.load_state_dict(positions.stretched(new, old.state_dict()))
    new.step()
    assert new.get_last_lr() == pytest.approx(old.get_last_lr(), abs=0.02)
    for _ in range(59):
        new.step()
    assert new.get_last_lr()[0] < 0.001


def test_an_added_rank_gets_new_seeds_only_where_the_ranks_were_seeded_differently():
    def start(rank):
        torch.manual_seed(rank), random.seed(0)
        named = {"own": torch.Generator().manual_seed(rank), "alike": random.Random(0)}
        return named, seeds.fingerprints(named)

    def draws(named):
        own, alike = torch.rand(1, generator=named["own"]).item(), named["alike"].random()
        return torch.rand(1).item(), own, random.random(), alike

    with generators.unchanged():
        named, former = start(0)
        of_former = draws(named)
        own = start(2)[1]
        named = start(0)[0]  # as if the former rank's state had been restored
        seeds.reseed(named, own, former, "salt")
        is_same = [one == other for one, other in zip(draws(named), of_former, strict=True)]
    assert is_same == [False, False, True, True]


class Refusing(torch.utils.data.IterableDataset):
    def __init__(self, ranks, **more):
        self.state = {"ranks": ranks, **more}

    def __iter__(self):
        return iter(range(3))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        if state["ranks"] != self.state["ranks"]:
            raise RuntimeError("another world size")


@pytest.fixture
def load_resized(monkeypatch):
    """Loads the state of an object of 2 ranks into one of 3. Returns the warnings, as they come."""

    def load(kept, former):
        call = SimpleNamespace(origin="it", place=SimpleNamespace(rank=0, world_size=3))
        Resizing({"data": kept}, call).load("data", former.state_dict(), {})
        return warnings

    warnings = []
    monkeypatch.setattr(WORK, "warn", lambda _, message: warnings.append(message))
    return load


@pytest.mark.parametrize("wrap", [lambda data: data, StatefulDataLoader], ids=["bare", "loader"])
def test_data_that_refuses_another_size_starts_afresh_with_a_warning(load_resized, wrap):
    warnings = load_resized(kept := wrap(Refusing(3)), wrap(Refusing(2)))
    assert len(list(kept)) == 3
    [warning] = warnings
    assert "data starts afresh" in warning
    assert "another world size" in warning


def test_an_object_with_weights_never_starts_afresh(load_resized):
    with pytest.raises(RuntimeError, match="another world size"):
        load_resized(Refusing(3), Refusing(2, weight=torch.ones(2)))


@pytest.mark.parametrize(
    ("max_steps", "has_length", "values", "changes"),
    [
        (-1, True, Values(4, 10, 0, 0, 0, 10, 40), {"max_steps": 45 + 7}),
        (60, True, Values(6, 10, 0, 0, 0, 10, 60), {"epochs": 5}),
        (60, False, Values(99, 60, 0, 0, 0, 60, 60), {}),
    ],
)
def test_a_resized_trainer_takes_the_epochs_or_steps_that_are_left(
    max_steps, has_length, values, changes
):
    arguments = SimpleNamespace(max_steps=max_steps, gradient_accumulation_steps=1)
    replanned = replan(values, arguments, has_length, step=45, epoch=3, steps=3)
    assert replanned == values._replace(**changes)


class Opaque:
    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        raise AssertionError("it is not to be built")


def test_tensors_are_matched_between_ranks_by_their_place_in_the_state():
    def by_path(state):
        contents = Packer((), ()).pack(state)
        found = find_paths(contents.skeleton).items()
        return {path: contents.tensors[index].tolist() for path, index in found}

    one, two, three = torch.arange(3.0).split(1)
    first = {"a": collections.OrderedDict(x=one, y=two), "b": [Opaque(three)]}
    second = {
        "own": torch.ones(2),
        "b": [Opaque(three)],
        "a": collections.OrderedDict(y=two, x=one),
    }
    assert len(by_path(first)) == 3
    assert by_path(first).items() <= by_path(second).items()


def test_empty_shards_of_different_tensors_are_not_taken_for_one():
    assert len(Packer((), ()).pack([torch.empty(0, 3), torch.empty(0, 3)]).tensors) == 2
