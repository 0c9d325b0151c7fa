"""With --stubborn, survivors ignore SIGTERM and go on running, so they get the whole grace."""

import signal
import sys
import time

import torch
import torch.distributed as dist
from marks import mark_step

is_stubborn = "--stubborn" in sys.argv
if is_stubborn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
dist.init_process_group("gloo")
layers = [layer for _ in range(4) for layer in (torch.nn.Linear(64, 64), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
try:
    while True:
        optimizer.zero_grad()
        model(torch.randn(32, 64)).square().mean().backward()
        optimizer.step()
        mark_step()
        time.sleep(0.05)  # the GPU's share of a step
except RuntimeError:
    time.sleep(3600 if is_stubborn else 0)
    raise
