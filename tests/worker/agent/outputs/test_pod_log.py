"""A pod's log on a volume that works, refuses or hangs."""

import os
from datetime import datetime

import pytest

from rankwise.agent.outputs import pod_log, writer
from rankwise.agent.outputs.pod_log import PodLog
from rankwise.console import HEADING
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def short_pause(monkeypatch):
    monkeypatch.setattr(pod_log, "PAUSE_SECONDS", 0.01)


def texts(file):
    return [line.partition(" ")[2] for line in file.read_text().splitlines()]


def test_each_line_has_its_time_and_the_last_is_written_at_the_end(tmp_path):
    log = PodLog(file := tmp_path / "job/pod.log")
    log.wait_for_folder()
    assert file.parent.is_dir()
    log.add("first\n\n")
    until(lambda: file.exists() and texts(file) == ["first", ""])
    log.add("last\n")
    log.close()
    assert (texts(file), log.problem) == (["first", "", "last"], None)
    datetime.strptime(file.read_text().split()[0], "%Y-%m-%dT%H:%M:%S.%f%z")


def test_lines_wait_for_a_broken_volume_up_to_a_limit_and_the_gap_is_marked(tmp_path, monkeypatch):
    monkeypatch.setattr(pod_log, "BUFFER_BYTES", 50)
    (obstacle := tmp_path / "job").touch()
    log = PodLog(file := obstacle / "pod.log")
    for text in "1\n", "2\n", "3\n", f"{HEADING}1\n4\n":
        log.add(text)
    assert "cannot be written to the output folder: File exists" in until(lambda: log.problem)
    obstacle.unlink()
    until(lambda: file.exists() and not log.problem)
    log.add("5\n")
    log.close()
    gap = "[rankwise] the volume could not take 3 lines here"
    assert texts(file) == ["1", "2", gap, f"{HEADING}1", "5"]
    assert "lacks 3 lines" in log.problem


def test_a_write_that_is_repeated_leaves_no_line_twice(tmp_path):
    (file := tmp_path / "pod.log").write_bytes(b"1\n2\nha")
    process = writer.Writer()
    process.append(file, 2, b"2\nhalf\n")
    process.close()
    assert file.read_bytes() == b"1\n2\nhalf\n"


def test_a_volume_that_hangs_holds_up_no_line_and_no_exit(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "STALL_SECONDS", 0.3)
    os.mkfifo(file := tmp_path / "pod.log")
    log = PodLog(file)
    log.add("line\n")
    log.close()
    assert "cannot be written" in log.problem
