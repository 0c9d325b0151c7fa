import math

import pytest

from rankwise.protocol import codec
from rankwise.protocol.config import Handover
from rankwise.protocol.history import History
from rankwise.protocol.messages import Phase, Report, TerminationMessage
from rankwise.protocol.verdict import MESSAGE_BYTES, OUTPUT_BYTES, Verdict
from rankwise_operator.decide import incarnations, outcome, status, times
from rankwise_operator.decide.cleanup import cleanup
from rankwise_operator.decide.pod_failure import explain_failure
from rankwise_operator.decide.pods import owned
from rankwise_operator.decide.replacement import TERMINATING_MARGIN_SECONDS, pods_to_create
from rankwise_operator.plan.objects import NewPod
from tests.support.jobs import stored
from tests.support.pods import JOB, exited, pod

RUNNING = {"running": {}}


def test_a_live_pod_is_left_alone():
    assert pods_to_create(JOB, [pod(RUNNING)], History()) == []


def test_a_dead_trainer_is_replaced_at_once_even_if_a_sidecar_runs_on():
    dead = pod(exited(reason="OOMKilled"))
    [planned] = pods_to_create(JOB, [dead], History(attempt=0))
    known = planned.pod.handover.predecessor
    assert (planned.pod.incarnation, planned.not_before, known.gone) == (1, 0, True)
    assert known.verdict.cause == "HostOutOfMemory"
    assert known.verdict.message == f"pod {dead.name} was killed for memory; its limit is 1Gi"
    assert cleanup(JOB, [dead], 0).end == [dead]
    assert cleanup(JOB, [dead, pod(RUNNING, planned.pod)], 0).end == [dead]


def test_a_pod_that_stays_terminating_gets_a_bounded_wait():
    [planned] = pods_to_create(JOB, [pod(RUNNING, deleted=30)], History(attempt=0))
    assert planned.not_before == 30 + TERMINATING_MARGIN_SECONDS
    assert not planned.pod.handover.predecessor.gone


def test_a_vanished_pods_name_is_never_used_again():
    job = stored(nodes=3, status={"incarnations": "1x1,3x1,0x1"})
    wanted = [planned.pod for planned in pods_to_create(job, [pod(RUNNING)], History())]
    assert [(it.node, it.incarnation) for it in wanted] == [(1, 3), (2, 0)]
    assert incarnations.encode([1, 1, 1, 2]) == "1x3,2x1"


def test_a_false_start_backs_off_and_passes_on_what_it_was_told():
    [second] = pods_to_create(JOB, [pod(exited(reason="OOMKilled"))], History(attempt=0))
    rejected = pod(new=second.pod, phase="Failed", reason="UnexpectedAdmissionError")
    [third] = pods_to_create(JOB, [rejected], History(attempt=0))
    assert (third.not_before, third.pod.false_starts) == (2, 1)
    assert third.pod.handover.predecessor == second.pod.handover.predecessor
    assert outcome.from_false_starts(JOB, [rejected]) is None
    last = pod(new=NewPod(0, 11, false_starts=10), phase="Failed", reason="OutOfcpu")
    assert "11 pods ended before starting a rank" in outcome.from_false_starts(JOB, [last]).message


def test_an_eviction_is_not_the_jobs_fault():
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    verdict = explain_failure(pod(exited(), conditions=[condition]))
    assert (verdict.is_disruption, verdict.node_name) == (True, "gpu-17")
    assert "PreemptionByScheduler" in verdict.message


def test_the_outcome_survives_a_termination_message_cut_anywhere_after_it():
    verdict = Verdict(
        "ExitCode", "m" * MESSAGE_BYTES, 3, 1, 1, "gpu-17", 1, last_output="o" * OUTPUT_BYTES
    )
    whole = TerminationMessage(
        Phase.FAILED, True, History(3, 3, 0, (verdict,)), f"no restarts left: {verdict}"
    )
    text = codec.dumps(whole)
    assert len(text) < 1400
    assert pod(exited(text)).termination_message == whole
    for end in range(len('{"outcome":"Failed"'), len(text)):
        note = pod(exited(text[:end])).termination_message
        assert note.outcome == Phase.FAILED
        assert (note.history.attempt, note.history.restarts) in [(3, 3), (-1, 0)]


@pytest.mark.parametrize("text", ["", "Traceback {", '{"loss": 1}', '{"outcome": 3}', "{" * 4000])
def test_other_last_words_are_no_note(text):
    assert pod(exited(text)).termination_message is None


def test_a_pod_with_copied_labels_is_not_adopted():
    assert owned([pod().manifest], "another uid") == []


def test_a_report_is_untrusted_text():
    verdict = Verdict("ExitCode", "\x1b[2J" + "x" * 50_000, last_output="y" * 50_000)
    report = Report(Phase.RUNNING, "two\nlines" + "z" * 50_000, History(1, 1, 0, (verdict,)))
    written = status.ongoing(JOB, report, 0)
    assert written.message.startswith("two lines")
    assert written.failures[0].message.startswith("xxx")
    assert len(written.model_dump_json()) < 4000


def test_an_unchanged_job_gets_an_unchanged_status_and_no_events():
    report = Report(Phase.RUNNING, "running", History(1, 1, 0, (Verdict("Signal", "killed"),)))
    first = status.ongoing(JOB, report, 0)
    job = stored(status=first.manifest())
    history = status.gather_history(job.status, [], report)
    assert status.ongoing(job, Report(Phase.RUNNING, "running", history), 99) == job.status
    assert [it.reason for it in status.events(JOB.status, first)] == ["Signal", "Restarted"]
    assert list(status.events(first, job.status)) == []


def test_readiness_that_lags_behind_a_settled_attempt_invents_no_new_one():
    ready = {"containerStatuses": [{"name": "trainer", "state": RUNNING, "ready": True}]}
    settled = History(0, 0, 1, (Verdict("Disrupted"),))
    successor = NewPod(0, 1, Handover(History(attempt=0)))
    for new, history, expected in [
        (NewPod(0), History(), (Phase.RUNNING, 0)),
        (NewPod(0), settled, (Phase.RESTARTING, 0)),
        (successor, settled, (Phase.RUNNING, 1)),
    ]:
        report = status.infer_report(JOB, {0: pod(new=new, **ready)}, history)
        assert (report.phase, report.history.attempt) == expected


def test_the_start_deadline_no_longer_applies_to_a_job_that_has_started():
    job = stored(startDeadlineSeconds=10)
    assert outcome.deadline(job, has_started=False)[0] == 11
    assert outcome.deadline(job, has_started=True) is None


def test_a_finished_job_ends_started_pods_deletes_the_others_and_waits_for_its_ttl():
    finished = {"phase": "Failed", "completionTime": times.show(100)}
    started, waiting, over = pod(RUNNING), pod(phase="Pending"), pod(exited(), phase="Failed")
    chores = cleanup(stored(status=finished), [started, waiting, over], 100)
    assert (chores.end, chores.delete, chores.again_at) == ([started], [waiting], math.inf)
    job = stored(status=finished, ttlSecondsAfterFinished=50)
    assert [cleanup(job, [], now).delete_job for now in (149, 150)] == [False, True]
