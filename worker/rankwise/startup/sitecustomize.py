"""Makes the job's own `rankwise` importable in any interpreter, and arms `autoInit`.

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
if "RANKWISE_AUTO_INIT" in os.environ and sys.version_info >= (3, 10):
    from rankwise.library import autoinit

    autoinit.arm()
_run_the_images_own()
