"""Logs to Weights & Biases. The run's ID comes from WANDB_RUN_ID."""

import wandb
from model import build, take_step

import rankwise

ctx = rankwise.init()
model, optimizer = build(ctx, lr=0.1)
state = rankwise.keep(model=model, optimizer=optimizer)
if ctx.is_main:
    run = wandb.init(project="lines")
    run.define_metric("loss", step_metric="step")
for step in range(state.step, 100):
    loss = take_step(ctx, model, optimizer)
    if ctx.is_main:
        run.log({"step": step, "loss": loss})
    state.commit()
if ctx.is_main:
    run.finish()
