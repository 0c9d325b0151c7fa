"""Offers a pod's shells the variables that its ranks start from, which include secrets."""

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

LINK = "environment"  # in the agent's home


def publish(home: Path, variables: Mapping[str, str], is_prepared: bool) -> None:
    """Keeps the variables in a nameless file in memory, and links to this process's descriptor.

    So they are on no disk, only this user can read them, and they go when the agent does.
    """
    with contextlib.suppress(OSError):  # a shell is no reason to fail a job
        with tempfile.TemporaryFile("w", dir="/dev/shm") as file:
            json.dump({"variables": dict(variables), "is_prepared": is_prepared}, file)
            descriptor = os.dup(file.fileno())
        new = home / f"{LINK}.new"
        new.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
        new.replace(home / LINK)
