"""What the coordinator makes of the ranks' saves and loads."""

from dataclasses import replace

import pytest

from rankwise.coordinator.work import SAVE_SECONDS, Warnings, WorkLedger
from rankwise.protocol.history import History
from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.protocol.work import (
    MAX_WARNINGS,
    JobWarning,
    Resumption,
    ScriptSave,
    WorkSample,
    combine_work,
)

SAVE = ScriptSave(attempt=0, step=200, path="/out/ckpt.pt", time=50.0, first_time=40.0)
CRASH = Verdict(Cause.EXCEPTION, "ValueError: no luck")
NOT_FOUND = Verdict(Cause.EXCEPTION, "FileNotFoundError: /out/ckpt.pt")


def sample(step=None, stepping=5.0, **work):
    return ProgressSample(step=step, rate=2.0, stepping=stepping, work=WorkSample(step, **work))


class Job:
    """Drives a ledger as the coordinator does."""

    def __init__(self, has_resume_args=False, has_checkpoint=False):
        self.warnings = Warnings()
        self.ledger = WorkLedger(self.warnings, has_resume_args, has_checkpoint)
        self.history = History(stepping_seconds=1000.0)
        self.begin()

    def begin(self):
        self.history = replace(self.history, attempt=self.history.attempt + 1)
        self.ledger.begin_attempt(self.history)

    def update(self, sample, now=0.0):
        self.history = self.ledger.update(self.history, sample, now)

    def restart(self, sample, verdict=CRASH, is_whole=True):
        """Ends the attempt and begins the next. Returns whether its failure was excused."""
        history = self.ledger.end_attempt(self.history, sample, is_whole)
        history = replace(history, has_stepped=history.has_stepped or sample.step is not None)
        excused = verdict and self.ledger.excuse(history, verdict, sample)
        self.history = history.record(verdict) if verdict else history.stop_without_failure()
        self.begin()
        return bool(excused)

    @property
    def cost(self):
        return [(failure.resumed_from, failure.lost_steps) for failure in self.history.failures]


@pytest.mark.parametrize(
    ("work", "cost", "reasons"),
    [
        ({"resumed": Resumption("Script", 200)}, ("Script", 87), []),
        ({"resumed": Resumption("Script"), "reported_start": 100}, ("Script", 187), []),
        ({"resumed": Resumption("Script")}, ("Script", None), []),
        ({"resumed": Resumption("Memory", 287)}, ("Memory", 0), []),
        ({}, ("Nothing", 287), ["StartedOver"]),
    ],
)
def test_a_failure_is_given_its_cost_once_the_next_attempt_steps(work, cost, reasons):
    job = Job()
    job.restart(sample(287, saved=SAVE))
    job.update(sample(**work))
    assert job.cost == [(None, None)]
    job.update(sample(300, **work))
    assert (job.cost, list(job.warnings)) == ([cost], reasons)
    assert job.history.work.lost_seconds == (cost[1] or 0) / 2


def test_a_dummy_step_before_the_load_is_not_taken_for_starting_over():
    job = Job()
    job.restart(sample(287, saved=SAVE))
    job.update(sample(1, stepping=0.0))
    job.update(sample(210, resumed=Resumption("Script", 200)))
    assert (job.cost, job.warnings) == ([("Script", 87)], {})


def test_starting_over_says_what_was_not_read_and_what_to_do():
    job = Job()
    job.restart(sample(287, saved=replace(SAVE, is_ephemeral=True)))
    job.update(sample(5))
    message = job.warnings["StartedOver"].message
    assert "it has not read /out/ckpt.pt, which attempt 0 saved at step 200" in message
    assert "save to a volume" in message


@pytest.mark.parametrize(
    ("has_resume_args", "cost"), [(False, ("Nothing", 9)), (True, (None, None))]
)
def test_a_script_that_may_save_unseen_is_not_said_to_have_started_over(has_resume_args, cost):
    job = Job(has_resume_args)
    job.restart(sample(9))
    job.update(sample(5))
    assert (job.cost, job.warnings) == ([cost], {})


def test_steps_are_lost_only_once_when_attempts_fail_before_stepping():
    job = Job()
    job.restart(sample(287, saved=SAVE))
    job.restart(sample())
    job.update(sample(210, resumed=Resumption("Script", 200)))
    assert job.cost == [("Script", 87), ("Script", 0)]


def test_the_cost_is_unknown_if_the_last_samples_were_lost():
    job = Job()
    job.restart(sample(saved=SAVE), is_whole=False)
    job.update(sample(210, resumed=Resumption("Script", 200)))
    assert job.cost == [("Script", None)]


def test_a_suspension_that_loses_steps_is_warned_of():
    job = Job()
    job.restart(sample(287, saved=SAVE), verdict=None)
    job.update(sample(210, resumed=Resumption("Script", 200)))
    assert "so 87 steps must be taken again" in job.warnings["StepsLost"].message


def test_steps_that_had_diverged_are_not_blamed_on_the_stop():
    job = Job()
    job.restart(sample(287, warnings=(JobWarning("Diverged", "NaN"),)), verdict=None)
    job.update(sample(210, resumed=Resumption("Memory", 200)))
    assert job.warnings["StepsLost"].message.endswith("the weights had turned NaN after that step")


def test_saves_enter_the_history_at_a_limited_rate_and_at_the_end():
    job, steps = Job(), []
    for step, now in [(1, 0.0), (2, 1.0), (3, SAVE_SECONDS)]:
        job.update(sample(step, saved=replace(SAVE, step=step, time=50.0 + step)), now)
        steps.append(job.history.work.script_save.step)
    job.restart(sample(4, saved=replace(SAVE, step=4, time=60.0)))
    assert [*steps, job.history.work.script_save.step] == [1, 1, 3, 4]


def test_resume_args_are_withheld_after_nothing_was_found_until_steps_are_taken():
    job = Job(has_resume_args=True)
    assert not job.ledger.resumes(job.history)
    job.restart(sample(9))
    assert job.ledger.resumes(job.history)
    assert job.restart(sample(), NOT_FOUND)
    assert (job.ledger.resumes(job.history), list(job.warnings)) == (False, ["NothingToResume"])
    assert not job.restart(sample(), NOT_FOUND)
    job.restart(sample(9))
    assert job.ledger.resumes(job.history)


@pytest.mark.parametrize(
    ("saved", "second", "verdict", "is_excused"),
    [
        (replace(SAVE, is_ephemeral=True), sample(), NOT_FOUND, True),
        (SAVE, sample(), NOT_FOUND, False),
        (None, sample(3), NOT_FOUND, False),
        (None, sample(), CRASH, False),
    ],
)
def test_only_a_checkpoint_that_may_well_be_missing_is_excused(saved, second, verdict, is_excused):
    job = Job(has_resume_args=True)
    job.restart(sample(287, saved=saved))
    assert job.restart(second, verdict) == is_excused


def test_a_repeated_warning_keeps_its_time_and_their_number_is_bounded():
    warnings = Warnings()
    for message, time in [("first", "1"), ("second", "2"), ("second", "3")]:
        warnings.add(JobWarning("Reason", message, time))
    for number in range(2 * MAX_WARNINGS):
        warnings.add(JobWarning(str(number), ""))
    assert (warnings["Reason"].time, len(warnings)) == ("2", MAX_WARNINGS)


def test_of_the_ranks_saves_that_of_a_rank_which_knows_the_step_counts():
    """Only the rank whose file was the latest can tell the step that it has resumed from."""
    knows, counts = replace(SAVE, step=250), replace(SAVE, step=50, time=51.0, first_time=39.0)
    combined = combine_work([WorkSample(saved=knows), WorkSample(saved=counts)])
    assert combined.saved == replace(knows, first_time=39.0)


@pytest.mark.parametrize(
    ("has_checkpoint", "is_committed", "stepping", "reasons"),
    [
        (True, False, 60, ["NotResumable"]),
        (True, False, 2, []),
        (True, True, 60, []),
        (False, False, 60, []),
    ],
)
def test_a_script_that_makes_no_use_of_spec_checkpoint_is_warned(
    has_checkpoint, is_committed, stepping, reasons
):
    job = Job(has_checkpoint=has_checkpoint)
    job.update(sample(100, stepping, is_committed=is_committed))
    assert list(job.warnings) == reasons
