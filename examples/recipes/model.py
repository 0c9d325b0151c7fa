"""A model that fits a line, for the other scripts in this folder."""

import torch


def build(ctx, lr):
    torch.manual_seed(ctx.rank)
    model = ctx.wrap(torch.nn.Linear(1, 1))
    return model, torch.optim.SGD(model.parameters(), lr=lr)


def take_step(ctx, model, optimizer):
    """Returns the loss."""
    x = torch.randn(32, 1, device=ctx.device)
    loss = torch.nn.functional.mse_loss(model(x), 3 * x + 1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
