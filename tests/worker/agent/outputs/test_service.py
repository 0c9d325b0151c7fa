"""What the agent reports about its ranks' files, and when."""

import asyncio
import os
import threading
import time

import pytest

from rankwise.agent import tasks
from rankwise.agent.outputs import service, writer, written
from rankwise.agent.outputs.service import OutputService
from rankwise.agent.settings import Settings
from rankwise.agent.setup.workspace import Workspace
from rankwise.machine import volumes
from rankwise.protocol.config import JobConfig
from rankwise.protocol.identity import NodePosition
from rankwise.protocol.outputs import WrittenFiles
from tests.support.waiting import until


def modification_times(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.lstat().st_mtime_ns for path in files}


class Pod:
    """The service in a pod, where only a folder called `volume` outlives that."""

    def __init__(self, home):
        self.home, self.work, self.volume = home, home / "work", home / "volume"
        self.write("train.py", "settings.json")
        self.workspace = Workspace(
            home, str(self.work), str(self.work), None, modification_times(self.work)
        )

    def write(self, *names):
        for name in names:
            (path := self.work / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(name)

    def run(self, scenario, output=None, is_in_pod=True):
        job = JobConfig((), output_folder=output and str(output))
        ready_port = 1 if is_in_pod else None
        settings = Settings(job, NodePosition(0, 1, 1), "", "", 0, self.home, ready_port=ready_port)

        async def main():
            self._changed = asyncio.Event()
            self.service = OutputService(settings, lambda: self.workspace, self._changed.set)
            return await tasks.run_with_services(scenario(), self.service.run())

        return asyncio.run(asyncio.wait_for(main(), 60))

    def begin(self, node=0):
        newest = max(path.lstat().st_ctime for path in self.home.rglob("*"))
        until(lambda: time.time() > newest + 0.03, pause=0.01)
        self.service.begin_attempt(0, node)
        began, probe = time.time(), self.home / "clock"
        until(lambda: probe.touch() or probe.stat().st_ctime > began, pause=0.001)

    async def end(self):
        self.service.end_attempt()
        assert self.service.written_files.is_pending
        while (files := self.service.written_files) and files.is_pending:
            self._changed.clear()
            await self._changed.wait()
        return files

    def attempt(self, *names, **options):
        """What is reported after one attempt that writes these files."""

        async def scenario():
            self.begin()
            self.write(*names)
            return await self.end()

        return self.run(scenario, **options)

    @property
    def copies(self):
        files = (path for path in self.volume.rglob("*") if path.is_file())
        return {str(path.relative_to(self.volume)) for path in files}


@pytest.fixture
def pod(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(volumes, "dies_with_pod", lambda path: "/volume" not in str(path))
    return Pod(tmp_path_factory.mktemp("pod").resolve())


NOT_THE_JOBS = ["__pycache__/a.pyc", ".cache/hub/x", "env/pyvenv.cfg", ".rankwise-file-1/a.partial"]


def test_only_what_the_ranks_have_written_is_copied(pod):
    pod.write("made/by/prepare", "extended")
    report = pod.attempt("out/model.pt", "extended", *NOT_THE_JOBS, output=pod.volume)
    assert (report, pod.copies) == (None, {"node-0/out/model.pt", "node-0/extended"})


def test_without_an_output_folder_they_are_counted_and_the_largest_is_named(pod):
    report = pod.attempt("a", "out/the-largest.pt", "settings.json", *NOT_THE_JOBS)
    assert report == WrittenFiles(unkept=3, example="out/the-largest.pt")


def test_a_file_that_sync_has_shipped_is_not_the_jobs(pod):
    async def scenario():
        pod.begin()
        pod.write("train.py", "new.py")
        pod.workspace.shipped.update(modification_times(pod.work))
        return await pod.end()

    assert pod.run(scenario) is None


def test_a_job_without_code_uses_the_images_folder_but_not_the_mounts_in_it(pod, monkeypatch):
    monkeypatch.chdir(pod.work)
    monkeypatch.setattr(volumes, "mount_points", lambda: {str(pod.work / "secret")})
    pod.workspace = Workspace(pod.home)
    pod.attempt("model.pt", "secret/token", output=pod.volume)
    assert pod.copies == {"node-0/model.pt"}


def test_a_working_folder_on_a_volume_needs_no_copy_and_no_warning(pod):
    pod.work = pod.volume / "project"
    pod.workspace = Workspace(pod.home, folder=str(pod.work))
    assert pod.attempt("model.pt") is None
    assert pod.attempt("model.pt", output=pod.volume / "job") is None
    assert pod.copies == {"project/model.pt"}


def test_a_file_beside_the_working_folder_is_named_and_not_copied(pod):
    pod.workspace = Workspace(pod.home, str(pod.work), str(pod.work / "src"))
    report = pod.attempt("src/inside", "beside", output=pod.volume)
    assert "../beside: it is outside the working folder" in report.problem
    assert pod.copies == {"node-0/inside"}


def test_an_output_folder_that_dies_with_the_pod_is_a_problem(pod):
    assert "on no volume" in pod.attempt("model.pt", output=pod.work / "out").problem


def test_local_mode_counts_nothing(pod):
    async def scenario():
        pod.begin()
        pod.write("model.pt")
        pod.service.end_attempt()
        return pod.service.written_files

    assert pod.run(scenario, is_in_pod=False) is None


def test_a_file_goes_to_the_node_that_wrote_it(pod):
    async def scenario():
        for node in 2, 0:
            pod.begin(node)
            pod.write(f"shard-{node}")
        await pod.service.close()

    pod.run(scenario, pod.volume)
    assert pod.copies == {"node-2/shard-2", "node-0/shard-0"}


@pytest.mark.parametrize("is_stopping", [False, True])
def test_files_are_copied_while_ranks_run(pod, monkeypatch, is_stopping):
    monkeypatch.setattr("rankwise.agent.outputs.completeness.RECENT_SECONDS", -1)
    monkeypatch.setattr(service, "COPY_SECONDS", 600 if is_stopping else 0.01)

    async def scenario():
        pod.begin()
        pod.write("model.pt")
        if is_stopping:
            pod.service.copy_now()
        await asyncio.to_thread(until, (pod.volume / "node-0/model.pt").exists, 30)
        assert pod.service.written_files is None

    pod.run(scenario, pod.volume)


def test_a_volume_that_hangs_holds_up_neither_the_outcome_nor_the_exit(pod, monkeypatch):
    monkeypatch.setattr(writer, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(service, "_IDLE_POLL_SECONDS", 0.02)
    monkeypatch.setattr(os, "statvfs", lambda _: threading.Event().wait())

    async def scenario():
        pod.begin()
        pod.write("model.pt")
        report = await pod.end()
        await pod.service.close()
        return report

    assert "has not answered for 0.2 s" in pod.run(scenario, pod.volume).problem


def test_a_fault_in_the_copying_ends_no_agent(pod, monkeypatch):
    monkeypatch.setattr(written, "find", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in pod.attempt(output=pod.volume).problem
