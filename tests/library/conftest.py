import builtins
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rankwise.library import agreement


@pytest.fixture(autouse=True)
def launch(monkeypatch):
    """Sets the launcher's variables and the GPU count, and records what `init` then asks for."""
    monkeypatch.setattr(builtins, "print", print)
    agreement._p2p_problem.cache_clear()

    def launch(gpus, **env):
        calls = []
        os.environ.update({name: str(value) for name, value in env.items()})
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: calls.append(index))
        monkeypatch.setattr(dist, "init_process_group", lambda *a, **k: calls.append((*a, k)))
        return calls

    with mock.patch.dict(os.environ, {"PATH": os.environ["PATH"]}, clear=True):
        yield launch
    if dist.is_initialized():
        dist.destroy_process_group()
