"""Which metrics show, and which raise an alarm, from a rank to the coordinator."""

from math import inf, nan

import pytest

from rankwise.coordinator.progress import ProgressTracker
from rankwise.probe.scalars import Origin, Scalars
from rankwise.probe.steps import Steps
from rankwise.protocol.history import History
from rankwise.protocol.progress import MAX_NOT_FINITE, NotFinite, ProgressSample, combine


@pytest.mark.parametrize(
    ("origin", "name", "values", "since"),
    [
        (Origin.REPORT, "loss", [1, nan, nan], 2),
        (Origin.REPORT, "loss", [inf], 1),
        (Origin.REPORT, "loss", [1, nan, 1], None),
        (Origin.TRACKER, "accuracy", [nan], 1),
        (Origin.FRAMEWORK, "eval_iou_unlabeled", [nan] * 3, None),
        (Origin.FRAMEWORK, "eval_iou_cat", [0.5, nan], 2),
        (Origin.FRAMEWORK, "eval_loss", [nan], 1),
        (Origin.TRACKER, "value_estimate", [nan], 1),
        (Origin.REPORT, "eval_score", [nan], 1),
        (Origin.TRACKER, "perplexity", [9, inf, inf], 2),
        (Origin.TRACKER, "best_val_loss", [inf] * 50, None),
        (Origin.TRACKER, "best_reward", [-inf, -inf, 3], None),
        (Origin.FRAMEWORK, "grad_norm", [inf, nan] * 8 + [1, inf], None),
        (Origin.FRAMEWORK, "grad_norm", [1] + [nan] * 25, 2),
        (Origin.STEP, "loss", [1, nan, nan, 1, nan], None),
        (Origin.STEP, "loss", [1] + [nan] * 5, 2),
    ],
)
def test_only_values_that_a_healthy_job_lacks_raise_an_alarm(origin, name, values, since):
    scalars = Scalars()
    for step, value in enumerate(values, 1):
        scalars.note(origin, name, value, step)
    assert scalars.not_finite(3) == ((NotFinite(name, 3, since),) if since else ())
    assert scalars.shown() == ({name: values[-1]} if -inf < values[-1] < inf else {})


def test_a_loss_that_the_logs_hide_has_no_value_unless_the_script_reports_one():
    scalars = Scalars()
    for step in range(1, 9):
        scalars.note(Origin.STEP, "loss", nan, step)
        scalars.note(Origin.FRAMEWORK, "loss", 0.0, step)
    assert (scalars.shown(), scalars.not_finite(0)) == ({}, (NotFinite("loss", 0, 1),))
    scalars.note(Origin.REPORT, "loss", 2.0, 9)
    assert (scalars.shown(), scalars.not_finite(0)) == ({"loss": 2.0}, ())


@pytest.mark.parametrize("value", [1.0, nan])
def test_nothing_crowds_out_the_loss(value):
    ranks = [Steps(), Steps()]
    for index in range(1000):
        for steps in ranks:
            steps.scalars.note(Origin.TRACKER, f"a{index}/loss", value, 1)
    ranks[1].scalars.note(Origin.TRACKER, "train/loss", value, 2)
    ranks[1].report(None, {"zeta": value})
    sample = combine([steps.progress() for steps in ranks])
    if value == 1:
        assert len(sample.metrics) == 16
        assert {"train/loss", "zeta"} <= sample.metrics.keys()
    else:
        assert (len(sample.not_finite), sample.not_finite[0].name) == (MAX_NOT_FINITE, "train/loss")


def test_a_nan_before_the_first_commit_after_a_restore_has_the_true_step():
    steps = Steps()
    steps.restore(783)
    steps._count(optimizer=object())
    steps.report(None, {"loss": nan})
    assert [one.step for one in steps.progress().not_finite] == [784]


def test_a_report_on_any_rank_wins_and_a_step_of_another_kind_has_no_total():
    ranks = [Steps(), Steps()]
    for steps in ranks:
        steps.follow(300, 1000)
        steps.scalars.note(Origin.FRAMEWORK, "loss", 1.0, 300)
    assert combine([steps.progress() for steps in ranks]).total_steps == 1000
    ranks[1].report(7, {"loss": 2.0})
    sample = combine([combine([steps.progress()]) for steps in ranks])
    assert (sample.step, sample.total_steps, sample.metrics) == (7, None, {"loss": 2.0})


def test_the_coordinator_names_the_first_rank_to_go_bad_and_gives_the_time_left():
    tracker, early = ProgressTracker(), NotFinite("loss", 9, 40)
    for node, bad in enumerate([(), (NotFinite("loss", 4, 41),), (early,)]):
        metrics = {"lr": 0.1} if bad else {"loss": 1.0}
        usual = {"step": 50, "rate": 2.0, "total_steps": 1000}
        tracker.update(node, ProgressSample(**usual, metrics=metrics, not_finite=bad), 0)
    progress = tracker.progress(History(), 1, is_stepping=True)
    assert (progress.metrics, progress.not_finite) == ({"lr": 0.1}, (early,))
    assert (progress.total_steps, progress.seconds_left) == (1000, 480)
    assert tracker.progress(History(), 1, is_stepping=False).seconds_left is None
    tracker.begin_attempt(2)
    assert tracker.progress(History(), 3, is_stepping=True) is None
