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
    from rankwise.warm.import_check import ImportCheck

# Python programs that start the script as a child. The probe belongs in that child.
_WRAPPERS = ("conda", "mamba", "hatch", "pdm", "pipenv", "poetry", "tox")


def begin(standby: str | None, is_probed: bool) -> None:
    """Installs the probe, waits if this is a standby, and sets up `autoInit`.

    `standby` is the value of RANKWISE_STANDBY. The script runs when this returns.
    """
    probe = _install_probe() if standby or is_probed else None
    import_check = _wait_as_standby(standby) if standby else None
    if startup.AUTO_INIT in os.environ:
        autoinit.install(import_check.after_import if import_check else after_import)
    if probe:
        with contextlib.suppress(Exception):
            _start_probe(probe, import_check)
    if import_check:
        import_check.install()


def _install_probe() -> "Probe | None":
    if not any(os.path.basename(word) in _WRAPPERS for word in sys.orig_argv[1:2]):
        with contextlib.suppress(Exception):
            from rankwise.probe.main import Probe

            return Probe()
    return None


def _wait_as_standby(connection: str) -> "ImportCheck":
    """Imports the script's libraries, and returns once the agent has released this standby."""
    from rankwise.warm.standby import Standby

    if connection == startup.DRY_RUN:
        os._exit(startup.DRY_RUN_EXIT_CODE)
    return Standby(int(connection)).wait()


def _start_probe(probe: "Probe", import_check: "ImportCheck | None") -> None:
    if import_check:
        probe.before_rendezvous = import_check.before_rendezvous
    probe.start(*os.environ[startup.PROBE].split(":"))
    if os.environ.get(startup.RECORD) == str(os.getppid()):
        from rankwise.warm.recording import ImportRecorder

        probe.import_record = ImportRecorder(import_check.imports if import_check else ()).finish
