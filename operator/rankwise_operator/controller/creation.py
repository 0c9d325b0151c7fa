"""Creates a job's objects, and tells what the API server refused."""

import asyncio
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from rankwise.protocol.config import Variable
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.controller.kube import ApiError, Kube, path
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import names, objects
from rankwise_operator.plan.merge import merge
from rankwise_operator.plan.objects import NewPod
from rankwise_operator.plan.profiles import ProfileError, Profiles
from rankwise_operator.plan.template import pod_template, trainer

MAX_IN_FLIGHT = 32
# The API server's own words for a malformed pod. The codes alone do not tell: webhooks and
# admission policies refuse with 400 and 422 too, and their refusals can be lifted.
_MALFORMED = re.compile(r'Pod in version "v1" cannot be handled|Pod "[^"]*" is invalid')


@dataclass
class Creation:
    prepared: bool = False  # the Service, ConfigMap and Secret exist
    pods: list[Pod] = field(default_factory=list)
    refusal: str | None = None
    is_hopeless: bool = False


async def create(
    kube: Kube, job: TrainingJob, token: str, profiles: Profiles, wanted: Sequence[NewPod]
) -> Creation:
    creation = Creation()
    try:
        template = await _prepare(kube, job, token, profiles, wanted)
        creation.prepared = True
        # Batches start at one pod, so that a refusal costs one request and not thousands.
        start, size = 0, 1
        while batch := wanted[start : start + size]:
            await _create_pods(kube, [objects.pod(job, template, new) for new in batch], creation)
            start, size = start + size, min(2 * size, MAX_IN_FLIGHT)
    except ProfileError as error:
        creation.refusal = str(error)
    except ApiError as error:
        if error.status == 409:
            raise  # what we read is out of date
        creation.refusal = f"Kubernetes refused: {error}"
        creation.is_hopeless = bool(_MALFORMED.match(str(error)))
    return creation


async def _create_pods(kube: Kube, pods: Sequence[Manifest], creation: Creation) -> None:
    results = await asyncio.gather(*map(kube.create, pods), return_exceptions=True)
    creation.pods += [Pod(result) for result in results if not isinstance(result, BaseException)]
    for result in results:
        if isinstance(result, BaseException):
            raise result


async def _prepare(
    kube: Kube, job: TrainingJob, token: str, profiles: Profiles, wanted: Sequence[NewPod]
) -> Manifest:
    """Makes sure of all that the pods need, and returns the job's stored template."""
    namespace, name = job.metadata.namespace, names.stem(job)
    stored = await kube.get(path("ConfigMap", namespace, name))
    template: Manifest | None = stored and json.loads(stored["data"][objects.TEMPLATE_FILE])
    service = await kube.get(path("Service", namespace, name))
    if not template:
        profile = profiles.choose(job)
        draft = objects.service(job, pod_template(job, "", profile))
        service = service or await kube.create(draft)
        template = pod_template(job, service["spec"]["clusterIP"], profile)
        await kube.create(objects.config_map(job, template))
    elif not service:
        # Somebody deleted it, and the running agents still dial its old address.
        address = {"spec": {"clusterIP": _coordinator(template)}}
        service = await kube.create(merge(objects.service(job, template), address))
    try:
        await kube.create(objects.secret(job, token))
    except ApiError as error:
        # The operator cannot read Secrets, and a full quota refuses even one that exists already.
        if error.status != 409 and job.status.incarnations is None:
            raise
    # Node 0's pod, and the port of a profile that has changed since the Service was made.
    for new in (new for new in wanted if new.node == 0):
        spec = objects.service(job, template)["spec"]
        spec["selector"] = names.pod_labels(job, new.node, new.incarnation)
        if new.incarnation or service["spec"]["ports"][0]["port"] != spec["ports"][0]["port"]:
            await kube.patch(path("Service", namespace, name), {"spec": spec})
    return template


def _coordinator(template: Manifest) -> str:
    env = trainer(template)["env"]
    return next(str(it["value"]) for it in env if it["name"] == Variable.COORDINATOR)
