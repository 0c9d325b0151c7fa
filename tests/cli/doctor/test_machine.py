"""`rankwise doctor`, with a stand-in for nvidia-smi."""

import pytest
from typer.testing import CliRunner

from rankwise_cli.main import app
from tests.support import nvidia
from tests.support.nvidia import H100, RTX_4090, machine


@pytest.mark.parametrize(
    ("stand_in", "flags", "code", "words"),
    [
        (machine([H100] * 2), [], 0, f"cuda:1: {H100}, GPU-1a1b\ndriver: 570.86.15\n"),
        (machine([H100] * 2), ["--ranks=3"], 1, "Setup: this machine: sees 2 GPUs"),
        (machine([H100] * 2), ["--gpus=8"], 1, "GpuFault: this machine: was granted 8 GPUs"),
        (machine([H100], errors=1), [], 0, "warning: this machine: GPU 0"),
        (machine([RTX_4090] * 2, "535.183.01"), [], 0, "NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1"),
    ],
)
def test_it_prints_the_preflights_findings(tmp_path, stand_in, flags, code, words):
    env = {"PATH": nvidia.install(tmp_path, stand_in), "CUDA_VISIBLE_DEVICES": None}
    result = CliRunner().invoke(app, ["doctor", *flags], env=env, catch_exceptions=False)
    assert (result.exit_code, words in result.output) == (code, True), result.output
