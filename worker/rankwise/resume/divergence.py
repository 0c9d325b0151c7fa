"""Tells whether a state has gone bad, from the state itself.

A loss may be logged many steps after it turned NaN, or never. But the step that has such a loss
either makes the weights NaN, or is skipped, as by a gradient scaler, and leaves them as they were.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from rankwise.probe.steps import STEPS
from rankwise.protocol.progress import is_training_loss

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLED_TENSORS = 16


class WeightSample:
    """One element from each of a few trainable parameters.

    From a GPU they are copied on the script's stream, and must not be read until that has got here.
    """

    def __init__(self, tensors: Sequence[Tensor], trainable: Collection[int]) -> None:
        """`trainable` has the addresses of those among the state's tensors."""
        import torch

        weights = [one for one in tensors if one.data_ptr() in trainable and _can_test(one)]
        count, self._elements = min(len(weights), _SAMPLED_TENSORS), []
        self._streams = set()
        for index in range(count):
            weight = weights[index * len(weights) // count].detach()
            element = weight[tuple(size // 2 for size in weight.shape)]
            if weight.is_cuda:
                with torch.cuda.device(weight.device):
                    self._streams.add(torch.cuda.current_stream())
                    element = element.to("cpu", non_blocking=True)
            else:
                element = element.clone()  # it may be read after the next step
            self._elements.append(element)

    def wait(self) -> None:
        for stream in self._streams:
            stream.synchronize()

    @property
    def has_diverged(self) -> bool:
        """Whether most are not finite. A healthy model may have a few such, and never use them."""
        values = [element.item() for element in self._elements]
        return 2 * sum(not math.isfinite(value) for value in values) > len(values)


def is_in_doubt(tensors: Sequence[Tensor]) -> bool:
    """Whether this rank's loss is not finite, or its state has a NaN anywhere.

    Both can be so in a healthy job. Infinities are not looked for, since masks are full of them.
    """
    if any(is_training_loss(one.name) for one in STEPS.scalars.not_finite(0)):
        return True
    # The maximum is NaN if any element is, and takes no memory to find.
    return any(bool(one.detach().max().isnan()) for one in tensors if _can_test(one))


def _can_test(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0
