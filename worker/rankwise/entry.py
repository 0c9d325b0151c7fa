"""What happens in a rank's interpreter, or in one that a rank starts, before its script runs."""

import contextlib
import os
import sys
from typing import TYPE_CHECKING

from rankwise import startup
from rankwise.library import autoinit
from rankwise.library.imports import after_import

if TYPE_CHECKING:
    from rankwise.probe.main import Probe
    from rankwise.warm.gate import Gate

# Programs in Python whose child is the script.
_WRAPPERS = ("conda", "mamba", "hatch", "pdm", "pipenv", "poetry", "tox")


def begin(standby: str | None, is_probed: bool) -> None:
    probe = _install_probe() if standby or is_probed else None
    gate = _stand_by(standby) if standby else None
    if startup.AUTO_INIT in os.environ:
        autoinit.arm(gate.after_import if gate else after_import)
    if probe:
        with contextlib.suppress(Exception):
            _start_probe(probe, gate)
    if gate:
        gate.open()


def _install_probe() -> "Probe | None":
    if not any(os.path.basename(word) in _WRAPPERS for word in sys.orig_argv[1:2]):
        with contextlib.suppress(Exception):
            from rankwise.probe.main import Probe

            return Probe()
    return None


def _stand_by(connection: str) -> "Gate":
    from rankwise.warm.standby import Standby

    if connection == startup.REHEARSAL:
        os._exit(startup.REHEARSED)
    return Standby(int(connection)).wait()


def _start_probe(probe: "Probe", gate: "Gate | None") -> None:
    if gate:
        probe.before_meeting = gate.before_meeting
    probe.start(*os.environ[startup.PROBE].split(":"))
    if os.environ.get(startup.RECORD) == str(os.getppid()):
        from rankwise.warm.recording import Recording

        probe.recipe = Recording(gate.imports if gate else ()).finish
