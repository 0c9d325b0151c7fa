"""The Hugging Face Trainer resumes at the step that failed, in a script that was not changed."""

import pytest

from tests.support import framework_training as training
from tests.support.framework_training import EQUAL, first_steps

# Each rank has 7 batches in an epoch, so the last step has only one. The weights depend on dropout,
# on the order of the data, on what the collator draws, and on a callback's state.
SCRIPT = """
    import numpy, torch, transformers
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_callback import ExportableState
    RANKS = int(os.environ["WORLD_SIZE"])
    tokens = torch.randint(32, (option("rows", 14 * RANKS), 8), generator=torch.manual_seed(1))

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(tokens)

    def collate(rows):
        ids = torch.stack(rows)
        if not option("workers"):
            ids[:, random.randrange(8)] = torch.randint(32, ()) * numpy.random.randint(2)
        return dict(input_ids=ids, labels=ids)

    class Decay(TrainerCallback, ExportableState):
        evaluations = 0
        def state(self):
            return dict(args={}, attributes=dict(evaluations=self.evaluations))
        def on_evaluate(self, args, state, control, optimizer, **_):
            self.evaluations += 1
            optimizer.param_groups[0]["weight_decay"] = 0.01 * self.evaluations

    class Disturb(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            before_step(state.global_step)

    def build(**arguments):
        transformers.set_seed(0)
        sizes = dict(vocab_size=32, n_positions=8, n_embd=option("width", 16), n_layer=1, n_head=2)
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config)
        weight = model.transformer.h[0].mlp.c_fc.weight
        if option("transposed"):  # not contiguous, as with channels-last
            weight.data = weight.data.t().contiguous().t()
        if option("peft"):
            import peft
            lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
            model = peft.get_peft_model(model, lora)
        usual = dict(
            output_dir=os.environ["TMPDIR"] + "/out", use_cpu=True, disable_tqdm=True,
            per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=8,
            learning_rate=0.01, logging_steps=3, eval_strategy="epoch", eval_on_start=True,
            save_strategy="no", remove_unused_columns=False, ddp_find_unused_parameters=False,
            dataloader_num_workers=option("workers", 0), label_names=["labels"],
            dataloader_persistent_workers=bool(option("workers")),
        )
        trainer = Trainer(
            model, TrainingArguments(**usual | option("arguments", {}) | arguments), collate,
            Stream() if option("stream") else list(tokens), list(tokens[:4]), callbacks=[Decay()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if option("scaler"):
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
            trainer.accelerator.native_amp = False
        return trainer

    def train(method, is_own):
        trainer = build()
        if is_own:
            trainer.add_callback(Disturb())
        method(trainer, option("resume") if is_own else None)
        history, scaler = trainer.state.log_history[:-1], trainer.accelerator.scaler
        return dict(
            weights=[one.tolist() for one in trainer.model.state_dict().values()],
            log=[(one["step"], one.get("loss"), one.get("eval_loss")) for one in history],
            scaler=scaler and scaler.state_dict(),
        )
"""
TRAINS = SCRIPT + "\n    compare(train, Trainer.train)\n"


def test_after_a_crash_in_mid_epoch_the_weights_equal_an_undisturbed_runs(local):
    fused = {"transposed": True, "arguments": {"optim": "adamw_torch_fused"}}
    run = local.run(training.manifest(TRAINS, {"crashes": [3], "after": 4} | fused))
    training.check_crashes(run, [3])


@pytest.mark.extended
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"crashes": [0, 1], "scaler": True}),
        (4, {"crashes": [3]}),
        (1, {"crashes": [2], "peft": True}),
        (1, {"crashes": [3, 0], "workers": 1}),
        (2, {"crashes": [0, 1], "stream": True, "workers": 1, "arguments": {"max_steps": 32}}),
    ],
    ids=["scaler", "four-ranks", "peft", "persistent-workers", "stream"],
)
@pytest.mark.timeout(600)
def test_crashes_in_and_between_epochs_change_nothing(local, ranks, options):
    run = local.run(training.manifest(TRAINS, options, nodes=ranks))
    training.check_crashes(run, options["crashes"], ranks)


OPENS = """
    folder, trainer = option("folder"), build()
    trainer.add_callback(Disturb())
    if option("peft"):
        import peft
        opened = peft.PeftModel.from_pretrained(build().model.unload(), folder)
    else:
        opened = transformers.AutoModelForCausalLM.from_pretrained(folder)

    class Compare(TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **_):
            theirs, steps = opened.state_dict(), next(iter(optimizer.state.values()))["step"]
            is_same = all(one.equal(theirs[name]) for name, one in model.state_dict().items())
            print("opened", is_same, int(steps))

    trainer.add_callback(Compare())
    trainer.train(resume_from_checkpoint=folder)
"""


@pytest.mark.extended
@pytest.mark.parametrize("peft", [False, True], ids=["whole", "peft"])
@pytest.mark.timeout(600)
def test_a_planned_stop_repeats_no_step_and_the_trainers_tools_open_its_checkpoint(local, peft):
    volume = {"path": str(local.folder / "volume")}
    job = training.manifest(TRAINS, {"hold": True, "peft": peft}, checkpoint=volume)
    step, folder = training.stop_after(local, job, 5)

    # The script's own argument would fail, as there is no such checkpoint.
    options = {"peft": peft, "resume": True}
    run = local.run(training.manifest(TRAINS, options, checkpoint={"from": folder}))
    assert (first_steps(run), run.said(EQUAL)) == ([step], [0, 1]), run.output

    job = training.manifest(SCRIPT + OPENS, {"folder": folder, "peft": peft})
    del job["spec"]["checkpoint"]
    run = local.run(job)
    assert (first_steps(run), run.said(f"opened True {step}")) == ([step], [0, 1]), run.output


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_a_checkpoint_loads_into_other_ranks_but_not_into_other_shapes_or_over_a_newer_one(local):
    volume = {"path": str(local.folder / "volume")}
    job = training.manifest(TRAINS, {"hold": True, "rows": 14}, nodes=1, checkpoint=volume)
    step, folder = training.stop_after(local, job, 3)

    def go_on(nodes=1, code=0, **options):
        options = {"compare": False, "rows": 14} | options
        return local.run(training.manifest(TRAINS, options, nodes, {"from": folder}), code)

    saves = {"save_strategy": "steps", "save_steps": 20, "max_steps": 20}
    assert first_steps(go_on(nodes=2, arguments=saves)) == [step]
    own = local.folder / "out" / "checkpoint-20"
    assert first_steps(go_on(resume=str(own))) == [20]
    spoil = "from safetensors.torch import *; import sys; file = sys.argv[1]\n"
    spoil += "save_file({name: one * float('nan') for name, one in load_file(file).items()}, file)"
    local.spawn("python", "-c", spoil, own / "model.safetensors").finish()
    run = go_on(resume=str(own))
    assert first_steps(run) == [step]
    assert "checkpoint of step 20 has weights that are NaN" in run.warnings["CheckpointSkipped"]
    run = go_on(code=1, width=8)
    assert "StateMismatchError" in run.output
    assert "wte.weight had the shape [32, 16], and now has [32, 8]" in run.output
    assert first_steps(run) == []


TRAINS_TWICE = """
    trainer = build(max_steps=2)
    trainer.train()
    print("the first call has logged", len(trainer.state.log_history), "times in", ATTEMPT)
    compare(train, Trainer.train)
    if ATTEMPT == 1:
        os._exit(1)
"""


@pytest.mark.extended
def test_only_the_same_call_is_restored_and_also_once_it_has_finished(local):
    job = training.manifest(SCRIPT + TRAINS_TWICE, {"crashes": [2]}, nodes=1)
    job["spec"]["failurePolicy"]["maxRestarts"] = 2
    run = local.run(job)
    assert run.said(r"the first call has logged 3 times in \d") == [0, 0, 0], run.output
    assert run.said(EQUAL) == [0, 0]
    assert first_steps(run)[1] % training.STEPS_PER_EPOCH == 2


@pytest.mark.extended
@pytest.mark.parametrize(
    ("change", "obstacle"),
    [
        ("trainer.args.auto_find_batch_size = True", "auto_find_batch_size"),
        ("del Trainer.get_resumed_dataloader", "does not know the training loop of transformers"),
        ("from rankwise.resume.frameworks import data; del data.get_randomness", "cannot follow"),
    ],
    ids=["set-up", "version", "error"],
)
def test_what_cannot_be_resumed_is_named_and_trains_as_it_would(local, change, obstacle):
    source = f"""
    def changed(trainer, resume):
        {change}
        Trainer.train(trainer)
    changed.__wrapped__ = Trainer.train.__wrapped__
    compare(train, changed)
    """
    run = local.run(training.manifest(SCRIPT + source, {}, nodes=1))
    assert run.said(EQUAL) == [0]
    assert obstacle in run.warnings["NotResumable"]


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_the_example_ends_with_the_same_weights_after_a_crash(local):
    undisturbed, crashed = training.run_example(local, "trainer")
    assert len(crashed) == 2
    assert crashed == undisturbed
