"""Fits a line with DDP."""

import torch

import rankwise

ctx = rankwise.init(quiet=True)
torch.manual_seed(ctx.rank)
model = ctx.wrap(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(51):
    x = torch.randn(32, 1, device=ctx.device)
    loss = torch.nn.functional.mse_loss(model(x), 3 * x + 1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step} loss {loss.item():.4f}")

torch.distributed.destroy_process_group()
