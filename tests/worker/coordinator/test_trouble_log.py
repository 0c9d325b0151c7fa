"""What the coordinator tells of slow ranks and of metrics that are not finite."""

import sys

from rankwise.coordinator import announcements
from rankwise.coordinator.queries import TrendRecorder
from rankwise.coordinator.trouble_log import FORGET_SECONDS, MAX_REMEMBERED, TroubleLog
from rankwise.protocol import channel
from rankwise.protocol.progress import NotFinite, Progress, ProgressSample
from rankwise.protocol.queries import CHART_POINTS, MAX_SERIES
from rankwise.protocol.readings import Readings
from rankwise.protocol.timings import SlowRank, TimeSplit
from tests.support.coordinator import running

TROUBLED = Progress(
    not_finite=(NotFinite("loss", 1, 7),), slow_ranks=(SlowRank(1, 2.0),), speed=0.5
)


def test_a_trouble_is_said_once_even_if_it_comes_and_goes():
    log = TroubleLog()
    assert log.new_lines(0, TROUBLED, 0) == [
        "loss became NaN or infinite on rank 1 at step 7",
        "rank 1 is 2.0 times slower than its peers; the job runs at 50% of its speed",
    ]
    for second in range(1, 1001):
        assert log.new_lines(0, None if second % 2 else TROUBLED, second) == []
    assert len(log.new_lines(0, TROUBLED, 1000 + FORGET_SECONDS)) == 2
    assert len(log.new_lines(1, TROUBLED, 1001 + FORGET_SECONDS)) == 2


def test_ever_new_names_do_not_flood_the_log():
    log = TroubleLog()
    each = (Progress(not_finite=(NotFinite(f"m{number}", 0),)) for number in range(200))
    assert sum(len(log.new_lines(0, progress, 0)) for progress in each) == MAX_REMEMBERED


def test_a_node_shows_its_own_times_and_readings_while_it_is_connected():
    job, splits, readings = running(), (TimeSplit(1, 0.1, 0.2),), Readings(cpu_throttled=0.5)
    job.observe(1, ProgressSample(0, 5, splits=splits, readings=readings), job.now)
    views = [announcements.view(job, pod) for pod in (0, 1)]
    assert [(view.splits, view.readings) for view in views] == [((), None), (splits, readings)]
    job.disconnect(1)
    assert announcements.view(job, 1).splits == ()


def test_the_brief_trend_is_bounded_and_keeps_a_metric_that_has_gone():
    recorder = TrendRecorder()
    for second in range(100):
        metrics = {f"m{second}": 1.0} | ({"loss": sys.float_info.max} if second < 95 else {})
        recorder.record(Progress(second, float(second), 1.0, metrics), second)
    brief = recorder.brief()
    assert channel.decode(channel.encode(brief)) == brief
    assert (len(brief.series), len(brief.series["loss"])) == (MAX_SERIES, CHART_POINTS)
    assert (brief.series["steps/s"][0], brief.series["steps/s"][-1]) == (0.5, 98)
