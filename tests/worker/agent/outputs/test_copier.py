"""Copies of a working folder, made by the real writer."""

import os
import time

import pytest

from rankwise.agent.outputs import completeness, copier, written
from rankwise.agent.outputs.copier import Copier
from rankwise.agent.setup.workspace import Workspace


class Pod:
    """A working folder, and the copier that a pod would have for it."""

    def __init__(self, home, volume):
        self.work, self.on_progress = home / "work", lambda: None
        self.work.mkdir(parents=True)
        self._workspace = Workspace(home, str(self.work), str(self.work))
        self._copier = Copier(volume, lambda: self.on_progress())

    def write(self, **files):
        for name, text in files.items():
            (path := self.work / name.replace("__", "/")).parent.mkdir(exist_ok=True)
            path.write_text(text)
        return self

    def copy(self, has_ranks=False):
        files = written.find(self._workspace, 0, is_in_pod=False)
        return self._copier.update(
            ((0, file) for file in files), 0 if has_ranks else time.time_ns()
        )


@pytest.fixture
def volume(tmp_path):
    return tmp_path / "volume"


@pytest.fixture
def pod(tmp_path, volume):
    return Pod(tmp_path / "first", volume)


@pytest.fixture
def successor(tmp_path, volume):
    return Pod(tmp_path / "second", volume)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def displaced(volume):
    [folder] = volume.glob("node-0.before-*")
    return contents(folder)


def test_a_copy_has_the_files_links_modes_and_times(pod, volume):
    pod.write(run__model="weights", empty="")
    (pod.work / "run/model").chmod(0o640)
    (pod.work / "latest").symlink_to("run")
    os.mkfifo(pod.work / "pipe")
    assert pod.copy() is None
    assert contents(volume) == {"node-0/run/model": "weights", "node-0/empty": ""}
    assert os.readlink(volume / "node-0/latest") == "run"
    original, copy = (pod.work / "run/model").stat(), (volume / "node-0/run/model").stat()
    assert (copy.st_mode, copy.st_mtime_ns) == (original.st_mode, original.st_mtime_ns)


def test_a_pod_replaces_and_removes_its_own_copies_and_skips_what_has_not_changed(pod, volume):
    pod.write(best="1", same="s", step1__model="old").copy()
    inode = (volume / "node-0/same").stat().st_ino
    (pod.work / "step1/model").unlink()
    pod.write(best="22").copy()
    assert contents(volume) == {"node-0/best": "22", "node-0/same": "s"}
    assert not (volume / "node-0/step1").exists()
    assert (volume / "node-0/same").stat().st_ino == inode


def test_a_later_pod_destroys_nothing_of_an_earlier_one(pod, successor, volume):
    pod.write(best="only here", last="trained").copy()
    successor.copy()
    successor.write(last="from scratch").copy()
    successor.write(last="further").copy()
    assert contents(volume / "node-0") == {"best": "only here", "last": "further"}
    assert displaced(volume) == {"last": "trained"}


def test_a_pod_that_is_late_leaves_its_successors_copies_alone(pod, successor, volume):
    pod.write(last="1", gone="1").copy()
    pod.write(last="22")
    (pod.work / "gone").unlink()
    successor.write(last="333", gone="333")
    os.utime(successor.work / "last", (time.time() + 1,) * 2)
    successor.copy()
    pod.copy()
    assert contents(volume / "node-0") == {"last": "333", "gone": "333"}
    assert "22" in contents(volume).values()


def test_nothing_is_written_through_an_earlier_link(pod, successor, volume, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (pod.work / "out").symlink_to(elsewhere)
    pod.write(model__shard="a folder").copy()
    assert successor.write(out__file="new", model="a file").copy() is None
    assert contents(volume / "node-0") == {"out/file": "new", "model": "a file"}
    assert (contents(elsewhere), displaced(volume)) == ({}, {"model/shard": "a folder"})


def test_a_file_that_is_being_written_replaces_no_whole_one(pod, volume, monkeypatch):
    monkeypatch.setattr(completeness, "RECENT_SECONDS", -1)
    monkeypatch.setattr(completeness, "LOG_SECONDS", 0)
    pod.write(model="whole weights").copy(has_ranks=True)
    with (pod.work / "model").open("w") as file:
        print("half", file=file, flush=True)
        pod.copy(has_ranks=True)
        pod.copy(has_ranks=True)
        assert contents(volume) == {"node-0/model": "whole weights"}
    pod.copy(has_ranks=True)
    assert contents(volume) == {"node-0/model": "half\n"}


def test_a_deleted_checkpoint_stays_until_the_next_has_a_copy(pod, volume):
    pod.write(step1="old").copy()
    (pod.work / "step1").unlink()
    pod.write(step2="new").copy(has_ranks=True)
    assert contents(volume) == {"node-0/step1": "old"}
    pod.copy()
    assert contents(volume) == {"node-0/step2": "new"}


def test_a_log_is_copied_while_it_grows(pod, volume, monkeypatch):
    monkeypatch.setattr(completeness, "LOG_SECONDS", 0)
    with (pod.work / "metrics").open("w", buffering=1) as file:
        file.write("1\n")
        pod.copy(has_ranks=True)
        assert contents(volume) == {}
        file.write("2\n")
        pod.copy(has_ranks=True)
    assert contents(volume) == {"node-0/metrics": "1\n2\n"}


def test_a_file_that_is_rewritten_during_its_copy_is_not_shown(pod, volume):
    pod.write(model="1").copy()
    pod.write(model="22")
    pod.on_progress = lambda: pod.write(model="333")
    assert pod.copy() is None
    assert contents(volume) == {"node-0/model": "1"}


def test_what_does_not_fit_is_named_and_copied_once_there_is_room(pod, volume, monkeypatch):
    pod.write(old="1").copy()
    (pod.work / "old").unlink()
    pod.write(small="1", large="x" * 11)
    with monkeypatch.context() as patch:
        patch.setattr(os, "statvfs", lambda _: os.statvfs_result((1, 1, 99, 10, 10, *[0] * 5)))
        assert pod.copy().endswith("lacks 1 file, such as large: No space left on device")
    assert contents(volume).keys() == {"node-0/small", "node-0/old"}
    assert pod.copy() is None
    assert contents(volume).keys() == {"node-0/small", "node-0/large"}


def test_more_files_than_are_remembered_are_each_copied_once(pod, volume, monkeypatch):
    monkeypatch.setattr(copier, "MAX_REMEMBERED", 1)
    pod.write(a="1", b="2", c="3").copy()
    pod.copy()
    assert contents(volume) == {"node-0/a": "1", "node-0/b": "2", "node-0/c": "3"}
