"""Ways to train, whose steps take a known time on Gloo and on the GPU stand-in. It runs in a rank.

On Gloo a layer sleeps. On the stand-in it queues multiplications, so the CPU runs ahead of them.
"""

import itertools
import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANK, BACKEND = int(os.environ["RANK"]), os.environ["BACKEND"]
DEVICE = torch.device("cpu" if BACKEND == "gloo" else f"cuda:{os.environ['LOCAL_RANK']}")
MATMUL_SECONDS = 0.01
os.environ["GPUSIM_MATMUL_MS"] = str(1000 * MATMUL_SECONDS)
torch.backends.cudnn.enabled = False
if BACKEND == "nccl":
    torch.cuda.set_device(DEVICE)
dist.init_process_group(BACKEND)
SQUARE = torch.ones(4, 4, device=DEVICE)


@torch.compiler.disable
def compute(seconds):
    if BACKEND == "gloo":
        time.sleep(seconds)
    else:
        for _ in range(round(seconds / MATMUL_SECONDS)):
            SQUARE @ SQUARE


class Model(torch.nn.Module):
    """It has a buffer if asked, which DDP broadcasts before each forward pass."""

    def __init__(self, has_buffer=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4, device=DEVICE))
        self.register_buffer("count", torch.ones(4, device=DEVICE) if has_buffer else None)
        self.seconds = 0.0

    def forward(self, batch):
        self.take_time()
        return batch * self.weight

    @torch.compiler.disable
    def take_time(self):
        compute(self.seconds)


class Samples(torch.utils.data.IterableDataset):
    seconds = 0.0

    def __iter__(self):
        while True:
            time.sleep(self.seconds)
            yield torch.ones(4)


class Training:
    """`step` loads a batch, works for so long, and averages the gradients in the named way."""

    def __init__(self, way):
        self.way, self.samples = way, Samples()
        self.batches = iter(torch.utils.data.DataLoader(self.samples))
        self.layers = [Model(has_buffer=way == "buffers") for _ in range(2)]
        self.model = torch.nn.Sequential(*self.layers)
        if way == "fsdp":
            from torch.distributed.fsdp import fully_shard

            mesh = dist.device_mesh.init_device_mesh(DEVICE.type, (dist.get_world_size(),))
            for module in (*self.layers, self.model):
                fully_shard(module, mesh=mesh)
        elif way in ("ddp", "buffers"):
            self.model = DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.batch = torch.ones(4, device=DEVICE)

    def step(self, work, loader=0.0):
        self.samples.seconds = loader
        self.layers[0].seconds = work
        next(self.batches)
        self.optimizer.zero_grad()
        if self.way == "pipeline" and RANK > 0:
            dist.recv(self.batch, RANK - 1)
        self.model(self.batch).sum().backward()
        if self.way == "pipeline" and dist.get_world_size() > RANK + 1:
            dist.send(self.batch, RANK + 1)
        self.average()
        self.optimizer.step()

    def average(self):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        if self.way in ("plain", "pipeline"):
            for gradient in gradients:
                dist.all_reduce(gradient)
        elif self.way == "async":
            for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                work.wait()
        elif self.way == "functional":
            from torch.distributed import _functional_collectives as functional

            functional.wait_tensor(functional.all_reduce(gradients[0], "sum", dist.group.WORLD))

    def run(self, work, steps=None, loader=0.0):
        """`work` gives each step's seconds from its number."""
        for step in itertools.islice(itertools.count(), steps):
            self.step(work(step), loader)
            if BACKEND == "nccl" and step % 2:
                torch.cuda.synchronize()  # as reading the loss would
