"""`rankwise-operator`."""

import asyncio
import logging
import secrets
import sys
from pathlib import Path
from typing import Annotated

import aiohttp
import typer
import yaml
from kubernetes.aio.client import ApiClient
from kubernetes.aio.config import ConfigException

from rankwise import __version__
from rankwise_operator.api.base import API_VERSION
from rankwise_operator.controller.kube import ApiError, Kube, load_configuration
from rankwise_operator.controller.queue import WorkQueue
from rankwise_operator.controller.reconcile import Reconciler
from rankwise_operator.controller.watches import watch
from rankwise_operator.plan.profiles import ProfileError, Profiles

logger = logging.getLogger(__name__)
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

CRD_WAIT_SECONDS = 10


@app.command()
def main(
    key_file: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="The key that jobs' tokens come from."),
    ] = None,
    values: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="The chart's values, for their profiles."),
    ] = None,
    health_port: Annotated[int, typer.Option(help="Serves /healthz; 0 for none.")] = 0,
    health_host: Annotated[str, typer.Option(help="The address for that.")] = "127.0.0.1",
    debug: Annotated[bool, typer.Option("--debug", help="Logs tracebacks and more.")] = False,
) -> None:
    """Runs the Rankwise operator, under the pod's service account or else KUBECONFIG."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("rankwise_operator").setLevel(logging.DEBUG if debug else logging.INFO)
    if not key_file:
        logger.warning("no --key-file: after a restart, running jobs will show less detail")
    key = key_file.read_bytes() if key_file else secrets.token_bytes()
    host = f"[{health_host}]" if ":" in health_host else health_host
    try:
        profiles = (
            Profiles.from_values(yaml.safe_load(values.read_bytes())) if values else Profiles()
        )
        asyncio.run(
            _run(key, profiles, f"http://{host}:{health_port}/healthz" if health_port else None)
        )
    except (ProfileError, yaml.YAMLError) as error:
        sys.exit(f"{values}: {error}")
    except ConfigException as error:
        sys.exit(f"no cluster to talk to; run this in a pod or set KUBECONFIG ({error})")
    except (aiohttp.ClientError, ApiError) as error:
        sys.exit(f"cannot use the cluster: {error}")


async def _run(key: bytes, profiles: Profiles, health_url: str | None) -> None:
    configuration = await load_configuration()
    async with ApiClient(configuration) as api:
        kube = Kube(api)
        await _wait_for_crd(kube)
        reconciler = Reconciler(kube, key, profiles, wake=lambda job: queue.wake(job))
        queue: WorkQueue = WorkQueue(reconciler.reconcile)
        logger.info("rankwise-operator %s is watching all namespaces", __version__)
        await watch(configuration, queue.wake, health_url)


async def _wait_for_crd(kube: Kube) -> None:
    """kopf looks for it only once, and would watch nothing for ever."""
    for _ in range(CRD_WAIT_SECONDS):
        if await kube.get(f"/apis/{API_VERSION}"):
            return
        await asyncio.sleep(1)
    raise ApiError(404, "the TrainingJob CRD is not installed; apply the files in crds/")
