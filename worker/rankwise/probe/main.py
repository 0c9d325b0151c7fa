"""Starts the probe in this interpreter, and runs its thread."""

import _thread
import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType

from rankwise.library.imports import after_import
from rankwise.library.topology import whole_number
from rankwise.probe.blocking import BlockingTest
from rankwise.probe.connection import Line
from rankwise.probe.exits import preceded
from rankwise.probe.groups import C10D, world
from rankwise.probe.sampler import Sampler
from rankwise.probe.steps import STEPS
from rankwise.probe.store import Rendezvous
from rankwise.protocol import samples
from rankwise.protocol.samples import SAMPLE_SECONDS, Hello
from rankwise.protocol.standby import ImportRecord
from rankwise.startup import PROBED

_LOCK_SECONDS = 2.0
_WATCHDOG_SECONDS = 0.25  # NCCL's notices a finished collective within 0.1 s


class Probe:
    """Without a RANK it lies dormant until the process joins a group, as under `mp.spawn`."""

    def __init__(self) -> None:
        """Installs the hooks, which must precede the imports, and so a standby's wait too."""
        self.before_meeting: Callable[[], None] = lambda: None
        self.recipe: Callable[[], ImportRecord] | None = None
        self._port, self._secret, self._folder = 0, "", os.getcwd()
        self._sampler = sampler = Sampler(self._folder)
        self._blocking, self._rendezvous = BlockingTest(), Rendezvous(sampler.recorder.memberships)
        self._lock = threading.Lock()
        self._rank: int | None = None
        self._lines: list[Line] = []
        self._handles_faults = self._is_over = False
        self._thread = 0
        sampler.exits.install(self._send, self._say_goodbye)
        for module, hook in {
            "torch": self._hook_into_torch,
            "torch.cuda.graphs": sampler.recorder.guard_captures,
            "torch.distributed.rendezvous": self._rendezvous.hook_into,
            C10D: self._hook_into_c10d,
        }.items():
            after_import(module, preceded(lambda _: None, hook))

    def start(self, port: str, secret: str) -> None:
        self._port, self._secret = int(port), secret
        self._rendezvous.port = os.environ.get("MASTER_PORT")
        # With RANK alone this may be a launcher, to which Kubeflow's convention gives that.
        if {"RANK", "LOCAL_RANK"} <= os.environ.keys() and "multiprocessing." not in " ".join(
            sys.orig_argv[:6]
        ):
            os.environ[PROBED] = str(os.getpid())  # so that its helpers get no probe
            self._connect(int(os.environ["RANK"]), whole_number(os.environ, "WORLD_SIZE"))
        # At once, since a checkpoint and a crash may follow before the next sample.
        STEPS.on_first = preceded(lambda: None, self._send)
        os.register_at_fork(after_in_child=preceded(lambda: None, self._after_fork))
        self._start_thread()

    def _connect(self, rank: int, world_size: int | None) -> None:
        hello = Hello(self._secret, os.getpid(), rank, world_size, self._folder)
        self._rank = rank
        self._lines = [Line(self._port, it) for it in (hello, replace(hello, is_for_dumps=True))]
        dumps = self._lines[1].fd
        if not faulthandler.is_enabled():
            faulthandler.enable(dumps)
            self._handles_faults = True
        # By default it is ignored, so it can do no harm once the handler has gone.
        faulthandler.register(signal.SIGURG, dumps)

    def _start_thread(self) -> None:
        """Unknown to `threading`, and deaf to signals, so that the script does not meet it."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        self._thread = threading.get_native_id()
        with contextlib.suppress(Exception):
            while not self._wake():
                time.sleep(SAMPLE_SECONDS)
            requests = b""
            while not self._is_over:
                self._send(requests)
                requests = self._lines[0].wait(SAMPLE_SECONDS)
        if not self._is_over:  # silence would be taken for a held GIL
            self._hang_up()

    def _wake(self) -> bool:
        with self._lock:
            if self._rank is None and (place := world()) and place[1] > 1:
                self._connect(*place)
        return self._rank is not None

    def _send(self, requests: bytes = b"", goodbye: bool = False) -> None:
        self._is_over |= goodbye  # the thread must keep out of PyTorch as the interpreter ends
        if not self._lines or not self._lock.acquire(timeout=_LOCK_SECONDS):
            return
        try:
            if self._rank is not None and (goodbye or not self._is_over):
                self._lines[0].send(self._answer(self._rank, requests, goodbye))
        finally:
            self._lock.release()

    def _answer(self, rank: int, requests: bytes, goodbye: bool) -> samples.Sample:
        sample = self._sampler.sample(rank, requests, goodbye)
        if samples.RECIPE in requests and self.recipe:
            sample = replace(sample, recipe=self.recipe())
        if samples.LIVE_STACK in requests:
            sample = replace(sample, live_stack=self._sampler.live_stack(rank))
        if samples.TEST_BLOCKED in requests:
            is_blocked = self._blocking.is_blocked(sample.awaits_gpu, sample.state.marks)
            sample = replace(sample, is_blocked=is_blocked)
        return replace(sample, thread=self._thread)

    def _say_goodbye(self, is_hurried: bool) -> None:
        self._send(goodbye=True)
        if self._lines:
            self._sampler.read_last_collectives(0 if is_hurried else _WATCHDOG_SECONDS)
            self._send(goodbye=True)

    def _hook_into_torch(self, torch: ModuleType) -> None:
        STEPS.hook_into(sys.modules["torch.optim.optimizer"])
        self._rendezvous.prepare_host(torch)

    def _hook_into_c10d(self, c10d: ModuleType) -> None:
        def before_destroying(group: object = None) -> None:
            if group is None or group is c10d.GroupMember.WORLD:
                self._sampler.note_leaving()
            else:
                self._sampler.recorder.memberships.reused_names.add(c10d._world.pg_names[group])

        def before_meeting(*_: object, **__: object) -> None:
            self.before_meeting()
            self._sampler.note_joining()
            if c10d.is_nccl_available():
                self._blocking.install()

        hooks: dict[str, Callable[..., None]] = {
            "init_process_group": before_meeting,
            "destroy_process_group": before_destroying,
        }
        for name, hook in hooks.items():
            setattr(c10d, name, preceded(getattr(c10d, name), hook))
        is_old = not hasattr(sys.modules["torch._C._distributed_c10d"], "_dump_fr_trace")
        if is_old and (size := os.environ.get("TORCH_FR_BUFFER_SIZE")):
            os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", size)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._hang_up()
        if self._rank is None and not world():  # or it is a rank's helper
            self._start_thread()

    def _hang_up(self) -> None:
        lines, self._lines = self._lines, []
        if lines:
            faulthandler.unregister(signal.SIGURG)
            if self._handles_faults:
                faulthandler.disable()
            for line in lines:
                line.close()
