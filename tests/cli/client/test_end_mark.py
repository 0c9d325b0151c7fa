import random

from rankwise_cli.client.end_mark import EndMark


def test_the_output_is_whole_and_has_no_mark_however_it_is_cut_up():
    rng = random.Random(0)
    for _ in range(500):
        mark, arrived, taken, code = EndMark(), bytearray(), b"", rng.choice([0, 7, 0x1E])
        text = mark.text.encode()
        before, after = (b"".join(rng.choices([b"?", text[:1], text[:9]], k=4)) for _ in range(2))
        stream = before + text + bytes([code]) + after
        while stream:
            size = rng.randint(1, 40)
            arrived, stream = arrived + stream[:size], stream[size:]
            taken += mark.take_output(arrived, is_last=False)
        assert (taken, mark.exit_code) == (before + after, code)


def test_only_what_may_begin_the_mark_waits_and_only_until_the_connection_ends():
    mark = EndMark()
    arrived = bytearray(b"name? " + mark.text[:3].encode())
    assert mark.take_output(arrived, is_last=False) == b"name? "
    assert (mark.take_output(arrived, is_last=True), mark.exit_code) == (
        mark.text[:3].encode(),
        None,
    )
