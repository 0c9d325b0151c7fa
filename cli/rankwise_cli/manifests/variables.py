"""`--env` and `--secret`: the variables of a job."""

import os
import re
from collections.abc import Sequence

from rankwise_cli.errors import InputError
from rankwise_cli.output import say
from rankwise_operator.api.base import DNS_NAME, Manifest

# Only the end of a name counts, so that TOKENIZERS_PARALLELISM and HF_TOKEN_PATH do not.
_SECRET_NAME = r"(?i)(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|APIKEY|(^|_)(KEY|PASS|PAT))$"


def entries(env: Sequence[str], secret: Sequence[str]) -> list[Manifest]:
    """The entries of `spec.env`."""
    return [*map(_variable, env), *(_key(flag) for flag in secret if "=" in flag)]


def sources(secret: Sequence[str]) -> list[Manifest]:
    """The entries of the trainer's `envFrom`."""
    return [{"secretRef": {"name": _secret(flag)}} for flag in secret if "=" not in flag]


def warn_of_secrets(env: Sequence[str]) -> None:
    """Names each `--env` that looks like a secret, for a job that is to be stored in a cluster."""
    for variable in map(_variable, env):
        if variable["value"] and re.search(_SECRET_NAME, name := variable["name"]):
            say(
                f"--env {name} looks like a secret, and anyone who can see the job can read it; "
                f"put it in a Secret, and give --secret {name}=SECRET/KEY"
            )


def _variable(flag: str) -> Manifest:
    name, equals, value = flag.partition("=")
    if not equals and name not in os.environ:
        raise InputError(f"--env: {name} is not set here; write {name}=VALUE")
    # Kubernetes would expand $(NAME), and read $$ as $.
    return {"name": name, "value": (value if equals else os.environ[name]).replace("$", "$$")}


def _secret(name: str) -> str:
    if not re.fullmatch(DNS_NAME, name):
        raise InputError("--secret: expected a Secret's name, or NAME=SECRET/KEY")
    return name


def _key(flag: str) -> Manifest:
    """The variable for `--secret NAME=SECRET/KEY`.

    No error quotes the flag, in case somebody gave it the secret value itself.
    """
    name, _, source = flag.partition("=")
    secret, _, key = source.partition("/")
    if not re.fullmatch(r"[\w.-]+", key):
        raise InputError(f"--secret: expected {name}=SECRET/KEY, with a Secret of the cluster")
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": _secret(secret), "key": key}}}
