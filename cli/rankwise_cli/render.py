"""`rankwise render`."""

from rankwise_cli.dialect import dump_all
from rankwise_cli.manifests import read_jobs, read_site
from rankwise_cli.messages import InputError
from rankwise_operator.api.spec import NO_IMAGE
from rankwise_operator.plan.cluster_config import ClusterConfig
from rankwise_operator.plan.objects import all_objects
from rankwise_operator.plan.profiles import ProfileError

_TOKEN = "derived-by-the-operator"


def render_jobs(file: str, values: str | None) -> str:
    jobs, site = read_jobs(file), read_site(values) if values else ClusterConfig()
    if not all(job.spec.has_image for job in jobs):
        raise InputError(f"{file}: spec.image: {NO_IMAGE}")
    try:
        planned = [all_objects(job, _TOKEN, site) for job in jobs]
    except ProfileError as error:
        problem = error if values else "give the values that define it, with --values FILE"
        raise InputError(f"{file}: spec.profile: {problem}") from None
    return dump_all(item for objects in planned for item in objects)
