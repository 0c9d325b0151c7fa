"""Counting steps inside `torch.compile`."""

import pytest
import torch

from tests.library.test_steps import Subclass, sgd, steps  # noqa: F401


class Unbroken(torch.optim.Optimizer):
    """Unlike PyTorch's own, it fits in one graph with its hooks."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(weight.grad)


@pytest.mark.parametrize("kinds", [[torch.optim.SGD] * 2, [Subclass], [Unbroken]])
def test_each_compiled_step_counts_once_and_nothing_is_compiled_again(steps, kinds):  # noqa: F811
    torch.compiler.reset()
    several = [sgd(kind) for kind in kinds]

    @torch.compile(backend="eager", fullgraph=kinds == [Unbroken])
    def step():
        several[0].step()
        if several[1:]:
            several[1].step()

    step()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(11):
            step()
    assert steps.progress().step == 12
    torch._dynamo.utils.counters.clear()  # other tests read them
