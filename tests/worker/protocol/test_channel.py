"""The coordinator's real server on loopback."""

import asyncio
import contextlib
import pickle
import socket
from unittest import mock

import pytest

from rankwise.coordinator.server import MAX_UNAUTHENTICATED, Server
from rankwise.coordinator.state import Coordinator
from rankwise.protocol import channel, codec
from rankwise.protocol.history import History, Policy
from rankwise.protocol.messages import Action, Join, NodeState, Observe, Phase, Welcome
from rankwise.protocol.progress import ProgressSample

JOIN = Join(0, 0, "a", NodeState(), History())


@contextlib.asynccontextmanager
async def serving():
    coordinator, listener = (
        Coordinator(1, Policy(), History()),
        socket.create_server(("127.0.0.1", 0)),
    )
    address = listener.getsockname()
    task = asyncio.create_task(Server(coordinator, "token", 7, Policy).serve(listener))
    yield coordinator, address
    task.cancel()


def test_a_peer_with_the_token_can_join_and_observe():
    async def scenario():
        async with serving() as (_, address):
            agent, welcome = await channel.dial(*address, "token")
            agent.send_encoded(b'["FromALaterVersion", {}]\n')
            agent.send_encoded(b'["Sighting", {"rank": 0, "stance": "FromALaterVersion"}]\n')
            agent.send(JOIN)
            assert (welcome, (await agent.receive()).action) == (Welcome(7), Action.RUN)
            observer, _ = await channel.dial(*address, "token")
            observer.send(Observe())
            assert (await observer.receive()).phase == Phase.RUNNING

    asyncio.run(scenario())


def test_an_accepted_connection_holds_no_message_back():
    async def scenario():
        listener, accepted = socket.create_server(("127.0.0.1", 0)), asyncio.Queue()
        server = await channel.listen(listener, lambda _, writer: accepted.put(writer))
        with contextlib.closing(server), socket.create_connection(listener.getsockname()):
            connection = (await accepted.get()).get_extra_info("socket")
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

    asyncio.run(scenario())


def test_a_peer_with_another_token_is_refused():
    async def scenario():
        async with serving() as (_, address):
            with pytest.raises(PermissionError):
                await channel.dial(*address, "other")

    asyncio.run(scenario())


def test_a_coordinator_without_the_token_is_refused():
    async def impostor(reader, writer):
        writer.write(b'{"nonce": "1"}\n')
        writer.write(await reader.readline() + channel.encode(Welcome(9)))  # reflects the proof

    async def scenario():
        server = await asyncio.start_server(impostor, "127.0.0.1", 0)
        with pytest.raises(PermissionError, match="does not hold"):
            await channel.dial(*server.sockets[0].getsockname(), "token")

    asyncio.run(scenario())


@pytest.mark.parametrize(
    "junk",
    [
        channel.encode(JOIN),
        pickle.dumps(JOIN) + b"\n",
        b"GET / HTTP/1.1\r\n\r\n",
        b"[" * 50_000 + b"\n",
        b'{"nonce": "\\ud800", "proof": 1}\n',
        b"x" * (channel.MESSAGE_LIMIT + 1),
    ],
    ids=["no handshake", "pickle", "http", "deep", "wrong type", "too long"],
)
def test_junk_gets_nothing_but_the_challenge_and_changes_nothing(junk, caplog):
    async def scenario():
        async with serving() as (coordinator, address):
            reader, writer = await asyncio.open_connection(*address)
            assert b"nonce" in await reader.readline()
            writer.write(junk)
            assert await reader.read() == b""
            assert coordinator.report().phase == Phase.PENDING

    asyncio.run(scenario())
    assert caplog.records == []


def test_idle_callers_make_way_for_one_with_the_token(monkeypatch):
    monkeypatch.setattr(channel, "HANDSHAKE_SECONDS", 3600)

    async def scenario():
        async with serving() as (_, address):
            idle = []
            for _ in range(MAX_UNAUTHENTICATED + 1):
                idle.append(await asyncio.open_connection(*address))
                await idle[-1][0].readline()
            agent, _ = await channel.dial(*address, "token")
            agent.send(JOIN)
            assert (await agent.receive()).action == Action.RUN
            assert await idle[0][0].read() == b""
            assert not idle[1][0].at_eof()

    asyncio.run(scenario())


def test_a_flood_of_unknown_messages_ends_the_connection():
    async def scenario():
        async with serving() as (_, address):
            agent, _ = await channel.dial(*address, "token")
            agent.send_encoded(b'["Later", {}]\n' * channel.MAX_SKIPPED + channel.encode(JOIN))
            with pytest.raises(ConnectionError):
                await agent.receive()

    asyncio.run(scenario())


def test_a_message_past_the_limit_ends_even_a_trusted_connection():
    async def scenario():
        async with serving() as (coordinator, address):
            agent, _ = await channel.dial(*address, "token")
            agent.send(Join(0, 0, "x" * channel.MESSAGE_LIMIT, NodeState(), History()))
            with pytest.raises(ConnectionError):
                await agent.receive()
            assert coordinator.report().phase == Phase.PENDING

    asyncio.run(scenario())


def test_states_that_arrive_together_are_decoded_once_and_answered_at_once(monkeypatch):
    monkeypatch.setattr("rankwise.coordinator.server.TICK_SECONDS", 3600)
    monkeypatch.setattr(channel, "decode", mock.Mock(wraps=channel.decode))
    done = channel.encode(NodeState(attempt=0, done=True))

    async def scenario():
        async with serving() as (coordinator, address):
            agent, _ = await channel.dial(*address, "token")
            agent.send(JOIN)
            await agent.receive()
            coordinator.order = mock.Mock(wraps=coordinator.order)
            agent.send_encoded(done * 20)
            assert (await asyncio.wait_for(agent.receive(), 30)).action == Action.SUCCEED
            return coordinator.order.call_count

    assert asyncio.run(scenario()) == 1
    assert channel.decode.call_args_list.count(mock.call(done)) == 1


def test_a_missing_field_gets_a_default_of_its_own_or_is_named():
    first, second = (codec.loads(ProgressSample, "{}") for _ in range(2))
    assert first == second == ProgressSample()
    assert first.metrics is not second.metrics
    with pytest.raises(ValueError, match="Welcome is missing its incarnation"):
        codec.loads(Welcome, "{}")


def test_an_unknown_enum_value_gives_way_to_the_fields_default():
    assert codec.loads(NodeState, '{"attempt": 2, "settled": "Later"}') == NodeState(attempt=2)
    with pytest.raises(ValueError, match="expected Triage"):
        codec.loads(NodeState, '{"settled": 3}')


def test_a_dictionary_keeps_its_integer_keys():
    assert codec.loads(dict[int, str], codec.dumps({3: "a"})) == {3: "a"}


def test_the_codec_skips_unknown_keys_and_checks_known_ones():
    assert codec.loads(NodeState, '{"attempt": 2, "later": 1}') == NodeState(attempt=2)
    assert codec.loads(Join, codec.dumps(JOIN)) == JOIN
    huge = f'{{"attempt": {2**63}}}'
    for text in ('{"attempt": true}', '{"leaving_in": NaN}', '{"store": {}}', "[]", huge):
        with pytest.raises(ValueError, match=r"expected|missing"):
            codec.loads(NodeState, text)
