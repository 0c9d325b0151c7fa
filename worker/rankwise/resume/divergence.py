"""Tells whether a state has gone bad, from the state itself.

A loss may be logged many steps after it turned NaN, or never. But the step that has such a loss
either makes the weights NaN, or is skipped, as by a gradient scaler. After a skipped step the
weights may be good, or may be the very cause of the NaN, so such a state is only in doubt.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rankwise.probe.steps import STEPS
from rankwise.protocol.progress import is_training_loss
from rankwise.resume.contents import Contents

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLED_TENSORS = 16
_MAX_DEPTH = 3  # at which a state holds that of an optimizer or a gradient scaler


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
            element = _middle(weight)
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


def is_in_doubt(contents: Contents) -> bool:
    """Whether this rank's loss is not finite, its last step was skipped, or its state has a NaN.

    Each can be so in a healthy job. Infinities are not looked for, since masks are full of them.
    """
    if any(is_training_loss(one.name) for one in STEPS.scalars.not_finite(0)):
        return True
    if any(map(_has_skipped_step, _mappings_in(contents.tree(), _MAX_DEPTH))):
        return True
    # The maximum is NaN if any element is, and takes no memory to find.
    return any(bool(one.detach().max().isnan()) for one in contents.tensors if _can_test(one))


def have_nans(weights: Iterable[Any]) -> bool:
    """Tests one element of each tensor, so that little is read of a file that is mapped."""
    import torch

    tensors = (one for one in weights if torch.is_tensor(one) and _can_test(one))
    return any(math.isnan(_middle(one).item()) for one in tensors)


def _has_skipped_step(state: Mapping[Any, Any]) -> bool:
    """A scaler counts the steps since one was skipped. Only it knows that of a fused optimizer."""
    is_of_optimizer = "param_groups" in state
    return state.get("_growth_tracker") == 0 or (is_of_optimizer and STEPS.has_skipped_update)


def _mappings_in(value: Any, depth: int) -> Iterator[Mapping[Any, Any]]:
    if isinstance(value, dict):
        yield value
    if depth and isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _mappings_in(inner, depth - 1)


def _middle(tensor: Tensor) -> Tensor:
    return tensor[tuple(size // 2 for size in tensor.shape)]


def _can_test(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0
