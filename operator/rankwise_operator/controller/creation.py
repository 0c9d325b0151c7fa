"""Creates a job's objects, and tells what the API server refused."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from rankwise.protocol.config import Variable
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.api.pod import trainer
from rankwise_operator.controller.kube import ApiError, Kube, for_each
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import gangs, names, objects
from rankwise_operator.plan.cluster_config import ClusterConfig
from rankwise_operator.plan.merge import merge
from rankwise_operator.plan.objects import NewPod
from rankwise_operator.plan.profiles import ProfileError
from rankwise_operator.plan.template import pod_template

# The API server's own words for a malformed pod. The codes alone do not tell: webhooks and
# admission policies refuse with 400 and 422 too, and their refusals can be lifted.
_MALFORMED = re.compile(r'Pod in version "v1" cannot be handled|Pod "[^"]*" is invalid')


@dataclass
class Creation:
    prepared: bool = False  # all exists that the pods need
    pods: list[Pod] = field(default_factory=list)
    refusal: str | None = None
    is_hopeless: bool = False


class _Unavailable(Exception):
    pass


async def create(
    kube: Kube,
    job: TrainingJob,
    token: str,
    cluster_config: ClusterConfig,
    wanted: Sequence[NewPod],
) -> Creation:
    creation = Creation()

    async def create_pod(new: NewPod) -> None:
        creation.pods.append(Pod(await kube.create(objects.pod(job, template, new))))

    try:
        template = await _prepare_template(kube, job, cluster_config, wanted)
        await _prepare_the_rest(kube, job, token, cluster_config, template)
        creation.prepared = True
        await for_each(wanted, create_pod)
    except (ProfileError, _Unavailable) as error:
        creation.refusal = str(error)
    except ApiError as error:
        if error.status in (409, 429):
            raise  # what we read is out of date, or the server is busy
        creation.refusal = f"Kubernetes refused: {error}"
        creation.is_hopeless = bool(_MALFORMED.match(str(error)))
    return creation


async def _prepare_template(
    kube: Kube, job: TrainingJob, cluster_config: ClusterConfig, wanted: Sequence[NewPod]
) -> Manifest:
    """Makes sure of the Service and the ConfigMap, and returns the template stored there."""
    namespace, name = job.metadata.namespace, names.base_name(job)
    stored = await kube.get(path("ConfigMap", namespace, name))
    template = stored and objects.stored_template(stored)
    gang = gangs.of_pod(template) if template else gangs.of_job(job)
    if gang.kind and not await kube.served(gang.kind, gang.api_versions):
        raise _Unavailable(
            f"{gang.name} is not installed: the cluster has no CRD for {gang.kind} in "
            f"{' or '.join(gang.api_versions)}"
        )
    service = await kube.get(path("Service", namespace, name))
    if not template:
        profile = cluster_config.profiles.choose(job)
        draft = objects.service(job, pod_template(job, "", profile))
        service = service or await kube.create(draft)
        template = pod_template(job, service["spec"]["clusterIP"], profile)
        await kube.create(objects.config_map(job, template))
    elif not service:
        # Somebody deleted it, and the running agents still dial its old address.
        address = {"spec": {"clusterIP": _coordinator(template)}}
        service = await kube.create(merge(objects.service(job, template), address))
    # Node 0's pod, and the port of a profile that has changed since the Service was made.
    for new in (new for new in wanted if new.node == 0):
        spec = objects.service(job, template)["spec"]
        spec["selector"] = names.pod_labels(job, new.node, new.incarnation)
        if new.incarnation or service["spec"]["ports"][0]["port"] != spec["ports"][0]["port"]:
            await kube.patch(path("Service", namespace, name), {"spec": spec})
    return template


async def _prepare_the_rest(
    kube: Kube, job: TrainingJob, token: str, cluster_config: ClusterConfig, template: Manifest
) -> None:
    is_new = job.status.incarnations is None
    for manifest, is_needed in (
        (objects.secret(job, token), is_new and not job.status.placed.has_secret),
        # Not around pods that are running: a policy could cut off what they were talking to.
        (cluster_config.network_policy(job) if is_new else None, True),
        (objects.group(job, template), is_new),
    ):
        try:
            if manifest:
                await kube.create(manifest)
        except ApiError as error:
            # The operator cannot read these, and a full quota refuses even one that exists already.
            if error.status != 409 and is_needed:
                raise


def _coordinator(template: Manifest) -> str:
    env = trainer(template)["env"]
    return next(str(it["value"]) for it in env if it["name"] == Variable.COORDINATOR)
