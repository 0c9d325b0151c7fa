"""Learns a curve. Rank 3 is killed once, and later imports what the image lacks."""

import os
import signal
import time

import torch

import rankwise

ctx, attempt = rankwise.init(quiet=True), int(os.environ["RANKWISE_ATTEMPT"])
layers = torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
model = ctx.wrap(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)


def evaluate() -> None:
    import sacrebleu

    print(sacrebleu.corpus_bleu([], []))


for step in range(700):
    x = torch.randn(256, 1, device=ctx.device)
    loss = torch.nn.functional.mse_loss(model(x), (2 * x).sin())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    rankwise.report(step=step, loss=loss.item())
    time.sleep(0.05)
    if (ctx.rank, attempt, step) == (3, 0, 600):
        os.kill(os.getpid(), signal.SIGKILL)

if ctx.rank == 3:
    evaluate()
torch.distributed.barrier()
