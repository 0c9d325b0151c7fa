"""Checks on three ranks that PyTorch works on the stand-in: gpusim python pytorch_checks.py"""

import faulthandler
import os
import signal
import subprocess
import tempfile
import time
import traceback

import lightning
import torch
import torch._dynamo  # The first optimizer would import it in each rank.
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

RANKS = 3
PATIENCE_SECONDS = 120


def cuda(*values):
    return torch.tensor(values, device="cuda")


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).cuda()


def train(model):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.randn(4, 8, device="cuda")).mean().backward()
        optimizer.step()
    torch.cuda.synchronize()
    assert [state["step"] for state in optimizer.state.values()] == [3] * 4


def error_of(attempt):
    try:
        attempt()
    except RuntimeError as error:
        return str(error)
    return "no error"


def check_kernels(rank):
    numbers, twos = cuda(1, 2, 3), cuda(2, 2, 2)
    assert torch.ones(5, device="cuda").tolist() == [1] * 5
    assert (numbers + twos + 10).tolist() == [13, 14, 15]
    assert numbers.sum().item() == 6
    for relation in torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge:
        expected = relation(numbers.cpu(), 2).tolist()
        assert relation(numbers, 2).tolist() == expected, relation
        assert relation(numbers, twos).tolist() == expected, relation
    # PyTorch picks one of three kernels, by the parts' alignment and size.
    for parts in [numbers, twos[1:]], [numbers, twos], [numbers[:2], twos[:2]]:
        assert torch.cat(parts).tolist() == parts[0].tolist() + parts[1].tolist()


def check_collectives(rank):
    total = cuda(rank + 1.0)
    dist.all_reduce(total)
    assert total.item() == 6
    objects = [None] * RANKS
    dist.all_gather_object(objects, "x" * 100 * rank)
    assert objects == ["", "x" * 100, "x" * 200]
    objects = [{"from": rank}, "y" * rank]
    dist.broadcast_object_list(objects, src=1)
    assert objects == [{"from": 1}, "y"]
    part = cuda(0)
    dist.reduce_scatter(part, [cuda(peer * 10 + rank) for peer in range(RANKS)])
    assert part.item() == rank * 30 + 3
    dist.barrier()


def check_sends(rank):
    sent, received = (torch.full([300_000], value, device="cuda") for value in (rank, -1))
    after, before = (rank + 1) % RANKS, (rank - 1) % RANKS
    calls = [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert received.cpu().eq(before).all()


def check_subgroups(rank):
    for pair in dist.new_group([0, 2]), dist.split_group(split_ranks=[[0, 2]]):
        if rank != 1:
            total = cuda(rank + 1)
            dist.all_reduce(total, group=pair)
            assert total.item() == 4


def check_ddp(rank):
    train(nn.parallel.DistributedDataParallel(layers(), device_ids=[rank]))


def check_fsdp2(rank):
    model = layers()
    for module in model[0], model[2], model:
        fully_shard(module)
    train(model)


def check_pipeline(rank):
    model, batch = layers(), torch.randn(6, 8, device="cuda")
    stage = PipelineStage(model, rank, RANKS, torch.device("cuda", rank))
    schedule = ScheduleGPipe(stage, n_microbatches=3, loss_fn=nn.MSELoss())
    for _ in range(2):
        schedule.step(*([batch] if rank == 0 else []), target=batch if rank == RANKS - 1 else None)
    torch.cuda.synchronize()
    assert all(parameter.grad is not None for parameter in model.parameters())


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def training_step(self, batch, _):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def check_lightning(rank):
    trainer = lightning.Trainer(
        accelerator="cuda",
        strategy="ddp",
        devices=RANKS,
        max_steps=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Line(), torch.utils.data.DataLoader(torch.zeros(30, 4)))
    assert trainer.global_step == 3
    decide = trainer.strategy.reduce_boolean_decision
    assert [decide(True), decide(rank == 0), decide(rank == 0, all=False)] == [True, False, True]


def check_matmul_time(rank):
    """On the caller's stream, both through cuBLAS and, with a bias, through cuBLASLt."""
    least = float(os.environ["GPUSIM_MATMUL_MS"])
    matrix = torch.empty(64, 64, device="cuda")
    for multiply in lambda: matrix @ matrix, lambda: torch.addmm(matrix[0], matrix, matrix):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.stream(torch.cuda.Stream()):
            multiply()  # The first one also allocates.
            start.record()
            for _ in range(10):
                multiply()
            end.record()
        end.synchronize()
        assert start.elapsed_time(end) >= 10 * least


def check_errors(rank):
    assert "invalid device ordinal" in error_of(lambda: torch.cuda.set_device(99))
    assert "CUDA out of memory" in error_of(lambda: torch.empty(2**40, device="cuda"))


def check_identity(rank):
    assert [gpu for gpu in range(RANKS) if torch._C._cuda_hasPrimaryContext(gpu)] == [rank]
    listed = subprocess.check_output(["nvidia-smi", "-L"], text=True).splitlines()
    assert f"GPU-{torch.cuda.get_device_properties(rank).uuid}" in listed[rank]


def run(rank, store):
    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
    # As torchrun sets them, so that Lightning starts no processes of its own.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", TORCHELASTIC_RUN_ID="0")
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    os.environ.setdefault("GPUSIM_MATMUL_MS", "2")
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", store, rank=rank, world_size=RANKS, device_id=device)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            start_time = time.monotonic()
            check(rank)
            if rank == 0:
                print(f"{name} passed in {time.monotonic() - start_time:.1f} s", flush=True)
    dist.destroy_process_group()


def start(rank, store):
    """Forks, so that PyTorch is imported once. That is safe as long as CUDA has not started."""
    if pid := os.fork():
        return pid
    try:
        run(rank, store)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main():
    with tempfile.TemporaryDirectory() as folder:
        running = {start(rank, f"file://{folder}/store") for rank in range(RANKS)}
        while running:
            pid, status = os.wait()
            running.remove(pid)
            if status:
                for pid in running:
                    os.kill(pid, signal.SIGKILL)
                raise SystemExit(f"a rank ended with status {os.waitstatus_to_exitcode(status)}")
    print("all checks passed")


main()
