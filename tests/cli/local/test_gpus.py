"""Local mode's share of GPUs, with a stand-in for nvidia-smi."""

import os

import pytest

from rankwise_cli.errors import InputError
from rankwise_cli.local.gpus import share_gpus
from tests.support.jobs import stored


@pytest.fixture(autouse=True)
def four_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\nprintf '%s, GPU-%s, H100, 570.1, 0, Disabled\\n' 0 a 1 b 2 c 3 d\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize(
    ("each", "env", "shares"),
    [
        (2, {}, ["0,1", "2,3"]),
        (1, {"CUDA_VISIBLE_DEVICES": "3, 1"}, ["3", "1"]),
        (2, {"CUDA_VISIBLE_DEVICES": ""}, ["", ""]),
        (0, {}, ["", ""]),
    ],
)
def test_each_node_sees_only_its_share(each, env, shares):
    nodes = share_gpus(stored(nodes=2, gpusPerNode=each).spec, {**os.environ, **env})
    assert [env["CUDA_VISIBLE_DEVICES"] for env in nodes] == shares
    assert ("CUDA_DEVICE_ORDER" in nodes[0]) == (shares[0] == "0,1")


def test_gpus_that_nvidia_smi_cannot_list_can_be_named():
    nodes = share_gpus(stored(nodes=2, gpusPerNode=1).spec, {"CUDA_VISIBLE_DEVICES": "4,5"})
    assert nodes == [{"CUDA_VISIBLE_DEVICES": "4"}, {"CUDA_VISIBLE_DEVICES": "5"}]


def test_too_few_gpus_is_refused_with_both_numbers():
    with pytest.raises(InputError, match="needs 6 GPUs and this machine has 4"):
        share_gpus(stored(nodes=2, gpusPerNode=3).spec, os.environ)


def test_a_spare_has_gpus_of_its_own():
    pods = share_gpus(stored(spareNodes=1, gpusPerNode=2).spec, os.environ)
    assert [env["CUDA_VISIBLE_DEVICES"] for env in pods] == ["0,1", "2,3"]
    with pytest.raises(InputError, match="needs 6 GPUs, with its spares, and this machine has 4"):
        share_gpus(stored(nodes=2, spareNodes=1, gpusPerNode=2).spec, os.environ)
