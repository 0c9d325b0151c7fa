"""A standby becomes its local rank at any node and size, and no library keeps a stale value."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from rankwise import startup
from rankwise.agent.process.output import Output
from rankwise.agent.process.ranks import Launch
from rankwise.agent.process.reaper import Reaper
from rankwise.agent.setup.environment import expand
from rankwise.agent.standby import sharing
from rankwise.agent.standby.pool import NextAttempt, StandbyPool
from rankwise.machine.memory import MemoryGauge
from rankwise.protocol.standby import ImportRecord, RecordedImport
from rankwise.startup import POSITION

IS_EARLY = "import os; is_early = not os.path.exists('released')\n"
ENDING = "\nimport json; print(json.dumps(seen))"
NATIVE = """
#include <stdlib.h>
static const char *rank;
__attribute__((constructor)) static void start(void) { rank = getenv(NAME); }
int value(void) { return atoi(rank); }
"""
LOADS_NATIVE = "import ctypes; rank = ctypes.CDLL('./libnative.so').value()"


class Pod:
    """A real pool with one local rank, whose standby expects to be rank 1 of 2."""

    def __init__(self, project):
        self._project, self.words = project, ("train.py",)
        project.library("heavy", IS_EARLY)

    def launch(self, rank, size=2):
        folder = self._project.folder
        path = os.pathsep.join([startup.FOLDER, str(folder / "site-packages")])
        env = {"RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_RANK": "0", "PYTHONPATH": path}
        command = (sys.executable, *(expand(word, env) for word in self.words))
        used = frozenset(name for name in POSITION if f"$({name})" in str(self.words))
        return Launch(
            f"rank {rank}", command, env, str(folder), rank, local_rank=0, position_in_command=used
        )

    def record(self, *names, **entry):
        """What rank 0 would share, had it imported these libraries."""
        libraries, folder = self._project.folder / "site-packages", str(self._project.folder)
        imports = [
            RecordedImport(name, f"{libraries}/{name}.py", (folder,), folder, **entry)
            for name in names
        ]
        position = {"RANK": "0", "WORLD_SIZE": "2"}
        return sharing.pack([ImportRecord(tuple(imports), 1, position=position)], None)

    def run(self, script, shared, rank, size=2, undecided=frozenset(), meanwhile=lambda: None):
        """Loads a standby and makes it `rank`. Returns `seen`, and whether the start was warm."""
        self._project.write("train.py", script + ENDING)
        return asyncio.run(self._run(shared, self.launch(rank, size), undecided, meanwhile))

    async def _run(self, shared, launch, undecided, meanwhile):
        reaper, expected = Reaper(), NextAttempt([self.launch(1)], undecided=undecided)
        is_warm = asyncio.Event()
        pool = StandbyPool(
            "node 1", reaper, lambda: expected, lambda: pool.is_warm and is_warm.set()
        )
        pool.adopt(shared)
        running = asyncio.create_task(pool.run())
        try:
            await asyncio.wait_for(is_warm.wait(), 60)
            running.cancel()
            meanwhile()
            self._project.write("released", "")
            child = pool.release([launch], is_restart=True).get(0) or reaper.spawn(
                launch.command, launch.env, launch.folder, Output(launch.label)
            )
            assert await asyncio.wait_for(child.exit, 60) == 0, child.output.tail
            await child.output.drain(10)
            return json.loads(child.output.tail[-1]), pool.started_warm
        finally:
            await reaper.end_all()


@pytest.fixture
def pod(project):
    return Pod(project)


def compile_native(project, name):
    project.write("native.c", NATIVE)
    command = ["cc", "-shared", "-fPIC", f'-DNAME="{name}"', "native.c", "-o", "libnative.so"]
    subprocess.run(command, cwd=project.folder, check=True)


READERS = {
    "plainly": "rank = int(os.environ['RANK'])",
    "as bytes": "rank = int(dict(os.environb)[b'RANK'])",
    "from a copy": "rank = int(os.environ.copy()['RANK'])",
    "by comparing": "rank = 1 if ('RANK', '1') in list(os.environ.items()) else 5",
    "for later": "kept = [v for k, v in os.environ.items() if k == 'RANK']\n"
    "def __getattr__(name):\n"
    "    if name != 'rank': raise AttributeError(name)\n"
    "    return int(kept[0])",
    "in a thread": "import threading; found = []\n"
    "(thread := threading.Thread(target=lambda: found.append(os.getenv('RANK')))).start()\n"
    "thread.join(); rank = int(found[0])",
    "holding a lock": "with open('lock', 'w'):\n    rank = int(os.environ['RANK'])",
    "in native code": LOADS_NATIVE,
}
SCRIPT = "import heavy, reader; seen = [reader.rank, heavy.is_early, reader.is_early]"


@pytest.mark.parametrize("how", READERS)
@pytest.mark.parametrize("is_spare", [False, True], ids=["node", "spare"])
def test_a_library_that_reads_the_rank_on_import_gets_the_true_one(project, pod, how, is_spare):
    if how == "in native code":
        compile_native(project, "RANK")
    project.library("reader", IS_EARLY + READERS[how])
    undecided = POSITION if is_spare else frozenset()
    seen, is_warm = pod.run(SCRIPT, pod.record("heavy", "reader"), 5, undecided=undecided)
    # Only a plain read can wait for the release. For the others, a spare stops before the library.
    has_waited = is_spare and how in ("plainly", "as bytes")
    assert (seen, is_warm) == ([5, is_spare, has_waited], is_spare)


@pytest.mark.parametrize("how", ["plainly", "in native code"])
def test_a_library_that_reads_the_rank_stays_loaded_if_only_the_size_changes(project, pod, how):
    compile_native(project, "RANK")
    project.library("reader", IS_EARLY + READERS[how])
    assert pod.run(SCRIPT, pod.record("heavy", "reader"), 1, size=3) == ([1, True, True], True)


def test_listing_the_environment_or_running_a_program_ties_no_library_to_a_rank(project, pod):
    source = """
import subprocess
settings = {name: text for name, text in os.environ.items() if name.startswith("OWN_")}
subprocess.run(["/bin/true"]), subprocess.run(["/bin/true"], env=os.environ | {"LC_ALL": "C"})
"""
    project.library("lister", IS_EARLY + source)
    script = "import lister, os; seen = lister.is_early, os.popen('echo $RANK $WORLD_SIZE').read()"
    assert pod.run(script, pod.record("lister"), 5, size=6) == ([True, "5 6\n"], True)


@pytest.mark.parametrize(("name", "is_warm"), [("torch", True), ("other", False)])
def test_only_pytorch_may_copy_the_whole_environment_natively(project, pod, name, is_warm):
    project.library(name, IS_EARLY + "os.system('true')")
    script = f"import {name}; seen = {name}.is_early"
    assert pod.run(script, pod.record(name), 5) == (is_warm, is_warm)


def test_a_release_in_the_middle_of_an_import_is_checked_for_native_reads(project, pod):
    compile_native(project, "WORLD_SIZE")
    project.library("reader", f"{IS_EARLY}{LOADS_NATIVE}\nos.environ['RANK']")
    shared, undecided = pod.record("heavy", "reader"), startup.OF_NODE
    assert pod.run(SCRIPT, shared, 5, size=6, undecided=undecided) == ([6, False, False], False)


@pytest.mark.parametrize("reads", ["", "os.environ['RANK']; "], ids=["loaded", "paused"])
def test_a_variable_that_the_script_derives_from_its_rank_is_not_taken_over(project, pod, reads):
    project.library("cache", f"import os; {reads}folder = os.environ['CACHE']")
    script = (
        "import os; os.environ['CACHE'] = os.environ['RANK']\nimport cache; seen = cache.folder"
    )
    shared = pod.record("cache", env_changes={"CACHE": "0"})
    assert pod.run(script, shared, 5, undecided=POSITION) == ("5", False)


@pytest.mark.parametrize("start", [("train.py",), ("-m", "train")])
def test_a_standby_gets_the_arguments_of_its_new_position(project, pod, start):
    pod.words = (*start, "--rank=$(RANK)", "-v", "$(WORLD_SIZE)")
    project.library("named", IS_EARLY + "import argparse; argparse.ArgumentParser()")
    script = "import named, sys\n"
    script += "seen = named.is_early, type(sys.argv) is list, sys.argv[1:], sys.orig_argv[-3:]"
    words = ["--rank=5", "-v", "6"]
    assert pod.run(script, pod.record("named"), 5, size=6) == ([True, True, words, words], True)


@pytest.mark.parametrize(
    ("source", "is_spare", "is_early"),
    [
        ("import sys; words = sys.argv[1:]", False, [False, False]),
        ("import sys; words = sys.argv[1:]", True, [True, True]),
        ("import sys; words = ' '.join(sys.orig_argv).split()", True, [True, True]),
        ("from sys import argv as words", True, [True, False]),
    ],
)
def test_a_library_that_reads_the_arguments_gets_the_true_ones(
    project, pod, source, is_spare, is_early
):
    pod.words = ("train.py", "$(RANK)")
    project.library("reader", IS_EARLY + source)
    script = "import heavy, reader; seen = reader.words[-1], heavy.is_early, reader.is_early"
    undecided = POSITION if is_spare else frozenset()
    found = pod.run(script, pod.record("heavy", "reader"), 5, undecided=undecided)
    assert found == (["5", *is_early], is_spare)


def test_a_standby_starts_over_if_the_script_itself_is_named_after_the_rank(project, pod):
    pod.words = ("$(RANK).py",)
    project.write("1.py", "print(1)")
    project.write("5.py", "print(5)")
    assert pod.run("", pod.record("heavy"), 5) == (5, False)


def test_a_spare_that_is_short_of_memory_has_no_standbys(pod, monkeypatch):
    logged = []  # the real log writes from another thread, at some later moment
    monkeypatch.setattr("rankwise.agent.standby.pool.log", logged.append)
    monkeypatch.setattr(MemoryGauge, "free", lambda _: 0)
    script = "import os; os.getpid()\nimport heavy; seen = heavy.is_early"
    assert pod.run(script, pod.record("heavy"), 5) == (False, False)
    assert "node 1 starts cold: standbys take" in "".join(logged)


def test_the_environment_can_still_be_read_after_the_interpreter_has_ended():
    """PyTorch's destructors call `getenv`, which goes through the watched entries too."""
    source = """if True:
        import ctypes
        from rankwise.warm.native_reads import NativeReads
        NativeReads(["RANK"]).close()
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc.__cxa_atexit(libc.getenv, ctypes.c_void_p(libc.strdup(b"NOT_SET")), None)
    """
    assert subprocess.run([sys.executable, "-c", source], env={"RANK": "3"}).returncode == 0
