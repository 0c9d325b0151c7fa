"""Accelerate's own refusal of RTX 40 cards, against a stand-in nvidia-smi."""

import json
import os
import re

import pytest
import torch
from accelerate import PartialState

from rankwise.machine import nccl
from rankwise.machine.gpus import take_inventory
from tests.support import jobs, nvidia
from tests.support.nvidia import H100, RTX_4090

FLAGS = ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")


@pytest.fixture
def accelerate_accepts(monkeypatch):
    def accepts(env):
        with monkeypatch.context() as patch:
            for name in FLAGS:
                patch.delenv(name, raising=False)
            for name in {"PATH", *FLAGS} & env.keys():
                patch.setenv(name, env[name])
            patch.setattr(PartialState, "default_device", torch.device("cuda"))
            try:
                return PartialState().device.type == "cuda"
            except NotImplementedError:
                return False
            finally:
                PartialState._reset_state()

    return accepts


@pytest.mark.parametrize(
    "driver",
    ["470.256.02", "535.183.01", "550.40", "550.40.06", "550.40.07", "550.120", "570.86.15"],
)
@pytest.mark.parametrize(
    "cards",
    [
        [RTX_4090],
        [RTX_4090] * 2,
        [H100, "NVIDIA GeForce RTX 4060 Ti"],
        ["Quadro RTX 4000"] * 2,
        ["NVIDIA RTX 4000 Ada Generation"] * 4,
        ["NVIDIA GeForce RTX 3090"] * 2,
        ["NVIDIA RTX A4000"] * 2,
        [H100] * 8,
    ],
    ids=lambda cards: f"{len(cards)} {cards[-1]}",
)
def test_the_flags_are_set_exactly_where_accelerate_would_raise(
    tmp_path, accelerate_accepts, cards, driver
):
    env = {"PATH": nvidia.install(tmp_path, nvidia.machine(cards, driver))}
    p2p_limitation = nccl.broken_peer_to_peer(take_inventory(env).gpus)
    assert accelerate_accepts(env) == (p2p_limitation is None)
    assert accelerate_accepts(env | (nccl.without_peer_to_peer(env) if p2p_limitation else {}))


def test_one_nodes_cards_set_the_flags_on_every_node(local, tmp_path, accelerate_accepts):
    old = nvidia.machine([RTX_4090] * 2, "535.183.01")
    path = nvidia.install(tmp_path, nvidia.machine([H100] * 2), nodes={"1": old})
    source = "import json; print(json.dumps(dict(os.environ)))"
    job = jobs.script(source, nodes=2, gpusPerNode=1, env=[{"name": FLAGS[1], "value": "0"}])
    run = local.run(job, PATH=path)

    envs = [json.loads(text) for text in re.findall(r"^\[rank \d\] (.*)", run.output, re.M)]
    assert [[env[name] for name in FLAGS] for env in envs] == [["1", "0"]] * 2
    assert run.output.count(f"NCCL_P2P_DISABLE=1 because of node 1's {RTX_4090} on driver 535") == 2
    assert "different GPU drivers: 570.86.15 on node 0; 535.183.01 on node 1" in run.output
    path = nvidia.install(tmp_path, old)
    assert not accelerate_accepts({**os.environ, "PATH": path})
    assert accelerate_accepts(envs[1])
