from rankwise_operator.decide import outcome
from tests.support.jobs import stored


def test_the_start_deadline_no_longer_applies_to_a_job_that_has_started():
    job = stored(startDeadlineSeconds=10)
    assert outcome.deadline(job, has_started=False)[0] == 11
    assert outcome.deadline(job, has_started=True) is None
