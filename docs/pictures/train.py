"""Learns a curve. Rank 3 is killed, reads slowly for a while, and imports what the image lacks."""

import os
import signal
import time
from collections.abc import Iterator

import torch

import rankwise

ctx, attempt = rankwise.init(quiet=True), int(os.environ["RANKWISE_ATTEMPT"])
layers = torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
model = ctx.wrap(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
state = rankwise.keep(model=model, optimizer=optimizer)


class Points(torch.utils.data.IterableDataset):
    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            time.sleep(0.08 if ctx.rank == 3 and 400 < state.step < 650 else 0.004)
            yield torch.randn(256, 1)


def evaluate() -> None:
    import sacrebleu

    print(sacrebleu.corpus_bleu([], []))


loader = torch.utils.data.DataLoader(Points(), batch_size=None)
for step, batch in zip(state.steps(900), loader, strict=False):
    x = batch.to(ctx.device)
    loss = torch.nn.functional.mse_loss(model(x), (2 * x).sin())
    time.sleep(0.05)  # as if the model were a large one
    if (ctx.rank, attempt, step) == (3, 0, 300):
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    state.commit()
    rankwise.report(loss=loss.item())

if ctx.rank == 3:
    evaluate()
torch.distributed.barrier()
