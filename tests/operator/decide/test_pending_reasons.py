import pytest

from rankwise_operator.api.status import Status
from rankwise_operator.decide import pending_reasons
from rankwise_operator.plan.objects import NewPod
from tests.support.jobs import stored
from tests.support.pods import in_gang, pod, unplaced


def waiting(reason):
    container = {"name": "trainer", "image": "image", "state": {"waiting": {"reason": reason}}}
    return pod(phase="Pending", containerStatuses=[container])


@pytest.mark.parametrize(
    ("kubelets_reason", "expected"),
    [
        ("ContainerCreating", None),
        ("ImagePullBackOff", "ImageNotPulled"),
        ("InvalidImageName", "ImageNotPulled"),
        ("CreateContainerConfigError", "PodNotRunning"),
    ],
)
def test_a_waiting_container_gives_the_reason(kubelets_reason, expected):
    found = pending_reasons.from_pods([waiting(kubelets_reason)])
    assert (found and found.reason) == expected


def test_a_job_is_queued_only_while_all_of_its_pods_are():
    job, first = stored(nodes=2), in_gang("Volcano", unplaced())
    queued, placed = (in_gang("Volcano", make(new=NewPod(1))) for make in (unplaced, pod))
    assert pending_reasons.from_queue(job, [first, queued]).reason == "Queued"
    assert pending_reasons.from_queue(job, [first, placed]) is None
    assert pending_reasons.from_queue(job, [first]) is None


@pytest.mark.parametrize(
    ("secret", "expected"), [("code", "CodeMissing"), ("other", "PodNotRunning")]
)
def test_only_a_missing_secret_of_the_jobs_code_is_missing_code(secret, expected):
    warning = {"reason": "FailedMount", "message": f'secret "{secret}" not found'}
    job = stored(code={"secrets": ["code"]})
    assert pending_reasons.from_events(job, pod(), [warning]).reason == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("waiting in Kueue's queue a", "Queued"),
        ("pod a is waiting for its code, in the Secret b", "CodeMissing"),
        ("Kubernetes refused: exceeded quota: q, requested: count/pods=1", "PodCountExceeded"),
        ("Kueue is not installed: the cluster has no CRD for Workload", "SchedulerMissing"),
        ("there is no profile 'a'; the chart's values define none", "ProfileUnusable"),
        ("pod a cannot start container trainer (image b): ErrImagePull: ", "ImageNotPulled"),
        ("stalled: rank 1 is waiting in a collective", None),
    ],
)
def test_a_status_of_the_first_release_is_read_from_its_message(message, expected):
    assert pending_reasons.of_status(Status(message=message)) == expected
    assert pending_reasons.of_status(Status(message=message, waiting_reason="Other")) == "Other"
