"""Lightning resumes at the step that failed, in a script that was not changed."""

import pytest

from tests.support import framework_training as training
from tests.support.framework_training import EQUAL, first_steps

# Each rank has 7 batches in an epoch, so the last step has only one. The weights depend on dropout,
# on the order of the data, on what the dataset draws, on two schedulers and on a callback's state.
# One weight is not contiguous, as with channels-last, and one metric is not a tensor.
SCRIPT = """
    import importlib, numpy, torch
    from torch import nn
    from torch.utils.data import DataLoader, Dataset, IterableDataset
    L = importlib.import_module(option("package", "lightning.pytorch"))
    RANKS = int(os.environ["WORLD_SIZE"])
    rows = torch.randn(option("rows", 28 * RANKS), 8, generator=torch.manual_seed(1))

    class Noisy(Dataset):
        def __len__(self):
            return len(rows)
        def __getitem__(self, index):
            if option("workers"):
                return rows[index]
            return rows[index] + torch.rand(()) * random.random() * numpy.random.rand()

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows[RANK::RANKS])

    class Stateful:
        position = 0
        def __iter__(self):
            while self.position < 7:
                self.position += 1
                yield rows[RANK::RANKS].split(4)[self.position - 1]
            self.position = 0
        def state_dict(self):
            return dict(position=self.position)
        def load_state_dict(self, state):
            self.position = state["position"]

    def loader():
        if option("stream"):
            return DataLoader(Stream(), 4) if option("stream") == "plain" else Stateful()
        workers = option("workers", 0)
        return DataLoader(Noisy(), 4, True, num_workers=workers, persistent_workers=bool(workers))

    class Model(L.LightningModule):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(8, width), nn.Dropout(0.2), nn.Linear(width, 1))
            self.net[0].weight.data = self.net[0].weight.data.t().contiguous().t()
            self.register_buffer("epochs", torch.zeros(()))
            self.register_buffer("means", torch.zeros(()))
            self.automatic_optimization = not option("manual")
        def on_train_epoch_start(self):
            self.losses, self.shift = [], torch.rand(())
            self.epochs += 1
        def training_step(self, x, index):
            loss = (self.net(x + self.shift) - x.sum(1, keepdim=True)).square().mean()
            self.log("loss", loss, on_epoch=True)
            self.losses.append(loss.detach())
            if option("manual"):
                self.manual_backward(loss)
                for optimizer in self.optimizers():
                    optimizer.step(), optimizer.zero_grad()
            return loss
        def on_train_epoch_end(self):
            self.trainer.callback_metrics["is_finite"] = torch.stack(self.losses).sum().item() < 1e9
            self.means += self.trainer.callback_metrics["loss_epoch"]
        def validation_step(self, x, index):
            self.log("validation", self.net(x).abs().mean() + torch.rand(()), sync_dist=True)
        def configure_optimizers(self):
            if option("manual"):
                return [torch.optim.AdamW(self.net[at].parameters(), 0.01) for at in (0, 2)]
            optimizer = torch.optim.AdamW(self.parameters(), 0.01, fused=option("fused"))
            kinds = torch.optim.lr_scheduler
            plateau = kinds.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
            return [optimizer], [
                dict(scheduler=kinds.StepLR(optimizer, 3, 0.99), interval="step"),
                dict(scheduler=plateau, monitor="validation"),
            ]

    class Decay(L.Callback):
        validations = 0
        def state_dict(self):
            return dict(validations=self.validations)
        def load_state_dict(self, state):
            self.validations = state["validations"]
        def on_validation_end(self, trainer, model):
            self.validations += not trainer.sanity_checking
            trainer.optimizers[0].param_groups[0]["weight_decay"] = 0.01 * self.validations
        def on_train_end(self, trainer, model):
            model.net[0].bias.data += 1

    class Disturb(L.Callback):
        def on_train_batch_start(self, trainer, model, batch, index):
            if index % trainer.accumulate_grad_batches == 0:
                before_step(trainer.global_step // len(trainer.optimizers))

    def build(*callbacks, **arguments):
        L.seed_everything(0, verbose=False)
        usual = dict(
            accelerator="cpu", strategy="ddp" if RANKS > 1 else "auto", num_nodes=RANKS, devices=1,
            max_epochs=8, accumulate_grad_batches=1 if option("manual") else 2, logger=False,
            enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
            callbacks=[Decay(), *callbacks],
        )
        if option("scaler"):
            scaler = torch.amp.GradScaler("cpu", growth_interval=3)
            usual["plugins"] = L.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        return L.Trainer(**usual | option("arguments", {}) | arguments), Model(option("width", 33))

    def train(method, is_own):
        trainer, model = build(*[Disturb()] * is_own)
        resume = option("resume") if is_own else None
        method(trainer, model, loader(), DataLoader(rows[:8], 4), ckpt_path=resume)
        if option("save"):
            trainer.save_checkpoint(option("save"))
        state = {name: one.tolist() for name, one in model.state_dict().items()}
        if option("from_rank_0") and RANK:  # as DDP does to buffers, in its next forward pass
            del state["means"]
        return state | dict(step=trainer.global_step, scaler=trainer.precision_plugin.state_dict())
"""
TRAINS = SCRIPT + "\n    compare(train, L.Trainer.fit)\n"


def test_after_a_crash_in_mid_epoch_the_weights_equal_an_undisturbed_runs(local):
    run = local.run(training.manifest(TRAINS, {"crashes": [3], "after": 4, "fused": True}))
    training.check_crashes(run, [3])


@pytest.mark.extended
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"crashes": [0, 1], "scaler": True, "package": "pytorch_lightning"}),
        (4, {"crashes": [3]}),
        (1, {"crashes": [2, 0], "arguments": {"max_steps": 30, "val_check_interval": 4}}),
        (1, {"crashes": [3, 0, 2], "workers": 1}),
        (1, {"crashes": [2, 0], "arguments": {"reload_dataloaders_every_n_epochs": 2}}),
        (1, {"crashes": [2, 0], "stream": "plain"}),
        (1, {"crashes": [2, 0], "stream": "stateful"}),
        (1, {"crashes": [3], "manual": True, "rows": 16}),
    ],
    ids=["scaler", "four-ranks", "by-steps", "workers", "reloads", "stream", "stateful", "manual"],
)
@pytest.mark.timeout(600)
def test_crashes_in_and_between_epochs_change_nothing(local, ranks, options):
    run = local.run(training.manifest(TRAINS, options, nodes=ranks))
    training.check_crashes(run, options["crashes"], ranks)


KEEPS_THE_BEST = """
    folder = f"{os.environ['TMPDIR']}/version_{ATTEMPT}"
    best = L.callbacks.ModelCheckpoint(folder, monitor="step", mode="min")
    trainer, model = build(Disturb(), best, enable_checkpointing=True)
    trainer.fit(model, loader(), DataLoader(rows[:8], 4))
    print("the best is of step", torch.load(best.best_model_path)["global_step"])
"""


@pytest.mark.extended
def test_the_best_model_stays_the_best_when_each_attempt_saves_to_a_new_folder(local):
    run = local.run(training.manifest(SCRIPT + KEEPS_THE_BEST, {"crashes": [2], "after": 4}))
    assert run.said("the best is of step 4") == [0, 1], run.output


OPENS = """
    opened = Model.load_from_checkpoint(option("file")).state_dict()

    class Compare(L.Callback):
        def on_train_start(self, trainer, model):
            is_same = all(one.equal(opened[name]) for name, one in model.state_dict().items())
            print("opened", is_same, int(next(iter(trainer.optimizers[0].state.values()))["step"]))
            model.on_train_epoch_start()  # which Lightning itself leaves out in mid-epoch

    trainer, model = build(Disturb(), Compare())
    trainer.fit(model, loader(), DataLoader(rows[:8], 4), ckpt_path=option("file"))
"""


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_a_planned_stop_repeats_no_step_and_lightnings_tools_open_its_checkpoint(local):
    volume = {"path": str(local.folder / "volume")}
    job = training.manifest(TRAINS, {"hold": True}, checkpoint=volume)
    step, folder = training.stop_after(local, job, 5)

    # The script's own argument would fail, as there is no such file.
    options = {"resume": "missing.ckpt", "from_rank_0": True}
    run = local.run(training.manifest(TRAINS, options, checkpoint={"from": folder}))
    assert (first_steps(run), run.said(EQUAL)) == ([step], [0, 1]), run.output

    job = training.manifest(SCRIPT + OPENS, {"file": f"{folder}/model.ckpt"})
    del job["spec"]["checkpoint"]
    run = local.run(job)
    assert (first_steps(run), run.said(f"opened True {step}")) == ([step], [0, 1]), run.output


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_a_checkpoint_loads_into_other_ranks_but_not_into_other_shapes_or_over_a_newer_one(local):
    volume, own = {"path": str(local.folder / "volume")}, str(local.folder / "own.ckpt")
    job = training.manifest(TRAINS, {"hold": True, "rows": 112}, nodes=1, checkpoint=volume)
    step, folder = training.stop_after(local, job, 3)

    def go_on(nodes=1, code=0, **options):
        options = {"compare": False, "rows": 112} | options
        return local.run(training.manifest(TRAINS, options, nodes, {"from": folder}), code)

    # The first epoch had 14 steps. With twice the ranks, what is left of it takes half as many.
    assert first_steps(go_on(nodes=2, arguments={"max_epochs": 2}, save=own)) == [step]
    assert first_steps(go_on(resume=own)) == [step + (7 - step // 2) + 7]
    spoil = "import sys, torch; saved = torch.load(sys.argv[1])\n"
    spoil += "saved['state_dict']['net.0.weight'].fill_(torch.nan); torch.save(saved, sys.argv[1])"
    local.spawn("python", "-c", spoil, own).finish()
    run = go_on(resume=own, arguments={"max_epochs": 1})
    assert first_steps(run) == [step]
    assert "has weights that are NaN" in run.warnings["CheckpointSkipped"]
    run = go_on(code=1, width=8)
    assert "StateMismatchError" in run.output
    assert "size mismatch for net.0.weight" in run.output
    assert first_steps(run) == []


CRASHES_AT_THE_END = """
    def crash(trainer, model):
        from rankwise.resume.call import TrainingCall
        while (due := TrainingCall._latest._order.round) and due.snapshot.step <= 12:
            time.sleep(0.01)
        os._exit(1)

    def fit(trainer, *args, **options):
        if not ATTEMPT:
            slow = L.callbacks.LambdaCallback(on_train_batch_end=lambda *_: time.sleep(0.2))
            trainer.callbacks += [slow, L.callbacks.LambdaCallback(on_train_end=crash)]
        L.Trainer.fit(trainer, *args, **options)
    fit.__wrapped__ = L.Trainer.fit.__wrapped__
    compare(train, fit)
"""


@pytest.mark.extended
def test_the_hooks_for_the_end_run_even_if_no_step_is_left(local):
    job = training.manifest(SCRIPT + CRASHES_AT_THE_END, {"arguments": {"max_epochs": 3}}, nodes=1)
    job["spec"]["failurePolicy"]["maxRestarts"] = 1
    run = local.run(job)
    assert run.said(EQUAL) == [0], run.output
    assert run.status["failures"][0]["resumedFrom"] == "Memory"


@pytest.mark.extended
@pytest.mark.parametrize(
    ("ranks", "source", "obstacle"),
    [
        (
            1,
            "L.tuner.Tuner(trainer).lr_find(model, *loaders, num_training=3, update_attr=False)",
            "it runs a LearningRateFinder",
        ),
        (1, "trainer = build(strategy='ddp_fork', max_epochs=1)[0]", "spawns or forks"),
        (
            2,
            "model.on_save_checkpoint = model.on_load_checkpoint = "
            "lambda _: trainer.strategy.broadcast(0)",
            "the ranks have to communicate",
        ),
    ],
    ids=["lr-finder", "fork", "collective"],
)
def test_what_cannot_be_resumed_is_named_and_trains_as_it_would(local, ranks, source, obstacle):
    source = f"""
    (trainer, model), loaders = build(max_epochs=1), (loader(), DataLoader(rows[:8], 4))
    model.lr = 0.01
    {source}
    trainer.fit(model, *loaders)
    print("has trained for epochs:", int(model.epochs) > 0)
    """
    run = local.run(training.manifest(SCRIPT + source, {}, nodes=ranks))
    assert run.said("has trained for epochs: True") == list(range(ranks))
    assert obstacle in run.warnings["NotResumable"]


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_the_example_with_hydra_ends_with_the_same_weights_after_a_crash(local):
    undisturbed, crashed = training.run_example(local, "lightning")
    assert len(crashed) == 2
    assert crashed == undisturbed
