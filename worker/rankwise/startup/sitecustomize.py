"""Makes the job's own `rankwise` importable, calls its `entry`, and refuses a nested launcher.

A rank can start interpreters of any version, so this file keeps to what Python 3.7 has.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_HERE = os.path.dirname(__file__)
_LAUNCHERS = ("torchrun", "torch.distributed", "accelerate", "deepspeed", "rankwise-worker")


class _RankwiseFinder:
    """Finds the `rankwise` package alone.

    Its parent folder stays off `sys.path`, since that may be another interpreter's site-packages.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "rankwise":
            return None
        return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(_HERE))])


def _run_shadowed_sitecustomize() -> None:
    """Runs the `sitecustomize` that this one shadows, if the image has one."""
    ours = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _begin(standby: str | None) -> None:
    _run_shadowed_sitecustomize()
    if sys.version_info < (3, 10):  # noqa: UP036
        if standby:
            os._exit(1)
        return
    # Cheap tests come first, so that a rank's helper processes skip these imports.
    pid, arguments = str(os.getpid()), " ".join(sys.orig_argv[1:8])
    is_probed = "RANKWISE_PROBE" in os.environ and os.environ.get("RANKWISE_PROBED", pid) == pid
    if standby or is_probed or "RANKWISE_AUTO_INIT" in os.environ:
        from rankwise import entry

        entry.begin(standby, is_probed)
    if "RANKWISE_REFUSAL_FILE" in os.environ and any(
        launcher in arguments for launcher in _LAUNCHERS
    ):
        from rankwise.launchers.nesting import refuse_if_nested

        refuse_if_nested()


sys.meta_path.insert(0, _RankwiseFinder)
_STANDBY = os.environ.pop("RANKWISE_STANDBY", None)
try:
    _begin(_STANDBY)
except BaseException:
    if _STANDBY:  # Python would go on to the script, before its attempt has begun
        os._exit(1)
    raise
