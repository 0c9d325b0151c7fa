"""`ctx.wrap()`, with stand-ins for GPUs. tests/gpu has the same on real ones."""

import pytest
import torch

import rankwise


class Model(torch.nn.Module):
    device = "cpu"

    def to(self, device):
        self.device = str(device)
        return self


@pytest.fixture(autouse=True)
def wrappers_record_what_they_are_given(monkeypatch):
    def record(self, module, **options):
        torch.nn.Module.__init__(self)
        self.given = type(self).__name__, module.device, options

    monkeypatch.setattr(torch.nn.DataParallel, "__init__", record)
    monkeypatch.setattr(torch.nn.parallel.DistributedDataParallel, "__init__", record)


@pytest.mark.parametrize("shown", ["0,1,2,3", "2,3", "GPU-9f,GPU-3c,GPU-77"])
def test_a_single_process_gets_data_parallel_over_logical_indices(launch, shown):
    gpus = shown.count(",") + 1
    launch(gpus, CUDA_VISIBLE_DEVICES=shown)
    wrapped = rankwise.init().wrap(Model())
    assert wrapped.given == ("DataParallel", "cuda:0", {"device_ids": [*range(gpus)]})


@pytest.mark.parametrize(("gpus", "device"), [(0, "cpu"), (1, "cuda:0")])
def test_one_device_needs_no_wrapper(launch, gpus, device):
    launch(gpus)
    model = Model()
    assert (rankwise.init().wrap(model), model.device) == (model, device)


@pytest.mark.parametrize(("gpus", "device", "ids"), [(0, "cpu", None), (4, "cuda:1", [1])])
def test_a_process_for_each_device_gets_ddp(launch, gpus, device, ids):
    launch(gpus, RANK=5, LOCAL_RANK=1, WORLD_SIZE=8, LOCAL_WORLD_SIZE=4)
    wrapped = rankwise.init().wrap(Model(), static_graph=True)
    options = {"device_ids": ids, "static_graph": True}
    assert wrapped.given == ("DistributedDataParallel", device, options)


def test_one_process_on_each_multi_gpu_node_owns_them_all_and_leaves_none_idle(launch):
    launch(4, RANK=1, LOCAL_RANK=0, WORLD_SIZE=2, LOCAL_WORLD_SIZE=1)
    ctx = rankwise.init()
    assert [device.index for device in ctx.devices] == [0, 1, 2, 3]
    with pytest.raises(rankwise.SetupError, match="procsPerNode: 4"):
        ctx.wrap(Model())


def test_wrapping_twice_is_refused(launch):
    launch(2)
    ctx = rankwise.init()
    with pytest.raises(rankwise.SetupError, match="in DataParallel already"):
        ctx.wrap(ctx.wrap(Model()))
