"""Writes one TensorBoard curve, however often it is restarted."""

import os

from model import build, take_step
from torch.utils.tensorboard import SummaryWriter

import rankwise

ctx = rankwise.init()
model, optimizer = build(ctx, lr=0.1)
state = rankwise.keep(model=model, optimizer=optimizer)
if ctx.is_main:
    folder = os.path.join(os.environ["RANKWISE_OUTPUT_DIR"], "tensorboard")
    writer = SummaryWriter(folder, purge_step=state.step, flush_secs=10)
for step in range(state.step, 100):
    loss = take_step(ctx, model, optimizer)
    if ctx.is_main:
        writer.add_scalar("loss", loss, step)
    state.commit()
if ctx.is_main:
    writer.close()
