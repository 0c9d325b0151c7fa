"""Kubernetes events about a job."""

import logging
import time

from rankwise_operator.api.base import API_VERSION, KIND
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.controller.kube import ApiError, Kube
from rankwise_operator.decide import times
from rankwise_operator.decide.status import Event

logger = logging.getLogger(__name__)


async def post_event(kube: Kube, job: TrainingJob, event: Event) -> None:
    """Best effort: status is the record."""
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
