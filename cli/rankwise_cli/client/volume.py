"""Finds or starts a pod through which a job's volume can be read."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from rankwise.text import one_line
from rankwise_cli.client import reader_pod, remote
from rankwise_cli.client.api import Api
from rankwise_cli.errors import ClusterError, InputError
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.decide.pods import Pod, in_placement
from rankwise_operator.plan import names, outputs
from rankwise_operator.plan.objects import stored_template
from rankwise_operator.plan.template import pod_template

START_SECONDS = 600  # enough to add a machine, and pull a large image
_NOTICE_SECONDS = 5  # a start that takes longer is explained
_POLL_SECONDS = 0.25
_HOPELESS = ("ErrImageNeverPull", "ImagePullBackOff", "CreateContainerConfigError")


class NoVolume(InputError):
    """The path is on no volume that outlives the job's pods."""


@contextlib.contextmanager
def mounted(
    api: Api,
    job: TrainingJob,
    pods: Sequence[Pod],
    folder: str | None = None,
    on_wait: Callable[[str], None] = lambda _: None,
) -> Iterator[str]:
    """Yields the API path of a pod that has `folder` mounted, by default the job's output folder.

    That is a running one of the job's `pods`, or else a reader pod that lasts as long as the block.
    `on_wait` is told what a reader that is slow to start is waiting for.
    """
    namespace = job.metadata.namespace
    running = [pod for pod in in_placement(job, pods) if pod.is_running and not pod.is_lost]
    if running and not job.status.is_final and not job.status.placed.releasing:
        pod = min(running, key=lambda pod: not pod.is_ready)
        if folder and not reader_pod.lasting_volume(pod.manifest, folder):
            raise NoVolume(f"{folder} is on no volume that outlives a pod")
        yield path("Pod", namespace, pod.name)
        return
    if not (folder := folder or job.status.output_path or outputs.folder(job)):
        raise NoVolume(f"{job.metadata.name} has no outputPath")
    template = _template(api, job, pods)
    if not (found := reader_pod.lasting_volume(template, folder)):
        unless = "" if pods else ", unless a profile mounts one, which only its pods would show"
        raise NoVolume(f"{folder} is on no volume that outlives a pod{unless}")
    machine = next((pod.machine for pod in pods if pod.machine), None)
    _delete_abandoned_readers(api, job)
    manifest = reader_pod.manifest(job, template, *found, machine)
    try:
        reader = Pod(api.call("POST", path("Pod", namespace), manifest))
    except ClusterError as error:
        raise ClusterError(f"cannot make a pod to read {folder}: {error}", error.status) from None
    where, is_done = path("Pod", namespace, reader.name), threading.Event()
    try:
        _wait_until_running(api, where, folder, on_wait)
        threading.Thread(target=_keep_alive, args=(api, where, is_done), daemon=True).start()
        yield where
    finally:
        is_done.set()
        with contextlib.suppress(ClusterError):  # it then ends by itself
            api.call("DELETE", where)


def _template(api: Api, job: TrainingJob, pods: Sequence[Pod]) -> Manifest:
    """The job's pod template. Only as a last resort from the spec, which lacks the profile."""
    try:
        where = path("ConfigMap", job.metadata.namespace, names.base_name(job))
        return stored_template(api.call("GET", where))
    except ClusterError as error:
        if error.status not in (403, 404):
            raise
    return pods[-1].manifest if pods else pod_template(job, "")


def _delete_abandoned_readers(api: Api, job: TrainingJob) -> None:
    """Clears away the readers of commands that were killed."""
    namespace, selector = job.metadata.namespace, f"{reader_pod.LABEL}={job.metadata.name}"
    with contextlib.suppress(ClusterError):
        for pod in map(Pod, api.items(path("Pod", namespace), labelSelector=selector)):
            is_stuck = not pod.is_running and time.time() - pod.created > 2 * START_SECONDS
            if pod.has_ended or is_stuck:
                api.call("DELETE", path("Pod", namespace, pod.name))


def _wait_until_running(api: Api, where: str, folder: str, on_wait: Callable[[str], None]) -> None:
    began, last_said = time.monotonic(), ""
    while not (pod := Pod(api.call("GET", where))).is_running:
        waited = time.monotonic() - began
        is_hopeless = pod.has_ended or _waiting(pod).get("reason") in _HOPELESS
        if is_hopeless or waited > START_SECONDS:
            raise ClusterError(f"the pod to read {folder} did not start: {_obstacle(api, pod)}")
        if waited > _NOTICE_SECONDS and (obstacle := _obstacle(api, pod)) != last_said:
            on_wait(f"waiting for pod {pod.name}, to read {folder}: {(last_said := obstacle)}")
        time.sleep(_POLL_SECONDS if waited < _NOTICE_SECONDS else 4 * _POLL_SECONDS)


def _obstacle(api: Api, pod: Pod) -> str:
    """Why a pod is not running. Only its events tell of a volume that cannot be mounted."""
    states = pod.termination, _waiting(pod), pod.status, pod.condition("PodScheduled")
    messages = [state["message"] for state in states if state.get("message")]
    if not messages:
        where = path("Event", pod.manifest["metadata"]["namespace"])
        with contextlib.suppress(ClusterError):
            events = api.items(where, fieldSelector=f"involvedObject.uid={pod.uid}")
            messages = [event.get("message", "") for event in events][-1:]
    return one_line(messages[0], 400) if messages else "it is starting"


def _waiting(pod: Pod) -> Manifest:
    return dict(pod.trainer.get("state", {}).get("waiting", {}))


def _keep_alive(api: Api, where: str, is_done: threading.Event) -> None:
    while not is_done.wait(reader_pod.IDLE_SECONDS / 4):
        with (
            contextlib.suppress(ClusterError),
            remote.Process(api, where, reader_pod.KEEP_ALIVE) as process,
        ):
            process.wait()
