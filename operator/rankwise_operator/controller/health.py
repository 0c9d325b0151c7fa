"""Serves /healthz and /metrics."""

import contextlib
from collections.abc import AsyncIterator, Callable

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler


@contextlib.asynccontextmanager
async def serving(host: str, port: int, is_healthy: Callable[[], bool]) -> AsyncIterator[None]:
    """Serves both for as long as the context is open."""

    async def health(_: web.Request) -> web.Response:
        if is_healthy():
            return web.Response(text="ok\n")
        return web.Response(status=500, text="a watch has stopped delivering changes\n")

    app = web.Application()
    app.add_routes([web.get("/healthz", health), web.get("/metrics", make_aiohttp_handler())])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()
