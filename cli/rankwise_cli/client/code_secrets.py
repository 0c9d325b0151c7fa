"""Stores a job's code in Secrets, and deletes those that nothing needs any more."""

import base64
import contextlib
import re
import secrets
from collections.abc import Collection, Mapping
from http import HTTPStatus

from rankwise_cli.client.api import Api
from rankwise_cli.client.code import Archive
from rankwise_cli.errors import ClusterError
from rankwise_operator.api.base import GROUP
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.api.spec import CODE_KEY
from rankwise_operator.plan import names

_REVISION_LABEL = f"{GROUP}/revision"  # the one for which the Secret was uploaded


def is_ours(secret: str) -> bool:
    """Whether the name is one that `named_parts` gives."""
    return bool(re.search(r"-code-[0-9a-f]{6}-\d+$", secret))


def named_parts(job_name: str, code: Archive) -> dict[str, bytes]:
    stem = f"{job_name}-code-{secrets.token_hex(3)}"
    return {f"{stem}-{number}": part for number, part in enumerate(code.parts())}


def upload(api: Api, job: TrainingJob, parts: Mapping[str, bytes], revision: int) -> None:
    """The job owns the Secrets, so they are deleted along with it."""
    for name, part in parts.items():
        metadata = names.metadata(job, name)
        del metadata["ownerReferences"][0]["blockOwnerDeletion"]  # may need more than `edit`
        metadata["labels"][_REVISION_LABEL] = str(revision)
        data = {CODE_KEY: base64.b64encode(part).decode()}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": True}
        try:
            api.call("POST", path("Secret", job.metadata.namespace), secret | {"data": data})
        except ClusterError as error:
            if error.status == HTTPStatus.GATEWAY_TIMEOUT:  # it allows a request about 30 s
                error.add_note(
                    "uploading the code needs about 50 kB/s; on a slower connection, leave large "
                    "files out with --exclude"
                )
            raise


def delete(api: Api, job: TrainingJob, secret_names: Collection[str]) -> None:
    """One that is left does no harm, and goes with the job."""
    for name in secret_names:
        with contextlib.suppress(ClusterError):
            api.call("DELETE", path("Secret", job.metadata.namespace, name))


def delete_older(api: Api, job: TrainingJob, revision: int, needed: Collection[str]) -> None:
    """Deletes those of earlier revisions. A later one may be another command's upload."""
    selector = f"{names.selector(job)},{_REVISION_LABEL}<{revision}"
    with contextlib.suppress(ClusterError):
        listed = api.names(path("Secret", job.metadata.namespace), labelSelector=selector)
        delete(api, job, set(listed).difference(needed))
