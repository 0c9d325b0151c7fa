"""NVIDIA GPUs, as `nvidia-smi` lists them and as CUDA will number them."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Without persistence mode, a healthy machine with eight GPUs can take several seconds.
TIMEOUT_SECONDS = 15.0
VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

_FIELDS = "index,uuid,name,driver_version,ecc.errors.uncorrected.volatile.total,mig.mode.current"
_GKE_FOLDER = "/usr/local/nvidia/bin"
# These prove that a GPU is not there. Any other complaint may be nvidia-smi's own trouble.
_ABSENCE = re.compile(
    "No devices were found|Unable to determine the device handle|GPU is lost|GPU requires reset"
    "|couldn't communicate with the NVIDIA driver"
)


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    driver: str
    memory_errors: int = 0  # uncorrected, since the driver was loaded
    is_partitioned: bool = False  # by MIG

    def __str__(self) -> str:
        return f"{self.name}, {self.uuid}"


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] | None = None  # None if there is no telling
    complaint: str | None = None  # None if all is well, or there is no nvidia-smi

    @property
    def is_countable(self) -> bool:
        return self.gpus is not None and not any(gpu.is_partitioned for gpu in self.gpus)


def take_inventory(env: Mapping[str, str], timeout: float = TIMEOUT_SECONDS) -> Inventory:
    program = shutil.which("nvidia-smi", path=env.get("PATH", "") + os.pathsep + _GKE_FOLDER)
    if not program:
        return Inventory()
    try:
        process = subprocess.Popen(
            [program, f"--query-gpu={_FIELDS}", "--format=csv,noheader"],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        return Inventory(complaint=f"it cannot be run: {error.strerror}")
    try:
        return parse_inventory(process.communicate(timeout=timeout)[0])
    except subprocess.TimeoutExpired:
        process.kill()  # and no waiting: stuck in the driver, it may never die
        return Inventory(complaint=f"it gave no answer within {timeout:g} s")


def parse_inventory(output: str) -> Inventory:
    gpus, others = [], []
    for line in filter(str.strip, output.splitlines()):
        match [field.strip() for field in line.split(",")]:
            case [index, uuid, name, driver, errors, mig] if (
                index.isdecimal() and uuid[:1] != "[" and not _ABSENCE.search(line)
            ):
                count = int(errors) if errors.isdecimal() else 0
                gpus.append(Gpu(int(index), uuid, name, driver, count, mig == "Enabled"))
            case _:
                others.append(line.strip())
    complaint = " ".join(others) or None
    if gpus or _ABSENCE.search(output):
        return Inventory(tuple(gpus), complaint)
    return Inventory(complaint=complaint or "it printed nothing")


def visible(gpus: Sequence[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    """In CUDA's order, if that is the bus's: among unlike cards CUDA puts the fastest first."""
    if "CUDA_VISIBLE_DEVICES" not in env:
        return list(gpus)
    found: list[Gpu] = []
    for entry in map(str.strip, env["CUDA_VISIBLE_DEVICES"].split(",")):
        matches = [gpu for gpu in gpus if _is_named(gpu, entry)]
        if len(matches) != 1:
            break  # a bad entry ends the list
        if matches[0] in found:
            return []
        found += matches
    return found


def _is_named(gpu: Gpu, entry: str) -> bool:
    if entry.isdecimal():
        return gpu.index == int(entry)
    return entry.startswith("GPU-") and gpu.uuid.startswith(entry)
