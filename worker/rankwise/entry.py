"""What happens in a rank's interpreter, or in one that a rank starts, before its script runs."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rankwise import metrics, saves, startup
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
    is_recorded = os.environ.get(startup.RECORD) == str(os.getppid())
    if is_probed and not standby and startup.LAUNCHER in os.environ:
        is_recorded |= _begin_below_launcher()
    probe = _install_probe() if standby or is_probed else None
    if probe:
        saves.install()
        metrics.install()
        if startup.CHECKPOINT in os.environ:
            from rankwise.resume import frameworks

            frameworks.install()
    import_check = _wait_as_standby(standby) if standby else None
    if probe:
        saves.begin_attempt()
    if startup.AUTO_INIT in os.environ:
        autoinit.install(import_check.after_import if import_check else after_import)
    if probe:
        with contextlib.suppress(Exception):
            _start_probe(probe, import_check, is_recorded)
    if import_check:
        import_check.install()


def _begin_below_launcher() -> bool:
    """Under `launch: PerNode`, hooks into a launcher, or has a standby run in place of a rank.

    Returns whether this is a rank whose imports the agent wants recorded.
    """
    if not startup.is_rank():
        _hook_into_torchrun()
    elif startup.PROXY in os.environ and not _is_wrapper():
        from rankwise.warm.proxy import offer_to_standby

        return offer_to_standby(os.environ[startup.PROXY])
    return False


def _hook_into_torchrun() -> None:
    from rankwise.launchers import rendezvous, stopping

    job = rendezvous.LauncherSettings.loads(os.environ[startup.LAUNCHER])
    for module, hook in {
        "torch.distributed.launcher.api": rendezvous.hook_into,
        "torch.distributed.elastic.multiprocessing.api": stopping.hook_into,
    }.items():
        after_import(module, functools.partial(_if_possible, hook, job))


def _if_possible(hook: Callable[[Any, Any], None], job: object, module: ModuleType) -> None:
    with contextlib.suppress(AttributeError):  # a PyTorch whose insides differ is left as it is
        hook(module, job)


def _is_wrapper() -> bool:
    return any(os.path.basename(word) in _WRAPPERS for word in sys.orig_argv[1:2])


def _install_probe() -> "Probe | None":
    if not _is_wrapper():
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


def _start_probe(probe: "Probe", import_check: "ImportCheck | None", is_recorded: bool) -> None:
    if import_check:
        probe.before_rendezvous = import_check.before_rendezvous
    probe.start(*os.environ[startup.PROBE].split(":"))
    if is_recorded:
        from rankwise.warm.recording import ImportRecorder

        probe.import_record = ImportRecorder(import_check.imports if import_check else ()).finish
