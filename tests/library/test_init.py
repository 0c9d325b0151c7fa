"""`rankwise.init()`. Real PyTorch, with stand-ins for the GPUs and for joining remote peers."""

import io
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankwise
from tests.support import nvidia


def test_rank_4_of_8_with_local_rank_0_joins_as_rank_4_on_gpu_0(launch):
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
def test_quiet_silences_all_but_global_rank_0_and_leaves_files_alone(launch, capsys, rank, shown):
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


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
def test_a_rank_that_is_shown_one_gpu_takes_it(launch, variable):
    calls = launch(1, RANK=7, LOCAL_RANK=3, WORLD_SIZE=8, **{variable: "3"})
    assert (rankwise.init().device, calls[0]) == (torch.device("cuda:0"), 0)


def test_a_local_rank_past_the_gpus_is_refused_with_both_numbers(launch):
    launch(2, RANK=2, LOCAL_RANK=2, WORLD_SIZE=3)
    with pytest.raises(rankwise.SetupError, match=r"LOCAL_RANK is 2.* 2 GPUs.*procsPerNode"):
        rankwise.init()


def test_under_slurm_every_rank_derives_the_same_rendezvous_address(launch):
    step = {"SLURM_JOB_ID": 70123, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "gpu[03-04]"}
    calls = launch(4, SLURM_PROCID=6, SLURM_LOCALID=2, SLURM_NTASKS=8, **step)
    rankwise.init()
    assert calls == [2, ("nccl", {"rank": 6, "world_size": 8})]
    assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]) == ("gpu03", "20123")


def test_a_group_that_exists_is_kept_and_the_device_is_still_bound(launch):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    calls = launch(2)
    assert (rankwise.init().world_size, calls) == (1, [0])


@pytest.mark.parametrize(("hip", "expected"), [(None, "1"), ("6.4", None)])
def test_rtx_40_cards_lose_peer_to_peer_and_rocm_is_left_alone(
    launch, monkeypatch, tmp_path, hip, expected
):
    monkeypatch.setattr(torch.version, "hip", hip)
    path = nvidia.install(tmp_path, nvidia.machine([nvidia.RTX_4090] * 2, "535.183.01"))
    calls = launch(2, RANK=1, LOCAL_RANK=1, WORLD_SIZE=2, PATH=path, NCCL_IB_DISABLE=0)
    rankwise.init()
    assert calls == [1, ("nccl", {"rank": 1, "world_size": 2})]
    assert (os.environ.get("NCCL_P2P_DISABLE"), os.environ["NCCL_IB_DISABLE"]) == (expected, "0")


def test_a_pytorch_that_cannot_use_the_nodes_gpus_says_so(launch):
    launch(0, RANKWISE_GPUS=8)
    with pytest.warns(UserWarning, match="trains on the CPU"):
        rankwise.init()
