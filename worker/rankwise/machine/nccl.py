"""NCCL settings that this machine needs, without overriding anybody's own."""

import contextlib
import os
import pwd
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rankwise.machine.gpus import Gpu

SYSTEM_FILES = ("/etc/nccl.conf", "/etc/rccl.conf")
_FIXED_DRIVER = (550, 40, 7)


def configured(env: Mapping[str, str]) -> dict[str, str]:
    """The settings in NCCL's own files, which any variable of ours would hide."""
    own = [env["NCCL_CONF_FILE"]] if env.get("NCCL_CONF_FILE") else []
    with contextlib.suppress(KeyError):  # NCCL asks the user database, not HOME
        own = own or [f"{pwd.getpwuid(os.getuid()).pw_dir}/.nccl.conf"]
    settings: dict[str, str] = {}
    for file in (*SYSTEM_FILES, *own):
        with contextlib.suppress(OSError):
            text = Path(file).read_text(errors="replace")
            settings.update(re.findall(r"^(\w+)=(.*?)\r?$", text, re.MULTILINE))
    return settings


def broken_peer_to_peer(gpus: Sequence[Gpu]) -> str | None:
    """Why these GPUs must do without peer-to-peer and InfiniBand, if they must.

    This is Accelerate's test, to the letter, because Accelerate raises whenever it holds. So it
    counts hidden GPUs, and takes a Quadro RTX 4000 for one of the RTX 40 series.
    """
    affected = [gpu for gpu in gpus if "RTX 40" in gpu.name]
    if len(gpus) < 2 or not affected:
        return None
    version = tuple(map(int, re.findall(r"\d+", gpus[0].driver)))
    if not version or version >= _FIXED_DRIVER:
        return None
    return f"{affected[0].name} on driver {gpus[0].driver}, which is older than 550.40.07"


def without_peer_to_peer(env: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to `env` to turn peer-to-peer and InfiniBand off.

    Accelerate requires both to be set, so a value from NCCL's files is copied and not left out.
    """
    files = configured(env)
    names = ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")
    return {name: files.get(name, "1") for name in names if name not in env}


def explain(settings: Mapping[str, str], reason: str) -> str:
    """The log line that says which variables were set, and why."""
    assignments = " and ".join(f"{name}={value}" for name, value in settings.items())
    return f"setting {assignments} because of {reason}"
