"""Which saves are recorded, and which loads count as a resume."""

import math
import os
import time
from pathlib import Path

import pytest

from rankwise.probe.work import WORK
from rankwise.protocol.work import PATH_BYTES, Resumption
from rankwise.saves import record


def test_only_saves_after_a_step_are_recorded_and_the_first_time_stays(rank):
    rank.begin()
    rank.save("cache.pt", "")
    assert WORK.saved is None
    for step in (10, 20):
        rank.step(step)
        rank.save(f"{step}.pt", "")
    saved = WORK.saved
    assert (saved.attempt, saved.step, saved.path) == (1, 20, os.path.realpath("20.pt"))
    assert (saved.first_time, saved.time) == tuple(map(os.path.getmtime, ["10.pt", "20.pt"]))


def test_old_files_in_a_saved_folder_do_not_date_the_job(rank):
    os.mkdir("out")
    for name in ("pretrained", ".metadata"):
        Path("out", name).touch()
    rank.age("out/pretrained", 600)
    record.note_save("out", 1, time.monotonic())
    assert WORK.saved.first_time == os.path.getmtime("out/.metadata")


@pytest.mark.parametrize(
    ("loads", "resumed"),
    [
        (["pretrained.pt"], None),
        (["optimizer.pt"], Resumption("Script", 20)),
        (["latest"], Resumption("Script", 20)),
        (["model.pt"], Resumption("Script", None)),
        (["optimizer.pt", "model.pt"], Resumption("Script", 20)),
        (["checkpoint-7/model.pt"], Resumption("Script", 7)),
        (["missing.pt"], None),
    ],
    ids=str,
)
def test_a_load_of_what_the_job_saved_is_a_resume(rank, loads, resumed):
    Path("pretrained.pt").touch()
    rank.age("pretrained.pt", 1)
    os.mkdir("checkpoint-7")
    os.symlink("optimizer.pt", "latest")
    rank.step(20)
    for name in ("checkpoint-7/model.pt", "model.pt", "optimizer.pt"):
        rank.save(name, "")
    rank.begin()
    for name in loads:
        record.note_load(name)
    assert WORK.resumed == resumed


def test_a_long_path_is_abridged_and_still_recognised(rank):
    rank.save(name := "x" * 200, "")
    assert len(WORK.saved.path) == PATH_BYTES
    rank.begin()
    record.note_load(name)
    assert WORK.resumed == Resumption("Script", 1)


def test_a_volume_with_whole_seconds_may_date_a_file_before_the_first_save(rank):
    rank.save("a.pt", "")
    rank.save("b.pt", "")
    os.utime("b.pt", (math.floor(WORK.saved.first_time),) * 2)
    rank.begin()
    record.note_load("b.pt")
    assert WORK.resumed


def test_what_this_attempt_wrote_is_no_resume(rank):
    rank.save("ckpt.pt", "")
    rank.begin()
    rank.save("mine.pt", "")
    Path("peers.pt").touch()
    rank.age("peers.pt", -1)
    for name in ("mine.pt", "peers.pt"):
        record.note_load(name)
    assert WORK.resumed is None


def test_a_load_once_the_attempt_is_under_way_is_no_resume(rank):
    rank.save("best.pt", "")
    rank.begin()
    for step in range(1, 6):
        rank.step(step)
    record.note_load("best.pt")
    assert WORK.resumed is None


def test_an_attempt_that_has_resumed_keeps_no_copy(rank):
    rank.save("ckpt.pt", "first")
    rank.begin()
    record.note_load("ckpt.pt")
    rank.save("ckpt.pt", "second")
    assert rank.contents() == {"ckpt.pt": "second"}


@pytest.mark.parametrize(("is_in_pod", "dies"), [(True, True), (True, False), (False, True)])
def test_a_save_that_dies_with_its_pod_is_warned_of(rank, monkeypatch, is_in_pod, dies):
    monkeypatch.setattr(record, "dies_with_pod", lambda _: dies)
    rank.begin(is_in_pod=is_in_pod)
    rank.step(1)
    rank.save("ckpt.pt", "")
    assert WORK.saved.is_ephemeral == ("EphemeralSave" in rank.warnings()) == (is_in_pod and dies)


def test_a_job_with_an_output_folder_is_told_to_save_there(monkeypatch):
    monkeypatch.setenv("RANKWISE_OUTPUT_DIR", "/results/job")
    assert record._ephemeral_warning("/work").endswith("save in $RANKWISE_OUTPUT_DIR")
