"""Where a Trainer goes on, and for how long, once the number of its ranks has changed.

The Trainer's own rule divides the step by the new steps per epoch. A job that grows would then skip
whole epochs or end at once, and one that shrinks would take them again. Here it goes on at the same
sample of the same epoch.
"""

import math
from typing import Any, NamedTuple


class Values(NamedTuple):
    """What `Trainer.set_initial_training_values` returns."""

    epochs: int
    steps_per_epoch: int
    examples: int
    samples: int
    global_batch: int
    batches_per_epoch: int
    max_steps: int


def steps_into_epoch(steps: int, former_global_batch: int, values: Values) -> int:
    """So many of today's steps cover no more samples than `steps` did."""
    return steps * former_global_batch // values.global_batch


def replan(
    values: Values, arguments: Any, has_length: bool, step: int, epoch: int, steps: int
) -> Values:
    """The values for a run that has reached the global `step` at `steps` into `epoch`."""
    if not has_length:  # an epoch then ends with the data, or else after `steps_per_epoch`
        most = values.max_steps + max(steps - step, 0)
        batches = most * arguments.gradient_accumulation_steps
        return values._replace(steps_per_epoch=most, batches_per_epoch=batches)
    if arguments.max_steps > 0:
        epochs_left = math.ceil((values.max_steps - step + steps) / values.steps_per_epoch)
        return values._replace(epochs=epoch + max(epochs_left, 0))
    steps_left = values.max_steps - epoch * values.steps_per_epoch - steps
    return values._replace(max_steps=step + max(steps_left, 0))
