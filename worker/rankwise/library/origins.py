"""Tells installed libraries, which a standby may import, from the user's own code."""

import contextlib
import functools
import glob
import json
import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec

_PACKAGES = re.compile(r"(.*/(?:site|dist)-packages)/([^/.]+)")
_STANDARD = os.path.dirname(os.__file__) + os.sep


def find(name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
    """The spec that an import would find, skipping Rankwise's own finders, which only observe."""
    for finder in sys.meta_path:
        is_ours = type(finder).__module__.startswith("rankwise.")
        if not is_ours and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
            return spec
    return None


def file_of(spec: ModuleSpec) -> str | None:
    """The module's file, a namespace package's first folder, or None for a built-in module."""
    return (
        spec.origin
        if spec.has_location
        else next(iter(spec.submodule_search_locations or ()), None)
    )


def is_installed(file: str | None) -> bool:
    """Whether the file is built in, in the standard library or in site-packages."""
    return file is None or file.startswith(_STANDARD) or bool(_PACKAGES.match(file))


def is_library(file: str | None) -> bool:
    """Whether the file is installed, and is not the user's project from `pip install .`."""
    match = _PACKAGES.match(file or "")
    return match[2] not in _installed_from_folders(match[1]) if match else is_installed(file)


@functools.cache
def _installed_from_folders(packages: str) -> frozenset[str]:
    """The top-level names in this site-packages that were installed from a local folder."""
    names: set[str] = set()
    for origin in glob.glob(f"{glob.escape(packages)}/*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError, ValueError):
            files = ("direct_url.json", "INSTALLER", "RECORD")
            source, installer, record = (_read(os.path.dirname(origin), name) for name in files)
            # conda builds everything from a folder.
            if "dir_info" in json.loads(source) and installer.strip() != "conda":
                names.update(re.findall(r"(?m)^\w+", record))
    return frozenset(names - {"torch"})


def _read(folder: str, name: str) -> str:
    with open(os.path.join(folder, name), encoding="utf-8") as file:
        return file.read()
