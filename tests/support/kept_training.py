"""A job that trains with `rankwise.keep`, and ends by comparing itself with an undisturbed run."""

import re

from tests.support import jobs
from tests.support.ddp import IMPORT_DYNAMO

# Every kind of kept object decides the weights, and so do all global generators and each rank's own
# batch norm statistics. It trains until the file `end` exists in the folder $CONTROL.
SCRIPT = f"""
    {jobs.IMPORT_TORCH}
    {IMPORT_DYNAMO}
    import pathlib, random, numpy, rankwise
    from torch import nn
    control = pathlib.Path(os.environ["CONTROL"])
    dist.init_process_group("gloo")

    class Batches:
        def __init__(self):
            self.position = 0
        def __next__(self):
            self.position += 1
            seed = 100 * self.position + RANK
            return torch.randn(8, 16, generator=torch.Generator().manual_seed(seed))
        def state_dict(self):
            return dict(position=self.position)
        def load_state_dict(self, state):
            self.position = state["position"]

    def build():
        torch.manual_seed(0)
        layers = nn.Linear(16, 33), nn.BatchNorm1d(33), nn.Dropout(0.2), nn.Linear(33, 1)
        wrapped = model = nn.Sequential(*layers)
        if os.environ["STRATEGY"] == "fsdp2":
            from torch.distributed.fsdp import fully_shard
            mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
            fully_shard(model, mesh=mesh)
        else:
            wrapped = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        torch.manual_seed(RANK), random.seed(RANK), numpy.random.seed(RANK)
        return wrapped, dict(
            model=model,
            optimizer=optimizer,
            scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.99),
            scaler=torch.amp.GradScaler("cpu", enabled=wrapped is not model, growth_interval=50),
            batches=Batches(),
            noise=torch.Generator().manual_seed(RANK),
            average=torch.zeros(()),
            extras=dict(best=1e9),
        )

    def take_step(wrapped, model, optimizer, scheduler, scaler, batches, noise, average, extras):
        batch = next(batches) + torch.rand(1, generator=noise) * random.random()
        loss = (wrapped(batch) - numpy.random.rand()).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), scheduler.step()
        average.lerp_(loss.detach(), 0.1)
        extras["best"] = min(extras["best"], loss.item())

    def summary(model, scaler, average, extras, **_):
        tensors = [*model.state_dict().values(), average]
        local = [getattr(tensor, "_local_tensor", tensor).tolist() for tensor in tensors]
        return local, scaler.state_dict(), extras

    def has_ended():
        dist.all_reduce(seen := torch.tensor(int((control / "end").exists())))
        return bool(seen)

    wrapped, kept = build()
    state = rankwise.keep(**kept)
    print(f"attempt {{ATTEMPT}} goes on from step {{state.step}} in pid {{os.getpid()}}")
    while not has_ended():
        take_step(wrapped, **kept)
        time.sleep(0.05)
        (control / f"steps-{{ATTEMPT}}-{{RANK}}-{{state.step + 1}}").touch()
        state.commit()
    wrapped, undisturbed = build()
    for _ in range(state.step):
        take_step(wrapped, **undisturbed)
    verb = "equals" if summary(**kept) == summary(**undisturbed) else "DIFFERS FROM"
    print(f"step {{state.step}} {{verb}} an undisturbed run")
    dist.barrier()
    dist.destroy_process_group()
"""
EVERY_STEP = {"name": "RANKWISE_TEST_SNAPSHOT_SHARE", "value": "1"}


def env_for(control, strategy):
    values = {
        "CONTROL": str(control),
        "STRATEGY": strategy,
        "RANKWISE_TEST_MAX_BACKOFF_SECONDS": "0",
    }
    return [EVERY_STEP, *({"name": name, "value": value} for name, value in values.items())]


def manifest(control, strategy, **spec):
    policy = {"maxRestarts": 100, "maxDisruptions": 100}
    return jobs.script(SCRIPT, env=env_for(control, strategy), failurePolicy=policy, **spec)


def steps_of(control, attempt):
    """The steps that some rank has finished in this attempt, or was just about to commit."""
    return sorted({int(path.name.split("-")[3]) for path in control.glob(f"steps-{attempt}-*")})


def pid_of(output, attempt, rank):
    pattern = rf"^\[rank {rank}\] attempt {attempt} goes on from step \d+ in pid (\d+)$"
    return int(re.findall(pattern, output, re.M)[0])
