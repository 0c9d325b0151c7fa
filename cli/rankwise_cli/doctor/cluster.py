"""`rankwise doctor`, for a cluster. It needs no more rights than a job's owner has."""

import collections
import contextlib
import secrets
from collections.abc import Iterator

from rankwise.text import count, plain
from rankwise_cli.client import Client
from rankwise_cli.errors import ClusterError
from rankwise_operator.api.base import API_VERSION, GROUP, KIND, PLURAL
from rankwise_operator.api.paths import path

OK, NOTE, PROBLEM = "ok", "note", "problem"
OPERATOR_SECONDS = 10
_RIGHTS = {
    PLURAL: ("create", "get", "list", "watch", "patch", "delete"),
    "pods": ("list", "get", "create", "delete"),  # all but `list` for a pod that reads a volume
    "pods/exec": ("get", "create"),
    "pods/log": ("get",),
    "pods/portforward": ("get", "create"),
    "secrets": ("create", "get", "list", "delete"),
}
Finding = tuple[str, str]


def check_cluster(client: Client) -> bool:
    """Prints the findings, and returns whether a job could start."""
    print(plain(f"cluster {client.api.host}, namespace {client.namespace}"))
    is_fit = True
    for kind, text in _findings(client):
        print(plain(f"{kind}: {text}"), flush=True)
        is_fit &= kind != PROBLEM
    return is_fit


def _findings(client: Client) -> Iterator[Finding]:
    try:
        client.api.call("GET", f"/apis/{API_VERSION}")
        yield OK, "the TrainingJob CRD is installed"
        if lacking := list(_lacking_rights(client)):
            yield PROBLEM, f"you cannot {', '.join(lacking)}; ask an admin for the edit role here"
        else:
            yield OK, "you have the rights that every command needs"
            yield _operator(client)
        yield _gpus(client)
    except ClusterError as error:
        yield PROBLEM, str(error)


def _lacking_rights(client: Client) -> Iterator[str]:
    where = path("SelfSubjectAccessReview", None, api_version="authorization.k8s.io/v1")
    for name, verbs in _RIGHTS.items():
        resource, _, part = name.partition("/")
        subject = {"namespace": client.namespace, "resource": resource, "subresource": part}
        subject["group"] = GROUP if name == PLURAL else ""
        reviews = {
            verb: {"spec": {"resourceAttributes": subject | {"verb": verb}}} for verb in verbs
        }
        refused = [
            verb
            for verb, review in reviews.items()
            if not client.api.call("POST", where, review)["status"]["allowed"]
        ]
        if refused:
            yield f"{'/'.join(refused)} {name}"


def _operator(client: Client) -> Finding:
    """Tests the operator with a suspended job, since users cannot look into its namespace."""
    name = f"rankwise-doctor-{secrets.token_hex(3)}"
    spec = {"suspend": True, "image": "none", "command": ["true"]}
    job = client.submit(
        {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}
    )
    try:
        with contextlib.suppress(TimeoutError):
            if any(latest.status.message for latest in client.changes(job, OPERATOR_SECONDS)):
                return OK, "the operator is working in this namespace"
    finally:
        client.delete(name)
    return PROBLEM, (
        f"no operator took up a job within {OPERATOR_SECONDS} s; ask an admin to check its pods, "
        "and that the chart's watchNamespaces has this namespace"
    )


def _gpus(client: Client) -> Finding:
    try:
        machines = list(client.api.items(path("Node", None)))
    except ClusterError as error:
        if error.status != 403:
            raise
        return NOTE, "you may not list the cluster's machines, so its GPUs are unknown"
    kinds = collections.Counter(
        f"{amount} {resource}"
        for machine in machines
        if not machine["spec"].get("unschedulable")
        for resource, amount in machine["status"].get("allocatable", {}).items()
        if resource.endswith("/gpu") and amount != "0"
    )
    if not kinds:
        return NOTE, "no machine offers GPUs now; they need a device plugin, or resource claims"
    return OK, "; ".join(
        f"{count(number, 'machine')} with {kind}" for kind, number in kinds.items()
    )
