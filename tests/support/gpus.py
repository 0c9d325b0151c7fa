"""The GPUs that NCCL tests run on: those of the stand-in in `tests/gpusim`, or real ones."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "tests" / "gpusim"
NEWEST_TORCH = "2.14.1"


@dataclass(frozen=True)
class RealGpus:
    """This machine's own, with the PyTorch that runs the tests."""

    @property
    def env(self):
        return {}

    def assert_contexts(self, expected):
        """Only the stand-in keeps a record of them."""


@dataclass(frozen=True)
class StandIn:
    """Imaginary GPUs under a real CUDA build of PyTorch. `state` is the folder that ranks share."""

    torch: str
    state: Path

    @property
    def venv(self):
        return ROOT / ".tools" / f"torch-{self.torch}"

    @property
    def build(self):
        return self.venv / "gpusim"

    @property
    def env(self):
        """For a command whose `python` is to be the CUDA build's, on the stand-in."""
        path = [SOURCE / "bin", self.venv / "bin", os.environ["PATH"]]
        return {
            "PATH": os.pathsep.join(map(str, path)),
            "LD_PRELOAD": str(self.build / "libgpusim.so"),
            "LD_LIBRARY_PATH": str(self.build),
            "GPUSIM_STATE": str(self.state),
        }

    def assert_contexts(self, expected):
        """`expected` has the rank and GPU of each CUDA context that any process has made."""
        found = re.findall(r"rank=(\S+) gpu=(\d+)", (self.state / "contexts").read_text())
        assert sorted(found) == sorted((str(rank), str(gpu)) for rank, gpu in expected)

    def break_gpu(self, gpu, fault, machine=None):
        (self.state / f"fault-{f'{machine}-' if machine else ''}{gpu}").write_text(fault)
