"""The Hugging Face Trainer's step, total and logs, and the loss that its logs may hide.

With `logging_nan_inf_filter`, which is the default, it logs an average of earlier losses in place
of one that is not finite. So the loss that `training_step` returns is tested too.
"""

import contextlib
import functools
from collections.abc import Callable
from numbers import Real
from types import ModuleType
from typing import Any

from rankwise.metrics.tensors import ScalarReader
from rankwise.probe.exits import with_hook
from rankwise.probe.scalars import Origin
from rankwise.probe.steps import STEPS
from rankwise.resume.frameworks.hooks import Hooks


def hook_into(module: ModuleType) -> None:
    handler, train = module.CallbackHandler, module.Trainer.train
    handler.on_step_end = with_hook(handler.on_step_end, _note_step)
    handler.on_log = with_hook(handler.on_log, _note_logs)

    @functools.wraps(train)
    def watched_train(self: Any, *args: Any, **options: Any) -> Any:
        with Hooks() as hooks:
            with contextlib.suppress(Exception):
                hook = functools.partial(_test_loss, self, ScalarReader(Origin.STEP))
                hooks.wrap(self, "training_step", hook)
            return train(self, *args, **options)

    module.Trainer.train = watched_train


def _note_step(handler: Any, args: Any, state: Any, *_: Any, **__: Any) -> None:
    STEPS.follow(int(state.global_step), state.max_steps)


def _note_logs(handler: Any, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
    for name, value in logs.items():
        if isinstance(value, Real):
            STEPS.scalars.note(Origin.FRAMEWORK, name, float(value), int(state.global_step))


def _test_loss(
    trainer: Any, reader: ScalarReader, real: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    loss = real(*args, **options)
    with contextlib.suppress(Exception):
        reader.read({"loss": loss}, int(trainer.state.global_step) + 1)
    return loss
