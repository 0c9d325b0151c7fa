"""How a pod gets the code and the revision that its job has when the pod is made."""

from rankwise.protocol import config
from rankwise.protocol.config import Variable
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import trainer
from rankwise_operator.api.spec import CODE_KEY

CONFIG_VOLUME = "rankwise-config"


def sources(job: TrainingJob) -> list[Manifest]:
    """The part of the configuration volume that holds the code."""
    paths = (f"{config.CODE_PREFIX}{number:02}" for number in range(len(job.spec.code.secrets)))
    return [
        {"secret": {"name": name, "items": [{"key": CODE_KEY, "path": path}]}}
        for name, path in zip(job.spec.code.secrets, paths, strict=True)
    ]


def takes_revisions(pod: Manifest) -> bool:
    """False for a pod or template from before `rankwise sync`, whose worker would ignore one."""
    return any(entry["name"] == Variable.REVISION for entry in trainer(pod)["env"])


def bring_up_to_date(pod: Manifest, job: TrainingJob) -> None:
    """Changes a pod that was made from the stored template, which has the job's first code."""
    if not takes_revisions(pod):
        return
    for entry in trainer(pod)["env"]:
        if entry["name"] == Variable.REVISION:
            entry["value"] = str(job.spec.revision or 0)
    listed = _config_sources(pod)
    listed[:] = [source for source in listed if not _holds_code(source)] + sources(job)


def mounted_secrets(pod: Manifest) -> set[str]:
    return {source["secret"]["name"] for source in _config_sources(pod) if _holds_code(source)}


def _config_sources(pod: Manifest) -> list[Manifest]:
    volume = next(one for one in pod["spec"]["volumes"] if one["name"] == CONFIG_VOLUME)
    return volume["projected"]["sources"]  # type: ignore[no-any-return]


def _holds_code(source: Manifest) -> bool:
    items = source.get("secret", {}).get("items", [])
    return any(item["path"].startswith(config.CODE_PREFIX) for item in items)
