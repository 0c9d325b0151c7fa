"""Follows `Trainer.train()`: commits after each step, and begins at the step that was restored.

A step is committed once the Trainer has logged, evaluated and saved for it. For an epoch's last
step that includes the end of the epoch, so that a restored attempt simply begins the next one.
"""

import inspect
import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rankwise.resume import generators
from rankwise.resume.buckets import BucketOrders
from rankwise.resume.frameworks import data
from rankwise.resume.frameworks.rank_files import OWN
from rankwise.resume.frameworks.trainer import obstacles, resizing, state
from rankwise.resume.frameworks.trainer.checkpoint import TrainerCheckpoint
from rankwise.resume.frameworks.training import Training

# In place of a folder, so that the Trainer begins an epoch in the middle. It is never read.
_FROM_RANKWISE = "<rankwise>"
_Method = Callable[..., Any]


def run(train: _Method, trainer: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    with Training("Trainer.train()") as training:
        with training.guarded():
            given = inspect.signature(train).bind(trainer, *args, **options)
            if obstacle := obstacles.find(trainer, given.arguments.get("trial")):
                training.leave_alone(obstacle)
            elif _Loop(trainer, training).open(given.arguments.get("resume_from_checkpoint")):
                given.arguments["resume_from_checkpoint"] = None
                args, options = given.args[1:], given.kwargs
        return train(trainer, *args, **options)


class _Loop:
    def __init__(self, trainer: Any, training: Training) -> None:
        self._trainer, self._training, self._kind = trainer, training, TrainerCheckpoint()
        self._data, self._buckets = data.EpochData(), BucketOrders([])
        self._resumes = False
        self._saved: dict[str, Any] | None = None  # until training has reached its place again
        self._loader: Any = None
        self._sizes: tuple[int | None, ...] = ()  # all that decides which batches a step takes
        self._replanned: tuple[int, ...] | None = None  # the Trainer's values, after a resize
        self._steps_per_epoch = self._committed = 0
        self._epoch: int | None = None
        self._step_at_epoch = 0  # the global step from which the epoch began
        self._at_epoch: dict[str, Any] = {}  # the randomness before the epoch began

    def open(self, resume_argument: Any) -> bool:
        """Returns whether the job's state takes the place of the script's own checkpoint."""
        trainer, training = self._trainer, self._training
        training.open(trainer.model, self._objects, self._kind)
        if not training.call:
            return False
        self._resumes = training.resumes(lambda: _read_own(resume_argument, trainer.args))
        training.wrap(trainer, "set_initial_training_values", self._note_sizes)
        training.wrap(trainer, "_init_training_state", self._init_state)
        training.after(trainer, "_prepare_for_training", self._after_preparing)
        training.after(trainer.callback_handler, "on_train_begin", self._after_train_begins)
        training.wrap(trainer, "_evaluate", self._evaluate)
        training.before(trainer.callback_handler, "on_epoch_begin", self._before_epoch)
        training.wrap(trainer, "_run_epoch", self._run_epoch)
        training.wrap(trainer, "get_resumed_dataloader", self._get_resumed_loader)
        training.wrap(trainer, "_load_rng_state", _unless_from_rankwise)
        training.after(trainer, "_maybe_log_save_evaluate", self._after_step)
        return self._resumes

    def _objects(self) -> list[Any]:
        trainer = self._trainer
        return [trainer.model_wrapped, getattr(trainer.optimizer, "optimizer", trainer.optimizer)]

    # Before the first epoch

    def _note_sizes(self, real: _Method, /, *args: Any, **options: Any) -> Any:
        """Also reads the state, since after a resize that decides how many steps are left."""
        values, training = real(*args, **options), self._training
        with training.guarded():
            arguments, loader = self._trainer.args, options.get("dataloader", args and args[-1])
            batch = arguments.train_batch_size, arguments.gradient_accumulation_steps
            self._sizes = arguments.world_size, *batch, values[1], values[-1]
            if training.call and self._resumes:
                with training.loading():
                    self._saved = saved = training.call.restore()
                    self._follow_resize(saved[OWN], resizing.Values(*values), loader)
            values = self._replanned or values
            self._steps_per_epoch = values[1]
        return values

    def _follow_resize(self, own: dict[str, Any], values: resizing.Values, loader: Any) -> None:
        """Changes the saved place to one in today's epoch, if the job has ever been resized."""
        call, replanned = self._training.call, own.get("replanned")
        if own["sizes"] == self._sizes:
            self._replanned = replanned
        elif call and (call.is_resized or replanned):
            has_length = sys.modules["transformers.trainer"].has_length(loader)
            steps = resizing.steps_into_epoch(own["steps"], math.prod(own["sizes"][:3]), values)
            steps = min(steps, values.steps_per_epoch - 1) if has_length else steps
            own |= {"sizes": self._sizes, "steps": steps, "data": None}
            place = own["state"]["global_step"], own["epoch"], steps
            values = resizing.replan(values, self._trainer.args, has_length, *place)
            self._replanned = tuple(values)
            if call.is_resized:
                call.warn_of_resize(
                    f"the global batch is now {values.global_batch}; the Trainer goes on at the "
                    f"same sample of the same epoch, and it and its schedule end at step "
                    f"{values.max_steps}; each rank has one former rank's buffers and generators"
                )

    def _init_state(self, real: _Method, /, *args: Any, **options: Any) -> Any:
        """Returns the epoch to begin with, and the number of its batches that are done."""
        place, trainer = real(*args, **options), self._trainer
        if saved := self._saved:
            with self._training.loading():
                state.load_progress(trainer, saved)
                place = self._place_of(saved[OWN])
        self._committed = trainer.state.global_step
        return place

    def _place_of(self, own: dict[str, Any]) -> tuple[int, int]:
        progress, arguments = self._trainer.state, self._trainer.args
        if own["is_stopped_early"] or progress.global_step >= progress.max_steps:
            return progress.num_train_epochs, 0
        epoch, steps = own["epoch"], own["steps"]
        if own["sizes"] != self._sizes:  # the Trainer's own rule, for edited arguments
            epoch, steps = divmod(progress.global_step, self._steps_per_epoch)
            own["data"] = None
        return epoch, 0 if arguments.ignore_data_skip else steps * self._accumulation

    def _after_preparing(self) -> None:
        trainer, training = self._trainer, self._training
        self._loader = trainer.callback_handler.train_dataloader
        self._buckets = BucketOrders([trainer.model_wrapped])
        if self._saved and training.call:
            with training.loading():
                state.load_objects(trainer, self._saved, training.call.origin)
                self._buckets.restore(self._saved[OWN]["buckets"])
        self._kind.describe(trainer)

    def _after_train_begins(self) -> None:
        if self._saved:
            state.load_logging(self._trainer, self._saved)
            state.load_callbacks(self._trainer, self._saved)
            state.start_evaluation_workers(self._trainer, self._saved)
            generators.set_states(self._saved[OWN]["generators"])
            if self._place_of(self._saved[OWN])[0] >= self._trainer.state.num_train_epochs:
                self._saved = None

    def _evaluate(self, real: _Method, /, *args: Any, **options: Any) -> Any:
        """`eval_on_start` has been done by the attempt that began at the start."""
        return {} if self._resumes and self._epoch is None else real(*args, **options)

    # In each epoch

    def _before_epoch(self) -> None:
        if self._saved:
            data.set_randomness([self._loader], self._saved[OWN]["at_epoch"])
        self._at_epoch = data.get_randomness([self._loader])

    def _run_epoch(self, real: _Method, /, *args: Any, **options: Any) -> Any:
        training = self._training
        with training.guarded():
            self._epoch, is_first = options["epoch"], options["epoch"] == options["epochs_trained"]
            batches = options["steps_trained_in_current_epoch"] if is_first else 0
            self._step_at_epoch = self._trainer.state.global_step - batches // self._accumulation
            if self._saved and batches:
                state.load_callbacks(self._trainer, self._saved)  # `on_epoch_begin` has run twice
                options["resume_from_checkpoint"] = _FROM_RANKWISE
            else:
                self._saved = None
            options["train_dataloader"] = _Loader(options["train_dataloader"], self._begin_data)
        result = real(*args, **options)
        with training.guarded():
            self._commit(is_between_epochs=True)
        return result

    def _get_resumed_loader(self, real: _Method, /, loader: Any, batches: int) -> Any:
        if not isinstance(loader, _Loader):
            return real(loader, batches)
        base = sys.modules["transformers.trainer"].Trainer.get_resumed_dataloader
        if self._saved and self._saved[OWN]["data"] and getattr(real, "__func__", None) is base:
            return _Loader(loader.real, self._resume_data)
        return _Loader(real(loader.real, batches), lambda rest: self._begin_data(rest, batches))

    def _begin_data(self, loader: Any, skipped: int = 0) -> Iterator[Any]:
        with self._training.guarded():
            if self._saved:
                generators.set_states(self._saved[OWN]["generators"])
                self._saved = None
            self._data.note_start([self._loader], skipped)
        return self._followed(iter(loader))

    def _resume_data(self, loader: Any) -> Iterator[Any]:
        assert self._saved
        own, self._saved = self._saved[OWN], None
        with self._training.loading():
            batches = self._data.go_back(own["data"], [loader], lambda: iter(loader))
            generators.set_states(own["generators"])
        return self._followed(batches)

    def _followed(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self._training.guarded():
                self._data.note_batch()
            try:
                yield next(batches)
            except StopIteration:
                return

    def _after_step(self) -> None:
        if self._epoch is None:
            self._training.leave_alone(f"{type(self._trainer).__name__} has its own training loop")
            return
        control = self._trainer.control
        is_last = self._trainer.state.global_step - self._step_at_epoch >= self._steps_per_epoch
        if not (is_last or control.should_epoch_stop or control.should_training_stop):
            self._commit(is_between_epochs=False)

    def _commit(self, is_between_epochs: bool) -> None:
        step = self._trainer.state.global_step
        if step != self._committed and self._training.call:
            self._committed = step
            self._training.commit(step, lambda: self._state(is_between_epochs))

    def _state(self, is_between_epochs: bool) -> dict[str, Any]:
        trainer, progress, epoch = self._trainer, self._trainer.state, self._epoch or 0
        is_early = progress.global_step < progress.max_steps
        own = {
            "generators": generators.get_states(),
            "gpu": trainer.args.device.index or 0,
            "buckets": self._buckets.state(),
            "sizes": self._sizes,
            "replanned": self._replanned,
            "is_stopped_early": trainer.control.should_training_stop and is_early,
            "epoch": epoch,
            "steps": progress.global_step - self._step_at_epoch,
            "at_epoch": self._at_epoch,
            "data": self._data.state,
        }
        if is_between_epochs:
            at_epoch = data.get_randomness([self._loader])
            own |= {"epoch": epoch + 1, "steps": 0, "at_epoch": at_epoch, "data": None}
        return state.take(trainer, own)

    @property
    def _accumulation(self) -> int:
        return int(self._trainer.args.gradient_accumulation_steps)


class _Loader:
    """The training loader, with another way to begin a pass over it."""

    def __init__(self, real: Any, begin: Callable[[Any], Iterator[Any]]) -> None:
        self.real, self._begin = real, begin

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __len__(self) -> int:
        return len(self.real)

    def __iter__(self) -> Iterator[Any]:
        return self._begin(self.real)


def _unless_from_rankwise(real: _Method, /, checkpoint: Any) -> None:
    if checkpoint != _FROM_RANKWISE:
        real(checkpoint)


def _read_own(folder: Any, args: Any) -> tuple[int, Iterator[Any]]:
    """The step and the weights of the script's own checkpoint. The files are only mapped."""
    from safetensors.torch import load_file

    if folder is True:
        folder = sys.modules["transformers.trainer"].get_last_checkpoint(args.output_dir)
    step = int(json.loads(Path(folder, "trainer_state.json").read_bytes())["global_step"])
    files = Path(folder).glob("*.safetensors")
    return step, (weight for file in files for weight in load_file(file).values())
