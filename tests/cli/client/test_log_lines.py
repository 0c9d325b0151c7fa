from rankwise_cli.client.log_lines import Filter, Reader
from rankwise_operator.api.status import Failure
from tests.support.pods import pod

LOG = [
    "[rank 0] first",
    "[rank 1] [rankwise] output of attempt 7",
    "[rankwise] output of attempt 1",  # stdout has overtaken stderr
    "[rank 0] second",
    "[rankwise] attempt 0 failed",
    "[rankwise] Traceback",
    "[rankwise] starting attempt 1",
    "[rankwise] output of attempt 1",
    "[rank 1] third \x1b[2J",
]


def stamped(lines, minute=0):
    return [
        f"1970-01-01T00:{minute:02}:00.{n:06}000Z {line}\n".encode() for n, line in enumerate(lines)
    ]


def texts(raw, failures=(), **wanted):
    return [line.text for line in Reader(pod(), failures, Filter(**wanted), 2).read(raw)]


def test_each_line_belongs_to_its_attempt_in_whatever_order_the_streams_come():
    assert texts(stamped(LOG), attempt=0) == [LOG[0], LOG[1], LOG[4], LOG[5]]
    assert texts(stamped(LOG), attempt=1) == [LOG[3], LOG[6], "[rank 1] third "]
    assert texts(stamped(LOG), attempt=1, ranks=[0]) == [LOG[3]]


def test_a_log_that_has_lost_its_start_goes_by_the_time_of_the_failures():
    failures = [Failure(attempt=2, cause="Signal", time="1970-01-01T00:01:00Z")]
    assert texts(stamped(LOG[:1], minute=30), failures, attempt=3) == LOG[:1]
    assert texts(stamped(LOG[:1], minute=1), failures, attempt=3) == []


def test_a_stream_that_is_opened_again_repeats_nothing():
    reader = Reader(pod(), [], Filter(), 2)
    raw = stamped(f"[rank 0] {number}" for number in range(5))
    lines = [*reader.read(raw[:3]), *reader.read(raw[1:])]
    assert [line.text[-1] for line in lines] == list("01234")


def test_a_launchers_lines_are_all_of_its_ranks_and_strays_get_their_node():
    raw = [*stamped(["[node 0] shared", "an entrypoint's"]), b"unable to \xff retrieve\n"]
    assert texts(raw[:2], ranks=[1]) == ["[node 0] shared"]
    assert texts(raw, ranks=[1]) == ["[node 0] shared", "[rankwise] unable to \\xff retrieve"]
    assert texts(raw)[1:] == ["[node 0] an entrypoint's", "[rankwise] unable to \\xff retrieve"]


MOVING = [
    "[node 0] as itself",
    "[rankwise] pod 0 is a spare in attempt 1",
    "an entrypoint's",
    "[rankwise] output of attempt 2",  # stdout has overtaken stderr
    "[node 1] as another",
    "[rankwise] pod 0 is node 1 of 2 in attempt 2",
    "[rank 3] a rank's",
    "[rankwise] the agent's",
]


def test_a_line_belongs_to_the_node_that_its_pod_was_running():
    raw = stamped(MOVING)
    assert texts(raw, nodes=[0]) == texts(raw, ranks=[1]) == MOVING[:1]
    assert texts(raw, nodes=[1]) == texts(raw, attempt=2) == MOVING[4:]
    assert texts(raw, ranks=[3]) == [MOVING[4], MOVING[6]]
    assert texts(raw, attempt=1) == [MOVING[1]]
    assert texts(raw)[2] == "[pod 0] an entrypoint's"


def test_a_log_that_has_lost_its_announcement_goes_by_its_ranks():
    assert texts(stamped(MOVING[6:]), nodes=[1]) == MOVING[6:]
