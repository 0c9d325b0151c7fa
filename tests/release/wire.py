"""Writes the golden JSON of whichever Rankwise is imported, into the folder given as argument."""

import asyncio
import sys
import typing
from pathlib import Path
from unittest import mock

from rankwise.protocol import channel, codec, messages
from tests.release.discovery import find_class
from tests.release.examples import examples

# What one version stores and another may read: its package, and each name that its class has had.
STORED = {
    "job": ("rankwise.protocol", "JobConfig"),  # job.json
    "policy": ("rankwise.protocol", "Policy"),  # policy.json, and an annotation
    "handover": ("rankwise.protocol", "Handover"),  # handover.json, and an annotation
    "termination-message": ("rankwise.protocol", "TerminationMessage", "Note"),
    "avoids": ("rankwise_operator", "Avoidance"),  # an annotation
}
TOKEN = "the job's token"
WELCOME = messages.Welcome(7)


class Peer:
    """The far end of a channel: what it is given to say is read, and what is sent to it is kept."""

    def __init__(self, said=b""):
        self.heard = b""
        self.reader = asyncio.StreamReader()
        self.reader.feed_data(said)
        self.channel = channel.Channel(self.reader, self)

    def is_closing(self):
        return False

    def write(self, data):
        self.heard += data


def fixed_nonces(*nonces):
    return mock.patch("secrets.token_hex", side_effect=nonces)


async def _handshake():
    """What the coordinator and its caller send, with nonces that are named after them."""
    caller, coordinator = Peer(), Peer()

    def deliver(peer, other):
        def write(data):
            peer.heard += data
            other.reader.feed_data(data)

        peer.write = write

    deliver(caller, coordinator)
    deliver(coordinator, caller)
    with fixed_nonces("coordinator", "caller"):
        await asyncio.gather(
            caller.channel.challenge(TOKEN, WELCOME), coordinator.channel.answer(TOKEN)
        )
    return {"coordinator": caller.heard, "caller": coordinator.heard}


def _write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(dict.fromkeys(lines)))


def main(folder):
    for message_class in typing.get_args(messages.Message):
        lines = [channel.encode(message) for message in examples(message_class)]
        _write(folder / "messages" / f"{codec.parse(lines[0])[0]}.jsonl", lines)
    for name, where in STORED.items():
        lines = [f"{codec.dumps(value)}\n".encode() for value in examples(find_class(*where))]
        _write(folder / "stored" / f"{name}.jsonl", lines)
    for speaker, lines in asyncio.run(_handshake()).items():
        _write(folder / "handshake" / f"{speaker}.jsonl", [lines])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
