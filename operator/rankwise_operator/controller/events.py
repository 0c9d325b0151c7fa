"""Posts Kubernetes events about a job, and reads those about its pods."""

import logging
import time

from rankwise_operator.api.base import API_VERSION, KIND, Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.controller.kube import ApiError, Kube
from rankwise_operator.decide import times
from rankwise_operator.decide.pods import Pod
from rankwise_operator.decide.status import Event

logger = logging.getLogger(__name__)


async def post_event(kube: Kube, job: TrainingJob, event: Event) -> None:
    """Only logs a refusal, since the job's status is the record and events are a convenience."""
    name, namespace, now = job.metadata.name, job.metadata.namespace, times.show(time.time())
    logger.info("%s: %s", event.reason, event.message)
    subject = {"apiVersion": API_VERSION, "kind": KIND, "name": name, "namespace": namespace}
    manifest = {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{name}.{time.time_ns():x}", "namespace": namespace},
        "involvedObject": subject | {"uid": job.metadata.uid},
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message,
        "source": {"component": "rankwise-operator"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await kube.create(manifest)
    except ApiError as error:
        logger.warning("cannot post an event: %s", error)


async def warnings_about(kube: Kube, pod: Pod) -> list[Manifest]:
    where = path("Event", pod.manifest["metadata"]["namespace"])
    return await kube.items(where, fieldSelector=f"involvedObject.uid={pod.uid},type=Warning")
