"""Notices an optimizer's step inside `torch.compile`, without changing what is compiled.

Dynamo traces an optimizer's hooks once, and does not call them afterwards. A counter in a hook
would be guarded on, and so recompile every step. A call that it cannot trace would break the graph.
But it repeats an assignment after every run of the graph, with no guard. So the hook assigns the
optimizer to a variable, and the placeholder that this displaces reports the step as it is freed.
"""

import sys
from collections.abc import Callable

# A global, since Dynamo would hold on to the former value of an attribute, which then is not freed.
_stepped: object = None


def watch(on_step: Callable[[object], None]) -> None:
    """Has `on_step` called with the optimizer after each run of code that `note_step` is in."""
    global _stepped

    def report() -> None:
        global _stepped
        optimizer, _stepped = _stepped, _Placeholder(uncompiled_report)
        if not _is_inside_another_step():
            on_step(optimizer)

    uncompiled_report = sys.modules["torch._compile"]._disable_dynamo(report)
    _stepped = _Placeholder(uncompiled_report)


def note_step(optimizer: object) -> None:
    """Only for Dynamo to trace."""
    global _stepped
    _stepped = optimizer


class _Placeholder:
    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report

    def __del__(self) -> None:
        if hasattr(_stepped, "param_groups"):  # or it is not an optimizer that has displaced it
            self._report()


def _is_inside_another_step() -> bool:
    """PyTorch wraps each optimizer's `step` in a function, whose compiled form keeps its name."""
    file, wrappers = sys.modules["torch.optim.optimizer"].__file__, 0
    frame = sys._getframe().f_back
    while frame:
        wrappers += frame.f_code.co_name == "wrapper" and frame.f_code.co_filename == file
        frame = frame.f_back
    return wrappers > 1
