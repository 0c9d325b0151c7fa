"""Makes the job's own `rankwise` importable, refuses a nested launcher, and starts the probe
and `autoInit`.

A rank can start interpreters of any version, so this file keeps to what Python 3.7 has.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_HERE = os.path.dirname(__file__)


class _RankwiseFinder:
    """Finds this one package. Its parent may be another interpreter's whole site-packages."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "rankwise":
            return None
        return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(_HERE))])


def _run_the_images_own() -> None:
    ours = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, _RankwiseFinder)
_run_the_images_own()
if sys.version_info >= (3, 10):  # noqa: UP036
    # A rough test first, to spare most interpreters the import.
    _START = " ".join(sys.orig_argv[1:8])
    _HINTS = ("torchrun", "torch.distributed", "accelerate", "deepspeed", "rankwise-worker")
    if "RANKWISE_REFUSAL_FILE" in os.environ and any(hint in _START for hint in _HINTS):
        from rankwise.launchers.nesting import refuse_if_nested

        refuse_if_nested()
    _PID = str(os.getpid())
    if "RANKWISE_PROBE" in os.environ and os.environ.get("RANKWISE_PROBED", _PID) == _PID:
        from rankwise.probe import main as probe

        probe.start()
    if "RANKWISE_AUTO_INIT" in os.environ:
        from rankwise.library import autoinit

        autoinit.arm()
