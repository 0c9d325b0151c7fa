"""The command line of `rankwise-operator`."""

import asyncio
import contextlib
import gc
import logging
import re
import secrets
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import aiohttp
import typer
import yaml
from kubernetes.aio.config import ConfigException

from rankwise_operator.api.base import DNS_NAME
from rankwise_operator.controller import logs, replica
from rankwise_operator.controller.kube import ApiError
from rankwise_operator.controller.lease import LeaseLost
from rankwise_operator.controller.logs import LogFormat
from rankwise_operator.plan.cluster_config import ClusterConfig
from rankwise_operator.plan.profiles import ProfileError

logger = logging.getLogger(__name__)
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    key_file: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="The key that jobs' tokens come from."),
    ] = None,
    values: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="The chart's values, for profiles and networkPolicy."
        ),
    ] = None,
    namespace: Annotated[
        list[str] | None,
        typer.Option(help="A namespace to watch; may be repeated. By default all."),
    ] = None,
    lease: Annotated[
        str | None,
        typer.Option(
            metavar="NAMESPACE/NAME", help="A Lease to hold while working, for leader election."
        ),
    ] = None,
    identity: Annotated[
        str | None, typer.Option(help="This replica's name in the Lease. By default a random one.")
    ] = None,
    health_port: Annotated[int, typer.Option(help="Serves /healthz and /metrics; 0 for none.")] = 0,
    health_host: Annotated[
        str, typer.Option(help="The address on which to serve those.")
    ] = "127.0.0.1",
    log_format: LogFormat = LogFormat.TEXT,
    debug: Annotated[bool, typer.Option("--debug", help="Logs tracebacks and more.")] = False,
) -> None:
    """Runs the Rankwise operator, under the pod's service account or else KUBECONFIG."""
    logs.set_up(log_format, debug)
    # At its default threshold, garbage collection would cost more than parsing a page of pods does.
    gc.set_threshold(100_000)
    if lease is not None and not re.fullmatch(f"{DNS_NAME}/{DNS_NAME}", lease):
        raise typer.BadParameter("expected NAMESPACE/NAME", param_hint="--lease")
    for name in namespace or []:
        if not re.fullmatch(DNS_NAME, name):
            raise typer.BadParameter(f"{name!r} is no namespace's name", param_hint="--namespace")
    if not key_file:
        logger.warning("no --key-file: after a restart, running jobs will show less detail")
    lease_namespace, _, lease_name = (lease or "").partition("/")
    try:
        options = replica.Options(
            key_file.read_bytes() if key_file else secrets.token_bytes(),
            ClusterConfig.from_values(yaml.safe_load(values.read_bytes()))
            if values
            else ClusterConfig(),
            namespace or [],
            (health_host, health_port) if health_port else None,
            (lease_namespace, lease_name, identity or secrets.token_hex(8)) if lease else None,
        )
        with contextlib.suppress(asyncio.CancelledError):  # by SIGTERM
            asyncio.run(replica.run(options))
    except (ProfileError, yaml.YAMLError) as error:
        _fail(f"{values}: {error}")
    except ConfigException as error:
        _fail(f"no cluster to talk to; run this in a pod or set KUBECONFIG ({error})")
    except (aiohttp.ClientError, ApiError) as error:
        _fail(f"cannot use the cluster: {error}")
    except LeaseLost as error:
        _fail(f"stopping: {error}")


def _fail(message: str) -> NoReturn:
    logger.error("%s", message)
    sys.exit(1)
