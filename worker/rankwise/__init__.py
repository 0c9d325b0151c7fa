"""Rankwise's library: the right device and process group for this rank, under any launcher."""

from rankwise.library.pytorch import Context, init
from rankwise.library.topology import SetupError

__all__ = ["Context", "SetupError", "init"]
__version__ = "0.1.0"
