"""`rankwise.init()`. Real PyTorch, with stand-ins for the GPUs and for joining remote peers."""

import builtins
import io
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankwise


@pytest.fixture(autouse=True)
def launch(monkeypatch):
    """Sets the launcher's variables and the GPU count, and records what `init` then asks for."""
    monkeypatch.setattr(builtins, "print", print)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)

    def launch(gpus, **env):
        calls = []
        for name, value in env.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: calls.append(index))
        monkeypatch.setattr(dist, "init_process_group", lambda *a, **k: calls.append((*a, k)))
        return calls

    yield launch
    if dist.is_initialized():
        dist.destroy_process_group()


def test_rank_4_of_8_on_four_gpus_joins_as_rank_4_on_the_first(launch):
    calls = launch(4, RANK=4, LOCAL_RANK=0, WORLD_SIZE=8)
    ctx = rankwise.init()
    assert calls == [0, ("nccl", {"rank": 4, "world_size": 8})]
    assert (ctx.rank, ctx.device, ctx.is_main) == (4, torch.device("cuda:0"), False)


def test_without_local_rank_the_rank_picks_the_device(launch):
    launch(4, RANK=3, WORLD_SIZE=4)
    assert rankwise.init().device == torch.device("cuda:3")


def test_a_rank_past_the_gpus_is_refused_and_never_wrapped_around(launch):
    calls = launch(4, RANK=4, WORLD_SIZE=8)
    with pytest.raises(rankwise.SetupError, match=r"is 4.* 4 GPUs.*LOCAL_RANK"):
        rankwise.init()
    assert calls == []


def test_backend_and_timeout_are_passed_on(launch):
    calls = launch(0, RANK=1, WORLD_SIZE=2)
    rankwise.init(backend="mpi", timeout=90)
    assert calls == [("mpi", {"rank": 1, "world_size": 2, "timeout": timedelta(seconds=90)})]


def test_with_no_variables_it_is_a_single_process_whose_collectives_work():
    ctx = rankwise.init()
    assert rankwise.init() == ctx
    assert (ctx.rank, ctx.world_size, ctx.is_main) == (0, 1, True)
    total = torch.ones(1, device=ctx.device)
    dist.all_reduce(total)
    assert total.item() == 1


@pytest.mark.parametrize(("rank", "shown"), [(0, "plain\nforced\n"), (4, "forced\n")])
def test_quiet_goes_by_the_global_rank_and_spares_files(launch, capsys, rank, shown):
    launch(4, RANK=rank, LOCAL_RANK=0, WORLD_SIZE=8)
    rankwise.init(quiet=True)
    file = io.StringIO()
    print("plain")
    print("forced", force=True)
    print("error", file=sys.stderr)
    print("data", file=file)
    assert (*capsys.readouterr(), file.getvalue()) == (shown, "error\n", "data\n")


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"RANK": "one", "WORLD_SIZE": 2}, "RANK is 'one'"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "below WORLD_SIZE"),
        ({"WORLD_SIZE": 2}, "RANK is not set"),
    ],
)
def test_variables_that_make_no_sense_are_named(launch, env, cause):
    launch(0, **env)
    with pytest.raises(rankwise.SetupError, match=cause):
        rankwise.init()
