"""Follows `Trainer.fit()`: commits after each step, and begins at the step that was restored.

A step is committed after the validation that follows it. For an epoch's last step that includes
the end of the epoch. A restored attempt begins its epoch as any other, so that the hooks for an
epoch's start have run, and then moves on to the batch at which it was.
"""

import copy
import os
from collections.abc import Callable, Iterable
from typing import Any

from rankwise.probe.work import WORK
from rankwise.protocol.work import Reason
from rankwise.resume import generators, objects, positions
from rankwise.resume.buckets import BucketOrders
from rankwise.resume.call import TrainingCall
from rankwise.resume.frameworks import data
from rankwise.resume.frameworks.lightning import obstacles, state
from rankwise.resume.frameworks.lightning.checkpoint import LightningCheckpoint
from rankwise.resume.frameworks.obstacles import in_optimizers
from rankwise.resume.frameworks.rank_files import OWN
from rankwise.resume.frameworks.training import Training

_Method = Callable[..., Any]


def run(fit: _Method, trainer: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    with Training("Trainer.fit()") as training:
        with training.guarded():
            if obstacle := obstacles.before_launch(trainer):
                training.leave_alone(obstacle)
            else:
                _Loop(trainer, training).install()
        return fit(trainer, *args, **options)


class _Loop:
    def __init__(self, trainer: Any, training: Training) -> None:
        self._trainer, self._training = trainer, training
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._connector = trainer._checkpoint_connector
        self._data, self._buckets = data.EpochData(), BucketOrders([])
        self._is_opened = False
        self._own: dict[str, Any] | None = None  # until training has reached its place again
        # With several optimizers `global_step` goes up by more than one, and the job's step by one.
        self._step: int | None = None
        self._committed = 0  # the `global_step`
        self._at_epoch: dict[str, Any] = {}

    def install(self) -> None:
        training, fit, epoch = self._training, self._fit, self._epoch
        training.wrap(self._connector, "_restore_modules_and_callbacks", self._restore_modules)
        training.wrap(self._connector, "restore_training_state", self._restore_training)
        training.wrap(fit, "run", self._run)
        training.after(fit, "_load_combined_loader_states", self._note_start_of_data)
        training.wrap(fit, "on_advance_start", self._begin_epoch)
        training.wrap(epoch, "on_run_start", self._begin_data)
        training.before(epoch, "advance", self._data.note_batch)
        training.after(epoch, "on_advance_end", self._after_batch)
        training.after(fit, "on_advance_end", lambda: self._commit(is_between_epochs=True))

    def _objects(self) -> list[Any]:
        return [self._trainer.strategy.model, *self._trainer.optimizers]

    @property
    def _loaders(self) -> list[Any]:
        return list(self._fit._combined_loader.flattened)

    # Before the first epoch

    def _restore_modules(self, real: _Method, /, *args: Any, **options: Any) -> None:
        training, connector = self._training, self._connector
        resumes, is_opened, self._is_opened = False, self._is_opened, True
        with training.guarded():
            resumes = not is_opened and self._open(*args, **options)
        if not resumes or not training.call or not training.call.offer:
            real(*args, **options)
            return
        with training.loading():
            saved, self._step = training.call.restore(), training.call.offer.step
            self._own, connector._loaded_checkpoint = saved[OWN], saved["checkpoint"]
            connector.restore_model()
            connector.restore_datamodule()
            state.adopt_best_models(self._trainer, saved["checkpoint"])
            connector.restore_callbacks()

    def _open(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> bool:
        """Returns whether the job's state takes the place of the script's own checkpoint."""
        import torch

        trainer, training = self._trainer, self._training
        if obstacle := obstacles.before_loading(trainer):
            training.leave_alone(obstacle)
            return False
        training.open(trainer.lightning_module, self._objects, LightningCheckpoint())

        def read_own() -> tuple[int, Iterable[Any]]:
            if not trainer.lightning_module.automatic_optimization:
                return -1, ()  # its steps cannot be compared with the job's
            own = torch.load(
                os.fspath(checkpoint_path), "cpu", weights_only=weights_only, mmap=True
            )
            return int(own["global_step"]), own["state_dict"].values()

        return training.resumes(read_own)

    def _restore_training(self, real: _Method, /) -> None:
        if not self._own:
            real()
            return
        with self._training.loading():
            if (call := self._training.call) and call.is_resized:
                self._follow_resize(call)
            real()
            for optimizer in self._trainer.optimizers:
                objects.match_strides(optimizer)
            state.load_progress(self._trainer, self._own)

    def _follow_resize(self, call: TrainingCall) -> None:
        checkpoint, configs = self._connector._loaded_checkpoint, self._trainer.lr_scheduler_configs
        saved = zip(configs, checkpoint.get("lr_schedulers", ()), strict=False)
        checkpoint["lr_schedulers"] = [
            positions.stretched(one.scheduler, its) for one, its in saved
        ]
        call.warn_of_resize(
            "the global batch and the steps in an epoch change with it; Lightning goes on at the "
            "same share of the same epoch; each rank has one former rank's buffers and generators"
        )

    def _run(self, real: _Method, /) -> None:
        trainer, training = self._trainer, self._training
        with training.guarded():
            self._committed, self._buckets = trainer.global_step, BucketOrders(self._objects()[:1])
            self._step = self._committed if self._step is None else self._step
            if own := self._own:
                state.load_progress(trainer, own)  # the sanity check has reset some of it
                state.load_metrics(trainer, own)
                trainer.should_stop = own["should_stop"]
            elif training.call and (obstacle := in_optimizers(trainer.optimizers)):
                training.leave_alone(obstacle)
        real()
        if own := self._own:  # no step was left, but the hooks for the end may not have run yet
            self._fit.on_run_start()
            generators.set_states(own["generators"])
            self._fit.on_run_end()

    # In each epoch

    def _begin_epoch(self, real: _Method, /) -> None:
        trainer, training, own = self._trainer, self._training, self._own
        if not own:
            with training.guarded():
                self._at_epoch = self._start_of_epoch()
            real()
            return
        with training.loading():
            self._buckets.restore(own["buckets"])
            state.load_modes(trainer, own)
            self._at_epoch = own["at_epoch"]
            self._fit._last_train_dl_reload_epoch = self._at_epoch["reloaded"]
            data.set_randomness(self._loaders, self._at_epoch["randomness"])
            for counts in self._fit.epoch_progress.total, self._fit.epoch_progress.current:
                counts.ready = counts.started = counts.processed
        if own["data"]:
            with state.unchanged(trainer):
                real()
        else:
            real()

    def _start_of_epoch(self) -> dict[str, Any]:
        reloaded = self._fit._last_train_dl_reload_epoch
        return {"randomness": data.get_randomness(self._loaders), "reloaded": reloaded}

    def _note_start_of_data(self) -> None:
        self._data.note_start(self._loaders)

    def _begin_data(self, real: _Method, /, fetcher: Any) -> None:
        own, self._own, training = self._own, None, self._training
        if own and own["data"]:
            with training.loading():
                self._epoch._restarting = True  # so that it makes no iterator of its own
                real(fetcher)
                self._resume_data(own, fetcher)
            return
        with training.guarded():
            # Lightning does not read a loader with a length to its end, so that one's state would
            # give an empty epoch. When it trains by steps, it loads that state all the same.
            is_by_steps = self._trainer.max_steps != -1 or self._fit.max_batches == float("inf")
            if own and is_by_steps and own["length"] == self._fit.max_batches:
                self._fit._combined_loader._load_state_dicts(_loader_states(own))
            # Otherwise Lightning goes on with the iterator that it made with the loaders.
            if self._trainer.current_epoch and not (
                self._fit.is_resuming or self._epoch.restarting
            ):
                self._note_start_of_data()
        real(fetcher)

    def _resume_data(self, own: dict[str, Any], fetcher: Any) -> None:
        trainer, place = self._trainer, own["data"]
        state.load_progress(trainer, own)
        counts, then, now = self._epoch.batch_progress.current, own["length"], self._fit.max_batches
        states = _loader_states(own)
        if then != now and float("inf") not in (then, now):  # as with another number of ranks
            batches = counts.ready * now // then
            batches -= batches % trainer.accumulate_grad_batches
            vars(counts).update(dict.fromkeys(vars(counts), batches))
            place = place | {"batches": batches}
            pairs = zip(self._loaders, states, strict=False)
            states = [positions.at_batch(loader, its, batches) for loader, its in pairs]
        if len(states) == len(self._loaders) and self._load_loaders(states, fetcher):
            fetcher.batches, self._data.state = own["prefetched"], place
        else:
            self._data.go_back(place, self._loaders, lambda: iter(fetcher))
        fetcher.fetched = counts.ready + len(fetcher.batches)
        state.load_modes(trainer, own)
        state.load_sums(trainer, own, self._training)
        generators.set_states(own["generators"])

    def _load_loaders(self, states: list[Any], fetcher: Any) -> bool:
        """Returns False if a loader refuses the state of another number of ranks."""
        combined, call = self._fit._combined_loader, self._training.call
        fresh = copy.deepcopy(combined._state_dicts()) if call and call.is_resized else None
        try:
            combined._load_state_dicts(states)
            fetcher.iterator = iter(combined)
            fetcher.reset()
        except Exception as error:
            if fresh is None:
                raise
            combined._load_state_dicts(fresh)
            WORK.warn(
                Reason.NOT_RESUMABLE,
                "a loader is read again from the start of the epoch, since it refuses a state from "
                f"another number of ranks ({type(error).__name__}: {error})",
            )
            return False
        return True

    def _after_batch(self) -> None:
        if not self._epoch._is_training_done and not (
            self._trainer.should_stop and self._fit._can_stop_early
        ):
            self._commit(is_between_epochs=False)

    def _commit(self, is_between_epochs: bool) -> None:
        if self._trainer.global_step != self._committed:
            self._committed, self._step = self._trainer.global_step, (self._step or 0) + 1
            self._training.commit(self._step, lambda: self._state(is_between_epochs))

    def _state(self, is_between_epochs: bool) -> dict[str, Any]:
        is_stateful = all(hasattr(loader, "load_state_dict") for loader in self._loaders)
        own = {
            "generators": generators.get_states(),
            "buckets": self._buckets.state(),
            "length": self._fit.max_batches,
            "at_epoch": self._start_of_epoch() if is_between_epochs else self._at_epoch,
            "data": None if is_between_epochs else self._data.state,
            # Lightning reads one batch ahead of a loader that has no length.
            "prefetched": self._fit._data_fetcher.batches if is_stateful else [],
        }
        return state.take(self._trainer, own)


def _loader_states(own: dict[str, Any]) -> list[Any]:
    return list(own["loop"]["state_dict"].get("combined_loader", ()))
