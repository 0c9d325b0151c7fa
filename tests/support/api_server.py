"""A stand-in for the API server, on loopback."""

import asyncio

from aiohttp.test_utils import RawTestServer
from kubernetes.aio.client import ApiClient, Configuration

from rankwise_operator.controller.kube import Kube


def against(answer, scenario):
    """Runs `scenario` with a client whose requests all go to the handler `answer`."""

    async def run():
        async with RawTestServer(answer) as server:
            host = str(server.make_url("")).rstrip("/")
            async with ApiClient(Configuration(host=host)) as api:
                return await scenario(Kube(api))

    return asyncio.run(run())
