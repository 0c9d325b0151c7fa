"""The place where the volume's copy of a log meets the kubelet's part."""

import random
from datetime import UTC, datetime

import pytest

from rankwise_cli.client.log_join import join


def stamped(lines):
    times = ((datetime.fromtimestamp(time, UTC), text) for time, text in lines)
    return [f"{time:%Y-%m-%dT%H:%M:%S.%fZ} {text}\n".encode() for time, text in times]


def joined(kept, live):
    return [line.split()[1].decode() for line in join(stamped(kept), stamped(live))]


def test_either_part_can_be_missing():
    assert joined([(1, "a")], []) == joined([], [(1, "a")]) == ["a"]
    assert list(join(stamped([(1, "a")]), [b"unable to retrieve logs\n"])) == stamped([(1, "a")])


def test_a_copy_that_ended_long_before_loses_no_line_that_is_repeated():
    assert joined([(1, "a"), (2, "a")], [(60, "a")]) == ["a", "a", "a"]


@pytest.mark.parametrize("words", [1, 3, 10**9])
def test_each_line_comes_once_wherever_the_kubelet_has_cut_the_log(words):
    """Lines come in bursts on two streams, each of which reaches the kubelet late."""
    for seed in range(50):
        rng, now, kept, live, read_at = random.Random(seed), 100.0, [], [], [0.0, 0.0]
        for _ in range(40):
            now, stream = now + rng.choice([0.001, 0.002, 1]), rng.randrange(2)
            for text in (str(rng.randrange(words)) for _ in range(rng.randint(1, 5))):
                read_at[stream] = max(read_at[stream], now + rng.uniform(0, 0.02)) + 1e-5
                kept.append((now, text))
                live.append((read_at[stream], text))
        result = joined(kept, sorted(live)[rng.randrange(len(live)) :])
        assert sorted(result) == sorted(text for _, text in kept), seed
