"""Finds the cluster and the namespace, as kubectl does."""

import os
from pathlib import Path

import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, load_incluster_config, load_kube_config

from rankwise.text import one_line
from rankwise_cli.errors import InputError, NoCluster

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def log_in(kubeconfig: str | None, context: str | None) -> tuple[Configuration, str]:
    """Returns the connection's settings and the default namespace."""
    configuration = Configuration()
    wanted = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = (Path(name).expanduser() for name in wanted.split(os.pathsep) if name)
    files = [path for path in paths if path.is_file() and path.stat().st_size]
    if kubeconfig and not files:
        raise InputError(f"{kubeconfig} is missing or empty; check --kubeconfig")
    try:
        if not files and not context and _OWN_NAMESPACE.exists():
            load_incluster_config(configuration)
            return configuration, _OWN_NAMESPACE.read_text().strip()
        documents = [yaml.safe_load(file.read_bytes()) for file in files]
        # Choose the context here: kubectl takes the first file's, but the library the last's.
        chosen = (document.get("current-context") for document in documents)
        if not (context := context or next(filter(None, chosen), None)):
            raise NoCluster(
                f"no cluster is chosen in {wanted}; set KUBECONFIG or give --context, "
                "or use `rankwise run --local`"
            )
        known = [entry for document in documents for entry in document.get("contexts") or []]
        if not (
            entry := next((candidate for candidate in known if candidate["name"] == context), None)
        ):
            raise InputError(
                f"{wanted} has no context {context}; see `kubectl config get-contexts`"
            )
        load_kube_config(os.pathsep.join(map(str, files)), context, configuration)
        return configuration, entry["context"].get("namespace") or "default"
    except (ConfigException, yaml.YAMLError, OSError, AttributeError, KeyError, TypeError) as error:
        problem = one_line(str(error), 200)
        raise InputError(f"cannot use {wanted} ({problem}); check `kubectl config view`") from None
