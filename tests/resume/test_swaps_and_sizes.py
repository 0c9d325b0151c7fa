"""Real jobs keep their state when a spare takes a node's place, and when they change size."""

import collections
import os
import re
import signal

import pytest

from tests.support import ddp, framework_training, jobs, kept_training, resized_training
from tests.support.kept_training import steps_of
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(900)


def await_steps(run, control, attempt, count=8):
    def has_stepped():
        assert run.process.poll() is None, run.output
        return len(steps_of(control, attempt)) >= count

    until(has_stepped, 300, lambda: run.output)


def repeated_steps(control, attempt):
    """How many of the steps before this attempt it has taken again."""
    return steps_of(control, attempt - 1)[-1] + 1 - steps_of(control, attempt)[0]


def finish(run, control, attempt, ranks, equal=resized_training.EQUAL):
    await_steps(run, control, attempt, 3)
    (control / "end").touch()
    assert run.finish().said(equal) == list(range(ranks)), run.output
    assert run.status["attempt"] == attempt


@pytest.mark.parametrize(
    ("strategy", "procs", "sizes"),
    [
        ("fsdp2", 1, [3, 2]),
        pytest.param("fsdp2", 1, [3, 2, 3], marks=pytest.mark.extended),
        pytest.param("fsdp2", 1, [4, 2, 1, 2], marks=pytest.mark.extended),
        pytest.param("ddp", 1, [3, 2, 3], marks=pytest.mark.extended),
        pytest.param("ddp", 2, [1, 2, 1], marks=pytest.mark.extended),
        pytest.param("hsdp", 2, [2, 1, 2], marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_a_resized_job_repeats_no_step_and_equals_a_reference(local, strategy, procs, sizes):
    control = local.folder
    job = resized_training.manifest(control, strategy, nodes=sizes[0], procsPerNode=procs)
    run = local.steer(job)
    for attempt, nodes in enumerate(sizes[1:]):
        await_steps(run, control, attempt)
        run.scale(nodes)
    finish(run, control, len(sizes) - 1, sizes[-1] * procs)
    assert {repeated_steps(control, attempt) for attempt in range(1, len(sizes))} == {0}
    assert list(run.warnings) == ["StateResized"]
    assert f"to {sizes[-1] * procs}: replicated and sharded" in run.warnings["StateResized"]


@pytest.mark.parametrize(
    ("nodes", "pod", "how"),
    [
        (2, 1, signal.SIGTERM),
        pytest.param(2, 0, signal.SIGKILL, marks=pytest.mark.extended),
        pytest.param(1, 0, signal.SIGTERM, marks=pytest.mark.extended),
        pytest.param(1, 0, signal.SIGKILL, marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_a_spare_takes_a_node_with_its_state_bit_for_bit(local, nodes, pod, how):
    control = local.folder
    run = local.steer(kept_training.manifest(control, "fsdp2", nodes=nodes, spareNodes=1))
    run.wait_for_status(spareNodes=1)
    await_steps(run, control, 0, len(steps_of(control, 0)) + 20)
    os.kill(run.agent(pod), how)
    finish(run, control, 1, nodes, r"step \d+ equals an undisturbed run")
    assert repeated_steps(control, 1) <= (0 if how == signal.SIGTERM else 15), run.output
    assert not run.warnings


@pytest.mark.extended
def test_a_job_shrinks_for_a_lost_pod_and_grows_back_and_a_crash_in_between_loses_nothing(local):
    control = local.folder
    job = resized_training.manifest(control, "fsdp2", nodes=3, minNodes=2)
    crash = "if ATTEMPT == 1:\n    os._exit(1)\nwhile not has_ended"
    files = job["spec"]["files"]
    files["train.py"] = files["train.py"].replace("while not has_ended", crash)
    run = local.steer(job)
    await_steps(run, control, 0)
    run.hold(1)
    os.kill(run.agent(1), signal.SIGTERM)
    await_steps(run, control, 2)
    run.hold()
    finish(run, control, 3, 3)
    assert steps_of(control, 2)[0] == steps_of(control, 0)[-1] + 1
    assert repeated_steps(control, 3) == 0
    assert (control / f"step-{steps_of(control, 2)[0]}").read_text().split()[0] == "2"


# The stand-in computes no real update, so the optimizer writes the step and the row's number.
ON_GPUS = f"""
    {ddp.IMPORT_DYNAMO}
    import pathlib, rankwise, torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    control = pathlib.Path(os.environ["CONTROL"])

    def numbered(step):
        rows = torch.arange(50.0).chunk(dist.get_world_size())[RANK]
        return (1000 * step + rows)[:, None].repeat(1, 64)

    class Numbering(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            moment = self.state[model.weight].setdefault("m", torch.empty_like(model.weight))
            model.weight.to_local().copy_(numbered(state.step + 1))
            moment.to_local().copy_(-numbered(state.step + 1))

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = fully_shard(torch.nn.Linear(64, 50, bias=False).cuda())
    optimizer = Numbering(model.parameters(), {{}})
    state = rankwise.keep(model=model, optimizer=optimizer)
    if first := state.step:
        moment = optimizer.state[model.weight]["m"].to_local()
        assert moment.is_cuda and moment.cpu().equal(-numbered(first))
        assert model.weight.to_local().cpu().equal(numbered(first))
        print("resharded in attempt", ATTEMPT)
    while ATTEMPT < 2 or state.step < first + 3:
        optimizer.zero_grad()
        (loss := model(torch.ones(4, 64, device="cuda")).sum()).backward()
        optimizer.step()
        loss.item()
        time.sleep(0.05)
        (control / f"steps-{{ATTEMPT}}-{{RANK}}-{{state.step + 1}}").touch()
        state.commit()
    dist.destroy_process_group()
"""


@pytest.mark.extended
def test_shards_on_gpus_are_split_anew(local, gpus):
    control, job = local.folder, jobs.script(ON_GPUS, nodes=3, gpusPerNode=1)
    run = local.steer(job, CONTROL=str(control), RANKWISE_TEST_SNAPSHOT_SHARE="1", **gpus.env)
    for attempt, nodes in enumerate([2, 3]):
        await_steps(run, control, attempt)
        run.scale(nodes)
    run.finish()
    assert run.said("resharded in attempt 1") == [0, 1], run.output
    assert run.said("resharded in attempt 2") == [0, 1, 2]
    assert [repeated_steps(control, attempt) for attempt in (1, 2)] == [0, 0]


# Both train for two epochs of 120 samples, and print each that they use.
TRAINER = """
    import torch, transformers

    class Model(torch.nn.Linear):
        def forward(self, sample):
            before_step(trainer.state.global_step)
            print("uses", *sample.tolist())
            return dict(loss=super().forward(sample[:, None].float()).mean())

    arguments = transformers.TrainingArguments(
        os.environ["TMPDIR"] + "/out", use_cpu=True, disable_tqdm=True, save_strategy="no",
        per_device_train_batch_size=1, num_train_epochs=2, ddp_find_unused_parameters=False,
    )
    samples = [dict(sample=index) for index in range(120)]
    trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=samples)
    trainer.train()
    print("ends its schedule:", trainer.lr_scheduler.get_last_lr()[0] == 0)
"""
LIGHTNING = """
    import torch, lightning.pytorch as L
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)
        def training_step(self, sample):
            before_step(self.global_step)
            print("uses", *sample.tolist())
            return self.net(sample[:, None].float()).mean()
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters())
            steps = trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, steps)
            return [optimizer], [dict(scheduler=scheduler, interval="step")]

    trainer = L.Trainer(
        accelerator="cpu", strategy="ddp", num_nodes=int(os.environ["WORLD_SIZE"]), devices=1,
        max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(range(120), shuffle=True)
    if option("stateful"):
        sampler = torch.utils.data.DistributedSampler(range(120), trainer.num_nodes, RANK)
        loader = StatefulDataLoader(range(120), sampler=sampler)
    trainer.fit(Model(), loader)
    print("ends its schedule:", trainer.optimizers[0].param_groups[0]["lr"] < 1e-4)
"""


@pytest.mark.extended
@pytest.mark.parametrize(
    ("source", "sizes", "options"),
    [(TRAINER, [2, 3, 2], {}), (LIGHTNING, [3, 2], {}), (LIGHTNING, [1, 2], {"stateful": True})],
    ids=["trainer", "lightning", "lightning-stateful"],
)
def test_a_resized_framework_takes_each_epoch_once(local, source, sizes, options):
    control = local.folder
    job = framework_training.manifest(source, options | {"control": str(control)}, sizes[0])
    run = local.steer(job)
    for attempt, nodes in enumerate(sizes[1:]):
        await_steps(run, control, attempt, 5)
        run.scale(nodes)
    finish(run, control, len(sizes) - 1, sizes[-1], "ends its schedule: True")
    assert {repeated_steps(control, attempt) for attempt in range(1, len(sizes))} == {0}
    uses = collections.Counter(re.findall(r"\] uses (\d+)$", run.output, re.MULTILINE))
    assert (len(uses), min(uses.values())) == (120, 2)
    assert uses.total() - 2 * 120 <= sum(size - 1 for size in sizes[1:])
    assert list(run.warnings) == ["StateResized"]
