"""The observer against a real coordinator, and pods that redirect it."""

import asyncio
import contextlib
import socket

from rankwise.coordinator.server import Server
from rankwise.coordinator.state import Coordinator
from rankwise.protocol.channel import Channel, listen
from rankwise.protocol.history import History, Policy
from rankwise.protocol.messages import Welcome
from rankwise.protocol.voters import Contact
from rankwise_operator.observer import MAX_DIALLED, Observer


def test_a_redirect_is_followed_to_the_pods_own_address_and_never_to_the_one_that_it_names():
    async def follow():
        with contextlib.ExitStack() as undo:
            real, redirecting, named = (
                undo.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)
            )
            forged = Contact(0, 0, *named.getsockname())

            async def redirect(reader, writer):
                with contextlib.closing(channel := Channel(reader, writer)):
                    await channel.challenge("token", Welcome(0, 1, False, forged))

            undo.callback((await listen(redirecting, redirect)).close)
            server = Server(Coordinator(1, Policy(), History()), "token", 0, Policy)
            undo.callback(asyncio.create_task(server.serve(real)).cancel)
            first = [Contact(1, 0, *redirecting.getsockname())] * MAX_DIALLED
            changed = asyncio.Event()
            observer = Observer([*first, Contact(0, 0, *real.getsockname())], "token", changed.set)
            undo.callback(observer.close)
            await changed.wait()
            named.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                return "dialled", named.accept()
            return observer.pod

    assert asyncio.run(follow()) == 0
