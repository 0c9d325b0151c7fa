import json
import re

import pytest
from prometheus_client import REGISTRY

from rankwise_operator.controller.metrics import Jobs
from rankwise_operator.controller.queue import Key
from tests.support.jobs import ROOT, stored
from tests.support.pods import exited, pod

KEY = Key("metered", "job")


def samples(jobs):
    return {sample.name: sample.value for family in jobs.collect() for sample in family.samples}


def test_a_jobs_series_last_until_it_has_finished():
    jobs, pods = Jobs(), [pod({"running": {}}), pod(exited(), phase="Failed")]
    status = {
        "phase": "Running",
        "nodes": 2,
        "spareNodes": 0,
        "restarts": 2,
        "progress": {"goodput": 0.9},
        "conditions": [{"type": "Stalled", "status": "True"}],
        "failures": [{"attempt": 0, "cause": "Signal", "recoverySeconds": 0.4, "lostSteps": 3}],
        "checkpoint": {"step": 100, "time": "1970-01-01T00:01:00Z", "snapshotStep": 120},
    }
    jobs.update(KEY, stored(nodes=3, gpusPerNode=8, status=status), pods)
    assert samples(jobs) == {
        "rankwise_jobs": 1,
        "rankwise_job_gpus": 8,
        "rankwise_job_nodes": 2,
        "rankwise_job_wanted_nodes": 3,
        "rankwise_job_spare_nodes": 0,
        "rankwise_job_restarts": 2,
        "rankwise_job_recovery_seconds": 0.4,
        "rankwise_job_goodput": 0.9,
        "rankwise_job_lost_steps": 3,
        "rankwise_job_checkpoint_step": 100,
        "rankwise_job_checkpoint_timestamp_seconds": 60,
        "rankwise_job_snapshot_step": 120,
        "rankwise_job_degraded": 0,
        "rankwise_job_slow_ranks": 0,
        "rankwise_job_not_finite_metrics": 0,
        "rankwise_job_stalled": 1,
        "rankwise_job_queued": 0,
    }
    jobs.update(KEY, stored(status=status | {"phase": "Failed"}), pods)
    assert samples(jobs) == {"rankwise_jobs": 1}
    jobs.forget(KEY)
    assert samples(jobs) == {}


@pytest.mark.parametrize(
    ("status", "queued"),
    [
        ({"waitingReason": "Queued", "message": "any words"}, 1),
        ({"waitingReason": "PodNotRunning", "message": "waiting in vain"}, 0),
        ({"message": "waiting in Kueue's queue a"}, 1),  # as the first release wrote it
    ],
)
def test_a_queued_job_is_known_by_its_reason(status, queued):
    jobs = Jobs()
    jobs.update(KEY, stored(status=status), [])
    assert samples(jobs)["rankwise_job_queued"] == queued


def test_the_last_failure_is_no_restart_and_a_job_cannot_invent_a_series():
    failures = [{"attempt": 0, "cause": "Invented"}, {"attempt": 1, "cause": "Invented"}]
    failed = stored(status={"phase": "Failed", "attempt": 1, "failures": failures})
    Jobs().count(KEY, stored().status, failed.status)
    labels = {"namespace": KEY.namespace, "cause": "Other"}
    assert REGISTRY.get_sample_value("rankwise_restarts_total", labels) == 1


def test_a_failures_lost_steps_are_counted_once():
    failure = {"attempt": 0, "cause": "Signal"}
    resumed = failure | {"resumedFrom": "Script", "lostSteps": 7}
    before, after = (stored(status={"failures": [one]}).status for one in (failure, resumed))
    for old, new in [(stored().status, before), (before, after), (after, after)]:
        Jobs().count(Key("losing", "job"), old, new)
    assert REGISTRY.get_sample_value("rankwise_lost_steps_total", {"namespace": "losing"}) == 7


def test_alerts_and_the_dashboard_use_metrics_that_exist_and_the_docs_list_them_all():
    def named(text):
        return {name.removesuffix("_total") for name in re.findall(r"\brankwise_[a-z_]+", text)}

    real = {family.name for family in REGISTRY.collect() if family.name.startswith("rankwise_")}
    files = ROOT / "charts" / "rankwise" / "files"
    assert json.loads(dashboard := (files / "dashboard.json").read_text())["panels"]
    assert named(dashboard + (files / "alerts.yaml").read_text()) <= real
    assert named((ROOT / "docs" / "operator.md").read_text()) == real
