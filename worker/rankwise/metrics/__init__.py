"""Inside a rank: picks up the step and the scalars of frameworks and experiment trackers.

`entry` calls `install`. A module here is imported only when the script imports its library.
"""

import contextlib
import functools
import importlib
from types import ModuleType

from rankwise.library.imports import after_import

# A library's module, and the module and function here that wrap it.
_HOOKS = {
    "transformers.trainer": ("trainer", "hook_into"),
    "lightning.pytorch.trainer.trainer": ("lightning", "hook_into"),
    "pytorch_lightning.trainer.trainer": ("lightning", "hook_into"),
    "torch.utils.tensorboard.writer": ("trackers", "hook_into_tensorboard"),
    "wandb.sdk.interface.interface_shared": ("trackers", "hook_into_wandb"),
}


def install() -> None:
    """Hooks each library once the script imports it. It must precede all imports."""
    for module, hook in _HOOKS.items():
        after_import(module, functools.partial(_hook, *hook))


def _hook(name: str, function: str, module: ModuleType) -> None:
    with contextlib.suppress(Exception):  # a version whose insides differ is left as it is
        getattr(importlib.import_module(f"{__name__}.{name}"), function)(module)
