"""Lightning's global step and total, what a module gives to `self.log`, and each step's loss."""

import contextlib
import functools
import sys
from types import ModuleType
from typing import Any

from rankwise.metrics.tensors import ScalarReader
from rankwise.probe.exits import with_hook
from rankwise.probe.scalars import Origin
from rankwise.probe.steps import STEPS

_LOGGED, _LOSS = ScalarReader(Origin.FRAMEWORK), ScalarReader(Origin.STEP)


def hook_into(module: ModuleType) -> None:
    package = module.__name__.removesuffix(".trainer.trainer")
    epoch = sys.modules[f"{package}.loops.training_epoch_loop"]._TrainingEpochLoop
    epoch.on_advance_end = with_hook(epoch.on_advance_end, _after_batch)
    optimization = sys.modules[f"{package}.loops.optimization.automatic"]._AutomaticOptimization
    _after(optimization, "run", _test_loss)
    # That moves the last values to the CPU.
    _after(module._LoggerConnector, "teardown", _after_teardown)


def _after(owner: Any, name: str, hook: Any) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def hooked(self: Any, *args: Any, **options: Any) -> Any:
        result = real(self, *args, **options)
        with contextlib.suppress(Exception):
            hook(self.trainer, result)
        return result

    setattr(owner, name, hooked)


def _after_batch(loop: Any, *_: Any, **__: Any) -> None:
    trainer = loop.trainer
    if step := int(trainer.global_step):
        STEPS.follow(step, _total_steps(trainer))
    _LOGGED.read(_logged(trainer), step)


def _test_loss(trainer: Any, output: Any) -> None:
    _LOSS.read({"loss": output.get("loss")}, int(trainer.global_step))


def _after_teardown(trainer: Any, _: None) -> None:
    _LOGGED.read(_logged(trainer), int(trainer.global_step), is_last=True)


def _logged(trainer: Any) -> Any:
    """Not the public `callback_metrics`, which may compute metrics and so start a collective."""
    return trainer._logger_connector._callback_metrics


def _total_steps(trainer: Any) -> Any:
    """With manual optimization, nobody knows how many steps each batch takes."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return trainer.estimated_stepping_batches if is_automatic else trainer.max_steps
