"""Finds Rankwise's definitions without knowing their modules, which differ between releases."""

import functools
import importlib
import pkgutil


@functools.cache
def definitions(package):
    """The name and value of everything at the top level of a package's modules."""
    path = importlib.import_module(package).__path__
    modules = [found.name for found in pkgutil.walk_packages(path, f"{package}.")]
    return [pair for module in modules for pair in vars(importlib.import_module(module)).items()]


def find_class(package, *names):
    """The class in this package that has one of these names."""
    for name, value in definitions(package):
        if name in names and isinstance(value, type):
            return value
    raise LookupError(f"{package} has no class called {' or '.join(names)}; add its new name")
