"""A job that trains with `rankwise.keep` at any size, and checks itself against a reference."""

from tests.support import jobs
from tests.support.ddp import IMPORT_DYNAMO
from tests.support.kept_training import env_for

EQUAL = r"step \d+ equals the reference"

# Each step leaves its size and a checksum of the whole state in the folder $CONTROL, and a restore
# must give that checksum exactly. At the end, one process takes the same steps at the same sizes.
# The last layer's one row leaves most shards empty, and its five rows leave one of four empty.
SCRIPT = f"""
    {jobs.IMPORT_TORCH}
    {IMPORT_DYNAMO}
    import pathlib, zlib, rankwise
    from torch import nn
    control, strategy = pathlib.Path(os.environ["CONTROL"]), os.environ["STRATEGY"]
    dist.init_process_group("gloo")
    torch.set_default_dtype(torch.float64)
    ranks = dist.get_world_size()

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 5), nn.Linear(5, 1))
        model[0].register_buffer("steps", torch.zeros(()))
        return model

    def loss_of(model, step, rank):
        batch = torch.randn(8, 16, generator=torch.Generator().manual_seed(100 * step + rank))
        return (model(batch) - batch[:, :1]).square().mean()

    def whole(model, optimizer):
        moments = (one for state in optimizer.state.values() for one in state.values())
        tensors = [*model.parameters(), *moments]
        return [one.full_tensor() if hasattr(one, "full_tensor") else one for one in tensors]

    def checksum():
        return zlib.crc32(str([one.tolist() for one in whole(model, optimizer)]).encode())

    def has_ended():
        dist.all_reduce(seen := torch.tensor(int((control / "end").exists())))
        return bool(seen)

    wrapped = model = build()
    if strategy == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
    elif ranks > 1:
        from torch.distributed.fsdp import fully_shard
        shape, names = (ranks,), None
        if strategy == "hsdp":
            shape, names = (2, ranks // 2), ("replicate", "shard")
        mesh = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    torch.manual_seed(RANK)
    state = rankwise.keep(model=model, optimizer=optimizer)
    if state.step:
        assert (control / f"step-{{state.step}}").read_text().split()[1] == str(checksum())
        assert model[0].steps == state.step
    dist.all_gather_object(draws := [None] * ranks, torch.rand(1).item())
    assert len(set(draws)) == ranks, "two ranks have the same generator"
    print(f"attempt {{ATTEMPT}} goes on from step {{state.step}} in pid {{os.getpid()}}")
    while not has_ended():
        optimizer.zero_grad()
        loss_of(wrapped, state.step, RANK).backward()
        optimizer.step()
        model[0].steps += 1
        record = f"{{ranks}} {{checksum()}}"
        if RANK == 0:
            (control / f"step-{{state.step + 1}}").write_text(record)
        time.sleep(0.05)
        dist.barrier()
        (control / f"steps-{{ATTEMPT}}-{{RANK}}-{{state.step + 1}}").touch()
        state.commit()

    reference = build()
    its_optimizer = torch.optim.AdamW(reference.parameters(), 0.01)
    for step in range(state.step):
        size = int((control / f"step-{{step + 1}}").read_text().split()[0])
        its_optimizer.zero_grad()
        (sum(loss_of(reference, step, rank) for rank in range(size)) / size).backward()
        its_optimizer.step()
    expected = whole(reference, its_optimizer)
    torch.testing.assert_close(whole(model, optimizer), expected, rtol=1e-7, atol=1e-9)
    print(f"step {{state.step}} equals the reference")
    dist.barrier()
    dist.destroy_process_group()
"""


def manifest(control, strategy, **spec):
    return jobs.script(SCRIPT, env=env_for(control, strategy), **spec)
