"""Trains at a given learning rate, and reports its loss to the job's status."""

import argparse

from model import build, take_step

import rankwise

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
args = parser.parse_args()

ctx = rankwise.init()
model, optimizer = build(ctx, args.lr)
state = rankwise.keep(model=model, optimizer=optimizer)
for step in range(state.step, 100):
    loss = take_step(ctx, model, optimizer)
    rankwise.report(step=step, loss=loss)
    state.commit()
