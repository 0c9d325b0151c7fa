"""The script that `step_time.py` measures. It steps for ever, and logs when each step began.

As with a GPU, most of a step is a wait that leaves the CPU free. The rest is the host's work on a
model so small that this is mostly Python. The two never overlap, so any delay to the host shows.
It has a DataLoader, DDP and a collective of its own, since the probe times the waits in each.
Rank 0 also writes its loss to TensorBoard, where the probe picks it up.
"""

import itertools
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.tensorboard import SummaryWriter

DEVICE_SECONDS = 0.04
log, control = map(Path, sys.argv[1:3])
added_share = float(sys.argv[3])  # of each step, for as long as the file `control` exists
snapshot_log = sys.argv[4:]  # with it, the script takes snapshots

dist.init_process_group("gloo")
layers = [layer for _ in range(8) for layer in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
samples = torch.utils.data.TensorDataset(torch.randn(4096, 64), torch.randn(4096, 64))
loader = torch.utils.data.DataLoader(samples, batch_size=16)
batches = itertools.chain.from_iterable(itertools.repeat(loader))
board = SummaryWriter(log.with_name("board")) if dist.get_rank() == 0 else None
state = None
if snapshot_log:
    from snapshots_job import SnapshotCounter

    import rankwise

    counter = SnapshotCounter(Path(snapshot_log[0]) if dist.get_rank() == 0 else None)
    state = rankwise.keep(model=model, optimizer=optimizer, counter=counter)
with log.open("a", buffering=1) as starts:
    while True:
        start = time.monotonic()
        if dist.get_rank() == 0:
            print(start, file=starts)
        optimizer.zero_grad()
        inputs, targets = next(batches)
        loss = (model(inputs) - targets).square().mean()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())
        if board:
            board.add_scalar("loss", loss.item())
        time.sleep(DEVICE_SECONDS)
        if state:
            state.commit()
        if control.exists():
            end = start + (time.monotonic() - start) * (1 + added_share)
            while time.monotonic() < end:
                pass
