"""What Rankwise expects of PyTorch, CUDA and NCCL, against the builds that are installed."""

import json
import mmap
from pathlib import Path

import pytest

from rankwise.diagnosis import hints
from rankwise.diagnosis.boilerplate import condense
from rankwise.launchers import torchrun
from rankwise.protocol.verdict import SecondaryFailure

ASK = """
import ctypes, json, re, torch
from torch.distributed.run import get_args_parser
maps = open("/proc/self/maps").read()
libraries = set(re.findall(r"/.*/lib(?:torch_cuda|c10_cuda|nccl|cudart).*", maps))
runtime = ctypes.CDLL(next(path for path in libraries if "libcudart" in path))
runtime.cudaGetErrorString.restype = ctypes.c_char_p
json.dump({
    "libraries": sorted(libraries),
    "errors": {code: runtime.cudaGetErrorString(code).decode() for code in range(1000)},
    "flags": [flag for action in get_args_parser()._actions for flag in action.option_strings],
}, open("installed.json", "w"))
"""
# By CUDA's number for the error: a word of its hint.
CUDA_ERRORS = {
    2: "smaller batch",
    101: "LOCAL_RANK",
    214: "GPU itself",
    220: "GPU itself",
    700: "a kernel failed",
    710: "a kernel failed",
    715: "a kernel failed",
    716: "a kernel failed",
}
# Each row has the wordings of different versions, of which the libraries must hold one.
HINTED = {
    ("Duplicate GPU detected", "Multiple Ranks are using the same GPU"): "set_device",
    ("CUDA out of memory",): "smaller batch",
    ("Failed to CUDA calloc",): "smaller batch",
}
SECONDARY_FAILURES = {
    "Watchdog caught collective operation timeout": SecondaryFailure.TIMED_OUT,
    "retrieving ncclUniqueId from [0] via c10d key-value store": SecondaryFailure.LOST_PEER,
    "NCCL communicator was aborted on rank": SecondaryFailure.LOST_PEER,
    "remote process exited or there was a network error": SecondaryFailure.LOST_PEER,
}
STOCK_PHRASES = [
    "ncclInternalError: Internal check failed.",
    "ncclInvalidArgument: Invalid value for an argument.",
    "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting "
    "prematurely.",
    "ncclUnhandledCudaError: Call to CUDA function failed.",
]
SETTINGS = ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "TORCH_NCCL_BLOCKING_WAIT"]


def holds(libraries, text):
    """Whether one of these shared libraries contains the text."""
    for path in libraries:
        with (
            Path(path).open("rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
        ):
            if data.find(text.encode()) >= 0:
                return True
    return False


@pytest.fixture
def installed(local, gpus):
    """The CUDA build's shared libraries, CUDA's error texts and torchrun's flags."""
    local.spawn("python", "-c", ASK, **gpus.env).finish()
    return json.loads((local.folder / "installed.json").read_text())


def test_hints_match_the_libraries_own_words(installed):
    for code, advice in CUDA_ERRORS.items():
        for api in ("CUDA error", "CUDA driver error") if code == 2 else ("CUDA error",):
            assert advice in hints.look_up(f"{api}: {installed['errors'][str(code)]}").text
    libraries = installed["libraries"]
    for wordings, advice in HINTED.items():
        [wording] = [text for text in wordings if holds(libraries, text)]
        assert advice in hints.look_up(wording).text
    for text, kind in SECONDARY_FAILURES.items():
        assert holds(libraries, text), text
        assert hints.secondary_failure_in(text).secondary == kind, text
    for text in STOCK_PHRASES:
        assert (holds(libraries, text), condense(text)) == (True, text.partition(" ")[0]), text
    assert [text for text in [*SETTINGS, "CUDA driver error: "] if not holds(libraries, text)] == []


def test_every_flag_of_its_torchrun_is_known(installed):
    flags = {flag[2:].replace("_", "-") for flag in installed["flags"] if flag.startswith("--")}
    assert flags - {*torchrun.HONOURED, *torchrun.IGNORED, *torchrun.REFUSED} == {"help"}
