"""The scalars that a script writes to TensorBoard or to Weights & Biases.

Each is read from the record that the library has made of it, so it has left the GPU by then.
"""

import json
import sys
from types import ModuleType
from typing import Any

from rankwise.probe.exits import with_hook
from rankwise.probe.scalars import Origin
from rankwise.probe.steps import STEPS

# The Trainer passes its logs on to trackers, with these prefixes in place of its own.
_TRAINER_PREFIXES = {"train": "", "eval": "eval_", "test": "test_"}
_MAX_JSON_CHARACTERS = 2000  # anything longer is a table, a histogram or the like


def hook_into_tensorboard(writer: ModuleType) -> None:
    writer.FileWriter.add_summary = with_hook(writer.FileWriter.add_summary, _note_summary)


def hook_into_wandb(shared: ModuleType) -> None:
    interface = shared.InterfaceShared
    interface._publish_partial_history = with_hook(interface._publish_partial_history, _note_row)


def _note_summary(writer: Any, summary: Any, *_: Any, **__: Any) -> None:
    # `add_scalars` gives all its series the same tag, and tells them apart only by their folders.
    caller = sys._getframe(2)
    series = f"/{caller.f_locals['tag']}" if caller.f_code.co_name == "add_scalars" else ""
    for value in summary.value:
        if value.HasField("simple_value"):
            _note(value.tag + series, value.simple_value)
        elif value.metadata.plugin_data.plugin_name == "scalars":
            _note(value.tag + series, [*value.tensor.float_val, *value.tensor.double_val][0])


def _note_row(interface: Any, row: Any) -> None:
    for item in row.item:
        if 0 < len(item.value_json) <= _MAX_JSON_CHARACTERS and not item.key.startswith("_"):
            _note_json(item.key, json.loads(item.value_json))


def _note_json(name: str, value: Any) -> None:
    if type(value) in (int, float):
        _note(name, float(value))
    elif isinstance(value, dict) and "_type" not in value:  # which marks an image or the like
        for key, inner in value.items():
            _note_json(f"{name}.{key}", inner)


def _note(name: str, value: float) -> None:
    prefix, _, rest = name.partition("/")
    is_repeated = prefix in _TRAINER_PREFIXES and STEPS.scalars.has(
        Origin.FRAMEWORK, _TRAINER_PREFIXES[prefix] + rest
    )
    if not is_repeated:
        STEPS.scalars.note(Origin.TRACKER, name, value, STEPS.step)
