"""Real PyTorch ranks on Gloo."""

import torch

from tests.support import jobs

REGRESSION = """
    import torch, torch.nn as nn, rankwise
    ctx = rankwise.init()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).double()
    torch.save(net.state_dict(), os.environ["OUT"] + f".start{ctx.rank}")
    model = ctx.wrap(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(20):
        x = torch.randn(32, 8, dtype=torch.double).chunk(ctx.world_size)[ctx.rank]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True).sin()).backward()
        optimizer.step()
    torch.save(net.state_dict(), os.environ["OUT"] + f".{ctx.rank}")
    torch.distributed.destroy_process_group()
"""


def test_two_nodes_of_two_ranks_end_with_the_weights_of_one_process(local, tmp_path):
    job = jobs.script(REGRESSION, nodes=2, procsPerNode=2)
    (tmp_path / "alone.py").write_text(job["spec"]["files"]["train.py"])
    local.run(job, OUT=str(tmp_path / "four"))
    alone = {"RANK": "0", "TORCHELASTIC_RESTART_COUNT": "0", "OUT": str(tmp_path / "one")}
    local.spawn("python", "alone.py", **alone).finish()

    expected = torch.load(tmp_path / "one.0")
    assert not torch.allclose(expected["0.weight"], torch.load(tmp_path / "one.start0")["0.weight"])
    for rank in range(4):
        weights = torch.load(tmp_path / f"four.{rank}")
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)


def test_auto_init_joins_the_group_for_a_script_that_does_not(local):
    source = """
        import importlib.util
        assert importlib.util.find_spec("torch")  # as libraries probe for it
        import torch, torch.distributed as dist

        if __name__ == "__main__":
            options = {"num_workers": 1, "multiprocessing_context": "spawn"}
            [total] = torch.utils.data.DataLoader([RANK], **options)
            dist.all_reduce(total)
            print("rank", dist.get_rank(), "sum", total.item())
            dist.destroy_process_group()
    """
    command = [
        "sh",
        "-c",
        "python -c 'import sys; assert \"torch\" not in sys.modules' && python train.py",
    ]
    run = local.run(jobs.script(source, nodes=2, autoInit="Torch", command=command))
    assert (run.said("rank 0 sum 1"), run.said("rank 1 sum 1")) == ([0], [1])


def test_the_rank_that_crashed_is_blamed_and_not_those_that_lost_it(local):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if (RANK, ATTEMPT) == (2, 0):
            dist.destroy_process_group()
            raise ValueError("bad batch")
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
    """
    status = local.run(jobs.script(source, nodes=3)).status
    assert (status["phase"], status["restarts"]) == ("Succeeded", 1)
    [failure] = status["failures"]
    assert failure["rank"] == 2
    assert "ValueError: bad batch" in failure["traceback"]


def test_two_runs_at_once_do_not_collide(local):
    source = """
        import torch, torch.distributed as dist
        total = torch.tensor(int(os.environ["VALUE"]))
        dist.all_reduce(total)
        print("sum", total.item())
        dist.destroy_process_group()
    """
    job = jobs.script(source, nodes=2, autoInit="Torch")
    first, second = local.start(job, VALUE="1"), local.start(job, VALUE="10")
    assert first.finish().said("sum 2") == [0, 1]
    assert second.finish().said("sum 20") == [0, 1]
    assert first.status["restarts"] == second.status["restarts"] == 0
