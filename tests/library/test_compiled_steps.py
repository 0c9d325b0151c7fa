"""Counting steps inside `torch.compile`."""

import time

import pytest
import torch

from rankwise.splits.timer import StepTimer
from tests.library.test_steps import Subclass, optimizers, sgd, steps  # noqa: F401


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


def test_a_graph_break_in_a_hook_gets_none_of_our_code_compiled(steps):  # noqa: F811
    torch.compiler.reset()
    (timer := StepTimer(lambda: steps.counted_step, lambda: False)).hook_into(optimizers)
    model, counters = torch.nn.Linear(4, 4), torch._dynamo.utils.counters
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer.register_step_post_hook(torch.compiler.disable(lambda *_: None))
    step, frames = torch.compile(lambda: optimizer.step(), backend="eager"), []
    for _ in range(20):
        model(torch.ones(2, 4)).sum().backward()
        step()
        time.sleep(0.05)  # so that some steps are timed
        frames.append(counters["frames"]["total"])
    timer._finish_step()  # which takes its wrappers off PyTorch
    counters.clear()
    assert (steps.counted_step, frames[-1]) == (20, frames[3])
