"""Creates a job's pods and the objects that they need, and classifies any refusal."""

import re

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.api.status import WaitingReason
from rankwise_operator.controller.kube import ApiError, Kube, for_each
from rankwise_operator.decide.actions import CreatePods, Creation, Refusal
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import gangs, names, objects
from rankwise_operator.plan.cluster_config import ClusterConfig
from rankwise_operator.plan.merge import merge
from rankwise_operator.plan.objects import NewPod
from rankwise_operator.plan.profiles import ProfileError
from rankwise_operator.plan.template import coordinator_address, pod_template

# The API server's own words for a malformed pod. The status code is not enough: webhooks and
# admission policies also refuse with 400 and 422, and an admin can lift their refusals.
_MALFORMED = re.compile(r'Pod in version "v1" cannot be handled|Pod "[^"]*" is invalid')
# The one quota on pods that also counts those that have ended. A refusal names it only in its text.
_POD_COUNT_QUOTA = "count/pods"


class _SchedulerMissing(Exception):
    """The job's gang scheduler is not installed."""


async def create(
    kube: Kube,
    job: TrainingJob,
    token: str,
    cluster_config: ClusterConfig,
    wanted: CreatePods,
) -> Creation:
    """Stops at the first refusal and returns it. Errors that call for a new pass are raised."""
    is_prepared, refusal = False, None
    pods: list[Pod] = []

    async def create_pod(new: NewPod) -> None:
        pods.append(Pod(await kube.create(objects.pod(job, template, new, wanted.coordinator))))

    try:
        template = await _ensure_service_and_config_map(kube, job, cluster_config, wanted)
        await _ensure_secret_policy_and_group(kube, job, token, cluster_config, template)
        if wanted.is_resized and (group := objects.group(job, template)):
            where = path(
                group["kind"], job.metadata.namespace, names.base_name(job), group["apiVersion"]
            )
            await kube.patch(where, {"spec": group["spec"]})
        is_prepared = True
        await for_each(wanted.pods, create_pod)
    except ProfileError as error:
        refusal = Refusal(str(error), WaitingReason.PROFILE_UNUSABLE)
    except _SchedulerMissing as error:
        refusal = Refusal(str(error), WaitingReason.SCHEDULER_MISSING)
    except ApiError as error:
        if error.status in (409, 429):
            raise  # what this pass read is out of date, or the server is busy
        refusal = _classify(str(error))
    return Creation(is_prepared, tuple(pods), refusal)


def _classify(answer: str) -> Refusal:
    is_pod_count = _POD_COUNT_QUOTA in answer
    return Refusal(
        f"Kubernetes refused: {answer}",
        WaitingReason.POD_COUNT_EXCEEDED if is_pod_count else WaitingReason.CREATION_REFUSED,
        is_permanent=bool(_MALFORMED.match(answer)),
    )


async def _ensure_service_and_config_map(
    kube: Kube, job: TrainingJob, cluster_config: ClusterConfig, wanted: CreatePods
) -> Manifest:
    """Creates whichever of the two is missing, and returns the ConfigMap's pod template.

    It also points the Service at the coordinator's pod.
    """
    namespace, name = job.metadata.namespace, names.base_name(job)
    stored = await kube.get(path("ConfigMap", namespace, name))
    template = stored and objects.stored_template(stored)
    gang = gangs.of_pod(template) if template else gangs.of_job(job)
    if gang.kind and not await kube.served(gang.kind, gang.api_versions):
        raise _SchedulerMissing(
            f"{gang.name} is not installed: the cluster has no CRD for {gang.kind} in "
            f"{' or '.join(gang.api_versions)}"
        )
    service = await kube.get(path("Service", namespace, name))
    if not template:
        profile = cluster_config.profiles.choose(job)
        draft = objects.service(job, pod_template(job, "", profile))
        if wanted.address:
            draft["spec"]["clusterIP"] = wanted.address
        service = service or await kube.create(draft)
        template = pod_template(job, service["spec"]["clusterIP"], profile)
        await kube.create(objects.config_map(job, template))
    elif not service:
        # Somebody deleted the Service, and the running agents still dial its old address.
        address = {"spec": {"clusterIP": coordinator_address(template)}}
        service = await kube.create(merge(objects.service(job, template), address))
    selected = wanted.coordinator or 0, wanted.coordinator_incarnation
    spec = objects.service(job, template, *selected)["spec"]
    # The port is out of date if the profile changed between the Service and the ConfigMap.
    has_port = service["spec"]["ports"][0]["port"] == spec["ports"][0]["port"]
    if not has_port or service["spec"].get("selector") != spec["selector"]:
        await kube.patch(path("Service", namespace, name), {"spec": spec})
    return template


async def _ensure_secret_policy_and_group(
    kube: Kube, job: TrainingJob, token: str, cluster_config: ClusterConfig, template: Manifest
) -> None:
    is_new = job.status.incarnations is None
    for manifest, is_needed in (
        (objects.secret(job, token), is_new and not job.status.placed.has_secret),
        # Never add a NetworkPolicy around running pods, whose connections it could cut.
        (cluster_config.network_policy(job) if is_new else None, True),
        (objects.group(job, template), is_new),
    ):
        try:
            if manifest:
                await kube.create(manifest)
        except ApiError as error:
            # The operator has no right to read these, so it creates them blindly. A full quota
            # refuses even one that exists already, so ignore that if it should exist by now.
            if error.status != 409 and is_needed:
                raise
