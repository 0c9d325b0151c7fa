"""The step, the total and the scalars that are picked up from real frameworks and trackers."""

import json
import re

import pytest

from tests.support import jobs
from tests.support.trackers import offline_wandb

# `show` prints what the probe would send, once the script has got to a known place.
PREAMBLE = f"""
    {jobs.IMPORT_TORCH}
    import json, rankwise
    from rankwise.probe.steps import STEPS
    from rankwise.protocol import codec

    def show():
        print("sample", codec.dumps(STEPS.progress()), flush=True)
"""
TRAINER = """
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x):
            time.sleep(0.01)
            is_bad = RANK == int(os.environ["WORLD_SIZE"]) - 1 and trainer.state.global_step >= 8
            return {"loss": super().forward(x).square().mean() + (torch.nan if is_bad else 0)}

    class Show(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 7:
                show()

    for total, resume in ((6, None), (20, True)):
        arguments = TrainingArguments(
            "out", max_steps=total, save_steps=6, logging_steps=1, use_cpu=True,
            report_to="tensorboard", disable_tqdm=True, remove_unused_columns=False,
        )
        data = [{"x": torch.ones(2)}] * 64
        trainer = Trainer(Model(2, 1), arguments, train_dataset=data, callbacks=[Show()])
        STEPS.scalars.__init__()
        trainer.train(resume)
    print("logged", trainer.state.log_history[-2]["loss"])
    show()
"""
LIGHTNING = """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
        def training_step(self, batch, index):
            time.sleep(0.02)
            if self.global_step == 7:
                show()
            loss = self.layer(batch).square().mean() + (torch.nan if self.global_step >= 8 else 0)
            self.log_dict({"train_loss": loss, "best": torch.inf, "at": float(self.global_step)})
            return loss
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    data = torch.utils.data.DataLoader(torch.ones(4, 2))
    for epochs, resume in ((3, None), (10, "own.ckpt")):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, accumulate_grad_batches=2, logger=False,
            enable_progress_bar=False, enable_checkpointing=False,
        )
        trainer.fit(Model(), data, ckpt_path=resume)
        trainer.save_checkpoint("own.ckpt")
    show()
"""


def samples(run, rank=0):
    return [json.loads(one) for one in re.findall(rf"\[rank {rank}\] sample (.*)", run.output)]


def job(source, **spec):
    policy = {"maxRestarts": 0, "warmRestart": False}
    return jobs.script(PREAMBLE + source, failurePolicy=policy, **spec)


def alarms(sample):
    return {one["name"]: (one["rank"], one["step"]) for one in sample.get("not_finite", ())}


@pytest.mark.parametrize(
    ("procs", "spec"), [(1, {}), pytest.param(2, {"checkpoint": {}}, marks=pytest.mark.extended)]
)
def test_the_trainers_own_resume_and_the_nan_that_its_logs_hide(local, procs, spec):
    run = local.run(job(TRAINER, procsPerNode=procs, **spec), OMP_NUM_THREADS="1")
    early, last = samples(run, procs - 1)
    assert (early["step"], early["total_steps"], alarms(early)) == (7, 20, {})
    assert samples(run)[0]["metrics"].keys() == {"loss", "grad_norm", "learning_rate", "epoch"}
    assert run.said(r"logged [\d.e-]+") == list(range(procs))
    assert alarms(last) == {"loss": (procs - 1, 9)}
    assert "loss" not in run.status["progress"]["metrics"]
    progress = run.status["progress"]
    assert (progress["step"], progress["totalSteps"], progress["notFinite"]) == (20, 20, ["loss"])


@pytest.mark.parametrize("spec", [{}, pytest.param({"checkpoint": {}}, marks=pytest.mark.extended)])
def test_lightnings_own_resume_and_what_a_module_logs(local, spec):
    run = local.run(job(LIGHTNING, **spec))
    early, _, last = samples(run)
    assert (early["step"], early["total_steps"], alarms(early)) == (7, 20, {})
    assert early["metrics"].keys() == {"train_loss", "at"}
    assert alarms(last).keys() == {"loss", "train_loss"}
    assert (run.status["progress"]["step"], run.status["progress"]["metrics"]) == (20, {"at": 19})


TRACKERS = """
    import wandb
    from torch.utils.tensorboard import SummaryWriter
    writer, run = SummaryWriter("board"), wandb.init()
    state = rankwise.keep(weight=torch.ones(1))
    for step in state.steps(3):
        writer.add_scalar("Loss/train", torch.tensor(0.5), step)
        writer.add_scalar("new", 2, step, new_style=True)
        writer.add_scalars("accuracy", {"train": 0.75, "val": 0.25}, step)
        writer.add_histogram("weights", torch.ones(3), step)
        wandb.log({"reward": torch.tensor(4.0), "val": {"f1": 1}, "text": "a", "ours": 0})
        run.log({"kl": float("nan") if step else 1.0, "spread": wandb.Histogram([1, 2])})
        rankwise.report(ours=7)
        state.commit()
    writer.close(), run.finish(), show()
"""


@pytest.mark.extended
def test_scalars_for_tensorboard_and_wandb_show(local):
    with offline_wandb(local.folder) as variables:
        run = local.run(job(TRACKERS), **variables)
    [sample] = samples(run)
    assert (sample["step"], sample["total_steps"], alarms(sample)) == (3, 3, {"kl": (0, 1)})
    board = {"Loss/train": 0.5, "new": 2, "accuracy/train": 0.75, "accuracy/val": 0.25}
    assert run.status["progress"]["metrics"] == board | {"reward": 4, "val.f1": 1, "ours": 7}


# The stand-in's `stuck` stops a GPU's streams, so any wait for it would never end.
STUCK_GPU = """
    import pathlib
    from rankwise.metrics.tensors import ScalarReader
    from rankwise.probe.scalars import Origin
    from rankwise.resume.divergence import WeightSample
    fault = pathlib.Path(os.environ["GPUSIM_STATE"], "fault-1")
    reader, loss = ScalarReader(Origin.FRAMEWORK), torch.zeros((), device="cuda:1")
    weight = torch.zeros(4, 4, device="cuda:1")
    fault.write_text("stuck")
    while True:
        event = torch.cuda.current_stream(1).record_event(torch.cuda.Event(enable_timing=True))
        time.sleep(0.2)
        if not event.query():  # the fault has taken effect
            break
    loss.fill_(2.5), weight.fill_(torch.nan)
    for step in range(100):
        reader.read({"loss": loss}, step)
    weights = WeightSample([weight], {weight.data_ptr()})
    show()
    fault.unlink()
    weights.wait()
    assert weights.has_diverged
    reader.read({}, 100)
    show()
"""


def test_values_on_a_gpu_are_read_without_waiting_for_it(local, stand_in):
    run = local.run(job(STUCK_GPU, gpusPerNode=2, procsPerNode=1), **stand_in.env)
    assert [sample.get("metrics", {}) for sample in samples(run)] == [{}, {"loss": 2.5}]
    stand_in.assert_contexts([(0, 1)])
