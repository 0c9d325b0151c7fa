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
_TOP_LEVEL = re.compile(r"(?m)^\w+")  # of each file in a RECORD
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


def is_standard(name: str) -> bool:
    """Whether the module is of the standard library, where the order of imports does not matter."""
    return name.partition(".")[0] in sys.stdlib_module_names


def is_installed(file: str | None) -> bool:
    """Whether the file is built in, in the standard library or in an installed package."""
    return file is None or file.startswith(_STANDARD) or bool(package_of(file))


def is_library(file: str | None) -> bool:
    """Whether the file is installed, and is not the user's project from `pip install .`."""
    if file and (package := package_of(file)):
        return package[1] not in _installed_from_folders(package[0])
    return is_installed(file)


def package_of(file: str) -> tuple[str, str] | None:
    """The folder into which the file was installed, and its top-level name there.

    `pip install --target` can fill any folder on `sys.path`, even one with the user's own files.
    Outside site-packages, only what an installer has recorded therefore counts.
    """
    if match := _PACKAGES.match(file):
        return match[1], match[2]
    if file.startswith(_STANDARD) or not os.path.isabs(file):
        return None
    file = os.path.normpath(file)
    for folder in [os.path.normpath(entry) for entry in sys.path if isinstance(entry, str)]:
        if file.startswith(folder + os.sep):
            name = re.split("[/.]", file[len(folder) + 1 :])[0]
            if name in _recorded_names(folder):
                return folder, name
    return None


@functools.cache
def _recorded_names(folder: str) -> frozenset[str]:
    """The top-level names that installers have put into this folder."""
    names: set[str] = set()
    for metadata in glob.glob(f"{glob.escape(folder)}/*.dist-info"):
        with contextlib.suppress(OSError, ValueError):
            names.update(_TOP_LEVEL.findall(_read(metadata, "RECORD")))
    return frozenset(names)


@functools.cache
def _installed_from_folders(packages: str) -> frozenset[str]:
    """The top-level names in this folder that were installed from a local folder."""
    names: set[str] = set()
    for origin in glob.glob(f"{glob.escape(packages)}/*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError, ValueError):
            files = ("direct_url.json", "INSTALLER", "RECORD")
            source, installer, record = (_read(os.path.dirname(origin), name) for name in files)
            # conda builds everything from a folder.
            if "dir_info" in json.loads(source) and installer.strip() != "conda":
                names.update(_TOP_LEVEL.findall(record))
    return frozenset(names - {"torch"})


def _read(folder: str, name: str) -> str:
    with open(os.path.join(folder, name), encoding="utf-8") as file:
        return file.read()
