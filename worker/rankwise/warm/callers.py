"""Finds the lines of the user's own code that are making an import."""

import opcode
import os
import sys
from types import FrameType

from rankwise.library import origins
from rankwise.protocol.standby import SourceLine

_IMPORT_OPCODES = (opcode.opmap["IMPORT_NAME"], opcode.opmap["IMPORT_FROM"])


def of_current_import() -> tuple[SourceLine, ...]:
    """The user's frames on the stack, innermost first. A finder calls this.

    There are none for a lazy import, which a library makes inside one of its functions. Those that
    it makes to serve the user's `from library import name` are the user's.
    """
    callers: list[SourceLine] = []
    is_in_library = False
    frame: FrameType | None = sys._getframe()
    while frame:
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if file.startswith("<") or module.startswith(("importlib", "rankwise.warm.")):
            pass
        elif module.startswith("rankwise.") or origins.is_library(file):
            is_in_library = True
        elif callers or not is_in_library or frame.f_code.co_code[frame.f_lasti] in _IMPORT_OPCODES:
            callers.append(SourceLine(os.path.abspath(file), frame.f_lineno))
        else:
            return ()
        frame = frame.f_back
    return tuple(callers)
