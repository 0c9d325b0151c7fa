"""Fits a line with plain DDP and saves checkpoints. Rank 3 crashes once, on purpose."""

import os
from pathlib import Path

import torch
import torch.distributed as dist

CHECKPOINT = Path("checkpoint.pt")

dist.init_process_group("gloo")
rank = dist.get_rank()
is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
torch.manual_seed(rank)

# Only rank 0 reads and writes the checkpoint. DDP copies its weights to the other ranks.
net, first_step = torch.nn.Linear(1, 1), torch.tensor(0)
if rank == 0 and not is_first_attempt and CHECKPOINT.exists():
    weights, first_step = torch.load(CHECKPOINT)
    net.load_state_dict(weights)
    print(f"resuming at step {first_step}")
dist.broadcast(first_step, src=0)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

for step in range(int(first_step), 51):
    if rank == 3 and step == 25 and is_first_attempt:
        raise ValueError("bad batch")
    x = torch.randn(32, 1)
    loss = torch.nn.functional.mse_loss(model(x), 3 * x + 1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 10 == 0:
        print(f"step {step} loss {loss.item():.4f}")
        torch.save((net.state_dict(), torch.tensor(step + 1)), CHECKPOINT)

dist.destroy_process_group()
