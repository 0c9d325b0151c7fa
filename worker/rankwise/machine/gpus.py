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
# These messages prove that a GPU is missing. Any other error may be a fault of nvidia-smi itself.
_MISSING_GPU = re.compile(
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
    """What nvidia-smi reported: the GPUs that it listed, and any other text that it printed."""

    gpus: tuple[Gpu, ...] | None = None  # None if unknown
    error_text: str | None = None  # None if all is well, or there is no nvidia-smi

    @property
    def is_countable(self) -> bool:
        """Whether the list says how many devices CUDA will see, which it does not with MIG."""
        return self.gpus is not None and not any(gpu.is_partitioned for gpu in self.gpus)


def take_inventory(env: Mapping[str, str], timeout: float = TIMEOUT_SECONDS) -> Inventory:
    """Runs nvidia-smi. If that is missing, fails or hangs, the inventory says so."""
    try:
        process = start_query(_FIELDS, "csv,noheader", env)
    except OSError as error:
        return Inventory(error_text=f"it cannot be run: {error.strerror}")
    if not process:
        return Inventory()
    try:
        return parse_inventory(process.communicate(timeout=timeout)[0])
    except subprocess.TimeoutExpired:
        process.kill()  # without waiting: if it is stuck in the driver, it may never die
        return Inventory(error_text=f"it gave no answer within {timeout:g} s")


def start_query(fields: str, form: str, env: Mapping[str, str]) -> "subprocess.Popen[str] | None":
    """Starts nvidia-smi, if there is one, with a query of all GPUs."""
    program = shutil.which("nvidia-smi", path=env.get("PATH", "") + os.pathsep + _GKE_FOLDER)
    if not program:
        return None
    return subprocess.Popen(
        [program, f"--query-gpu={fields}", f"--format={form}"],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )


def parse_inventory(output: str) -> Inventory:
    gpus, others = [], []
    for line in filter(str.strip, output.splitlines()):
        match [field.strip() for field in line.split(",")]:
            case [index, uuid, name, driver, errors, mig] if (
                index.isdecimal() and uuid[:1] != "[" and not _MISSING_GPU.search(line)
            ):
                count = int(errors) if errors.isdecimal() else 0
                gpus.append(Gpu(int(index), uuid, name, driver, count, mig == "Enabled"))
            case _:
                others.append(line.strip())
    error_text = " ".join(others) or None
    if gpus or _MISSING_GPU.search(output):
        return Inventory(tuple(gpus), error_text)
    return Inventory(error_text=error_text or "it printed nothing")


def visible(gpus: Sequence[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES selects, in its order.

    This assumes that CUDA numbers them in bus order. Among different models it puts the fastest
    first.
    """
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
