from rankwise_operator.controller.ledger import MAX_AUDITS_BEHIND, Entry, Ledger
from rankwise_operator.controller.queue import Key

KEY = Key("ns", "job")


def heard(version):
    woken = []
    ledger = Ledger(woken.append)
    hear(ledger, version)
    woken.clear()
    return ledger, woken


def hear(ledger, version, is_deleted=False):
    metadata = {"uid": "u", "namespace": "ns", "labels": {"rankwise.dev/job": "job"}}
    ledger.hear("Pod", metadata | {"resourceVersion": version}, is_deleted)


def audit(ledger, version=None):
    ledger.audit(dict(ledger.heard), {"u": Entry(KEY, version)} if version else {})


def test_a_job_at_rest_is_left_alone():
    ledger, woken = heard("1")
    audit(ledger, "1")
    assert woken == []


def test_only_what_no_pass_has_read_wakes_a_job():
    ledger, woken = heard("1")
    for version, is_deleted, wakes in (("2", False, 0), ("3", False, 1), ("2", True, 2)):
        ledger.note_read([{"metadata": {"uid": "u", "resourceVersion": "2"}}])
        hear(ledger, version, is_deleted)
        assert len(woken) == wakes


def test_a_deletion_that_no_watch_reported_wakes_its_job_once():
    ledger, woken = heard("1")
    audit(ledger), audit(ledger)
    assert (woken, ledger.is_healthy) == ([KEY], True)


def test_what_is_heard_during_the_list_is_not_forgotten():
    ledger = Ledger(lambda _: None)
    hear(ledger, "1")
    ledger.audit({}, {})
    assert "u" in ledger.heard


def test_a_watch_that_stays_behind_is_dead_until_it_delivers():
    ledger, woken = heard("1")
    for _ in range(MAX_AUDITS_BEHIND):
        assert ledger.is_healthy
        audit(ledger, "2")
    assert (ledger.is_healthy, len(woken)) == (False, MAX_AUDITS_BEHIND)
    hear(ledger, "2"), audit(ledger, "2")
    assert ledger.is_healthy


def test_a_watch_that_only_lags_is_alive():
    ledger, _ = heard("0")
    for version in range(1, 10):
        audit(ledger, str(version)), hear(ledger, str(version))
    assert ledger.is_healthy
