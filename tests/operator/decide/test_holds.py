from rankwise.protocol.history import History, Hold
from rankwise.protocol.messages import Phase, Report
from rankwise.protocol.verdict import Cause, Verdict
from rankwise_operator.decide import times
from rankwise_operator.decide.status import events, gather_history, is_true
from rankwise_operator.decide.steps import CoordinatorView, next_step
from tests.support.jobs import stored
from tests.support.pods import RUNNING, pod

STARTED = {"phase": "Running", "attempt": 0, "incarnations": "1x1", "startTime": times.show(0)}
FAILED = History(0, failures=(Verdict(Cause.EXIT_CODE, "oops"),), hold=Hold(0, 50, "none left"))
POLICY = {"holdSeconds": 100}


def after(status, now, view=None, pods=None, **spec):
    job = stored(status=status, failurePolicy=POLICY, **spec)
    step = next_step(job, [pod(RUNNING)] if pods is None else pods, view, now)
    return (step.after(None).conclude() if hasattr(step, "conclude") else step).status


def held():
    report = Report(Phase.RESTARTING, "none left: oops", FAILED)
    return after(STARTED, 60, CoordinatorView(report, is_connected=True))


def test_status_says_that_a_job_is_held_until_when_and_what_to_do():
    status = held()
    assert (status.phase, status.hold.until) == ("Held", times.show(150))
    assert is_true(status, "Held")
    assert status.message.endswith("`rankwise shell`, `sync` or `restart`; none left: oops")
    assert "Held" in [event.reason for event in events(stored(status=STARTED).status, status)]


def test_a_new_operator_leaves_a_held_status_as_it_is():
    assert after(held().manifest(), 70, CoordinatorView(is_first_dial_pending=True)) == held()


def test_a_held_job_without_pods_stays_held_and_then_fails():
    assert after(held().manifest(), 200, pods=[]).phase == "Held"
    status = after(held().manifest(), 300, pods=[])
    assert (status.phase, status.hold, is_true(status, "Held")) == ("Failed", None, False)
    assert status.message.startswith("none left: ")


def test_the_operator_does_not_fail_a_held_job_that_has_a_new_revision():
    assert not after(held().manifest(), 300, pods=[], revision=1).is_final


def test_a_suspension_ends_a_hold():
    status = after(held().manifest(), 70, suspend=True)
    assert (status.phase, status.hold) == ("Suspended", None)
    assert not gather_history(status, [], Report(Phase.RESTARTING, "", FAILED)).current_hold
