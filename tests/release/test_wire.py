"""Today's code reads what earlier releases send and store, and writes what they can read."""

import asyncio
import dataclasses
import enum
import json
import re
import typing

import pytest

from rankwise.protocol import channel, codec, messages
from tests.release.discovery import find_class
from tests.release.pin import PINNED
from tests.release.wire import STORED, TOKEN, WELCOME, Peer, fixed_nonces

# The Python name of each kind, key and enum value that is not named as it is on the wire. This
# repeats the source on purpose: a mapping that is wrong there would still survive a round trip.
PYTHON_NAMES = {
    # Kinds
    "Answered": "EndOfAnswer",
    "Inquiry": "Query",
    "Pulse": "ProgressSample",
    "Sighting": "RankState",
    # Keys
    "alike": "failed_ranks",
    "barred": "excluded",
    "echo": "secondary",
    "flaw": "p2p_limitation",
    "inquest": "triage",
    "lines": "writes",
    "marks": "progress_key",
    "ousted": "asked_to_leave",
    "pulse": "progress",
    "settled": "finished_triage",
    "shunned": "avoided",
    "stance": "activity",
    "stances": "activities",
    "still": "idle_seconds",
    # Enum values
    "Calling": "IN_COLLECTIVE",
    "Exchanging": "IN_UNRECORDED_CALL",
    "GaveUp": "LOST_PEER",
    "Left": "LEFT_GROUP",
    "Locked": "IN_BUILD_LOCK",
    "Meeting": "IN_RENDEZVOUS",
    "Settle": "QUIESCE",
    "Unseen": "UNPROBED",
}
RENAMED = "if it was renamed on purpose, add it to PYTHON_NAMES"


def golden(pattern):
    paths = sorted(PINNED.glob(f"*/{pattern}"))
    assert paths, f"no golden files match {pattern}"
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(PINNED)))


def leaves(data, path=()):
    """Each plain value in parsed JSON, with its path, in the order in which they were written."""
    if not isinstance(data, dict | list):
        return [(path, data)]
    children = data.items() if isinstance(data, dict) else enumerate(data)
    return [leaf for key, child in children for leaf in leaves(child, (*path, key))]


def rewritten_and_original(written, lines):
    """The leaves of each line, without the keys that the release of `lines` never writes."""
    original = [leaves(json.loads(line)) for line in lines]
    known = {path for line in original for path, _ in line}
    rewritten = [
        [leaf for leaf in leaves(json.loads(line)) if leaf[0] in known] for line in written
    ]
    return rewritten, original


def assert_same_values(written, lines):
    rewritten, original = rewritten_and_original(written, lines)
    assert list(map(dict, rewritten)) == list(map(dict, original))


def assert_in_the_right_fields(value, data):
    """Checks that each part of the parsed JSON `data` has been read into its place in `value`."""
    if dataclasses.is_dataclass(value):
        fields = {field.name for field in dataclasses.fields(value)}
        for key, item in data.items():
            name = key if key in fields else PYTHON_NAMES.get(key)
            assert name in fields, f"{type(value).__name__} has no field for {key}; {RENAMED}"
            assert_in_the_right_fields(getattr(value, name), item)
    elif isinstance(value, tuple):
        for element, item in zip(value, data, strict=True):
            assert_in_the_right_fields(element, item)
    elif isinstance(value, dict):
        assert value.keys() == data.keys()
        for key, item in data.items():
            assert_in_the_right_fields(value[key], item)
    elif isinstance(value, enum.Enum):
        usual = re.sub(r"(?<=.)(?=[A-Z])", "_", data).upper()
        assert value.name == PYTHON_NAMES.get(data, usual), f"{data} is {value!r}; {RENAMED}"
    else:
        assert value == data


async def receive(line):
    peer = Peer(line)
    peer.reader.feed_eof()  # or an unknown kind would be skipped, and the channel would wait
    return await peer.channel.receive()


@golden("messages/*.jsonl")
def test_a_message_is_read_whole_and_written_back_the_same(path):
    lines = path.read_bytes().splitlines(keepends=True)
    received = [asyncio.run(receive(line)) for line in lines]
    for message, (kind, body) in zip(received, map(json.loads, lines), strict=True):
        assert type(message).__name__ == PYTHON_NAMES.get(kind, kind), RENAMED
        assert_in_the_right_fields(message, body)
    assert_same_values(map(channel.encode, received), lines)


def test_every_kind_of_message_has_a_golden_file():
    assert set(messages.KINDS.values()) == set(typing.get_args(messages.Message))
    pinned = {path.stem for path in PINNED.glob("*/messages/*.jsonl")}
    assert set(messages.KINDS) == pinned, "commit, then run: python -m tests.release.pin HEAD next"


@golden("stored/*.jsonl")
def test_a_stored_file_is_read_whole_and_written_back_the_same(path):
    lines = path.read_bytes().splitlines()
    values = [codec.loads(find_class(*STORED[path.stem]), line) for line in lines]
    for value, line in zip(values, lines, strict=True):
        assert_in_the_right_fields(value, json.loads(line))
    assert_same_values(map(codec.dumps, values), lines)


@golden("stored/termination-message.jsonl")
def test_a_termination_message_keeps_its_order_since_its_end_may_be_cut_off(path):
    lines = path.read_bytes().splitlines()
    values = [codec.loads(find_class(*STORED[path.stem]), line) for line in lines]
    rewritten, original = rewritten_and_original(map(codec.dumps, values), lines)
    assert rewritten == original


@golden("handshake")
@pytest.mark.parametrize(("ours", "theirs"), [("coordinator", "caller"), ("caller", "coordinator")])
def test_the_handshake_succeeds_with_a_released_peer(path, ours, theirs):
    async def shake_hands():
        peer = Peer((path / f"{theirs}.jsonl").read_bytes())
        peer.reader.feed_eof()
        with fixed_nonces(ours):
            if ours == "coordinator":
                await peer.channel.challenge(TOKEN, WELCOME)
            else:
                assert await peer.channel.answer(TOKEN) == WELCOME
        return peer.heard

    expected = (path / f"{ours}.jsonl").read_bytes()
    assert_same_values(asyncio.run(shake_hands()).splitlines(), expected.splitlines())
