"""Starts the probe in this interpreter, and runs its thread."""

import _thread
import contextlib
import faulthandler
import functools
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
from rankwise.probe.connection import Connection
from rankwise.probe.exits import with_hook
from rankwise.probe.groups import C10D, world
from rankwise.probe.sampler import Sampler
from rankwise.probe.steps import STEPS
from rankwise.probe.store import StoreHook
from rankwise.probe.work import WORK
from rankwise.protocol import samples
from rankwise.protocol.samples import SAMPLE_SECONDS, Hello
from rankwise.protocol.standby import ImportRecord
from rankwise.startup import PROBED, is_rank

_LOCK_SECONDS = 2.0
_WATCHDOG_SECONDS = 0.25  # NCCL's watchdog notices a finished collective within 0.1 s


class Probe:
    """Hooks into the script, and sends the agent samples from a background thread.

    `entry` creates one in each rank's interpreter and then calls `start`. Samples are sent from
    that thread and from hooks on the script's threads, so a lock guards the sampler and the
    connection. In a process without a RANK, as under `mp.spawn`, the probe connects only once the
    process has joined a group.
    """

    def __init__(self) -> None:
        """Installs the hooks. They must precede all imports, including those of a standby."""
        self.before_rendezvous: Callable[[], None] = lambda: None
        self.import_record: Callable[[], ImportRecord] | None = None
        self._port, self._secret, self._folder = 0, "", os.getcwd()
        self._sampler = sampler = Sampler(self._folder)
        self._blocking, self._store_hook = BlockingTest(), StoreHook(sampler.recorder.joined_groups)
        self._lock = threading.Lock()
        self._rank: int | None = None
        self._connections: list[Connection] = []  # for samples, and for faulthandler's dumps
        self._handles_faults = self._is_over = False
        self._thread = 0
        sampler.exits.install(self._send, self._send_final_samples)
        for module, hook in {
            "torch": self._hook_into_torch,
            "torch.cuda.graphs": sampler.recorder.guard_captures,
            "torch.distributed.rendezvous": self._store_hook.hook_into,
            C10D: self._hook_into_c10d,
        }.items():
            after_import(module, with_hook(lambda _: None, hook))

    def start(self, port: str, secret: str) -> None:
        """Connects to the agent if this process is a rank, and starts the thread."""
        self._port, self._secret = int(port), secret
        with contextlib.suppress(Exception):  # rank 0 then serves the store itself
            self._store_hook.begin()
        if is_rank():
            os.environ[PROBED] = str(os.getpid())  # so that its helpers get no probe
            self._connect(int(os.environ["RANK"]), whole_number(os.environ, "WORLD_SIZE"))
        # At once, since a checkpoint and a crash may follow before the next sample.
        STEPS.on_first_step = WORK.send = with_hook(lambda: None, self._send)
        os.register_at_fork(after_in_child=with_hook(lambda: None, self._after_fork))
        self._start_thread()

    def _connect(self, rank: int, world_size: int | None) -> None:
        hello = Hello(self._secret, os.getpid(), rank, world_size, self._folder, _program())
        self._rank = rank
        self._connections = [
            Connection(self._port, greeting)
            for greeting in (hello, replace(hello, is_for_dumps=True))
        ]
        dumps = self._connections[1].fd
        if not faulthandler.is_enabled():
            faulthandler.enable(dumps)
            self._handles_faults = True
        # SIGURG is ignored by default, so it can do no harm once the handler has gone.
        faulthandler.register(signal.SIGURG, dumps)

    def _start_thread(self) -> None:
        """Starts a thread that `threading` does not list and that takes none of the signals.

        It returns once that thread runs. Until then, Python 3.14 would dump no stack in a crash.
        """
        started = threading.Event()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, (started,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        started.wait(_LOCK_SECONDS)

    def _run(self, started: threading.Event) -> None:
        self._thread = threading.get_native_id()
        started.set()
        with contextlib.suppress(Exception):
            while not self._connect_if_joined():
                time.sleep(SAMPLE_SECONDS)
            requests = b""
            while not self._is_over:
                self._send(requests)
                requests = self._connections[0].wait(SAMPLE_SECONDS)
        if not self._is_over:  # silence would be taken for a held GIL
            self._disconnect()

    def _connect_if_joined(self) -> bool:
        """Connects if the process has joined a group since. Returns whether it is a rank."""
        with self._lock:
            if self._rank is None and (rank_and_size := world()) and rank_and_size[1] > 1:
                self._connect(*rank_and_size)
        return self._rank is not None

    def _send(self, requests: bytes = b"", is_final: bool = False) -> None:
        self._is_over |= is_final  # the thread must keep out of PyTorch as the interpreter ends
        if not self._connections or not self._lock.acquire(timeout=_LOCK_SECONDS):
            return
        try:
            if self._rank is not None and (is_final or not self._is_over):
                self._connections[0].send(self._build_sample(self._rank, requests, is_final))
        finally:
            self._lock.release()

    def _build_sample(self, rank: int, requests: bytes, is_final: bool) -> samples.Sample:
        """A sample, with whatever else the agent has requested."""
        sample = self._sampler.sample(rank, requests, is_final)
        if samples.IMPORT_RECORD in requests and self.import_record:
            sample = replace(sample, import_record=self.import_record())
        if samples.LIVE_STACK in requests:
            sample = replace(sample, live_stack=self._sampler.live_stack(rank))
        if samples.TEST_BLOCKED in requests:
            is_blocked = self._blocking.is_blocked(sample.awaits_gpu, sample.state.progress_key)
            sample = replace(sample, is_blocked=is_blocked)
        return replace(sample, probe_thread=self._thread)

    def _send_final_samples(self, is_immediate: bool) -> None:
        """Reports the exit at once, and again when the last collectives have been read."""
        self._send(is_final=True)
        if self._connections:
            self._sampler.read_last_collectives(0 if is_immediate else _WATCHDOG_SECONDS)
            self._send(is_final=True)

    def _hook_into_torch(self, torch: ModuleType) -> None:
        STEPS.hook_into(sys.modules["torch.optim.optimizer"])
        self._store_hook.prepare_host(torch)
        self._sampler.timer.hook_into(sys.modules["torch.optim.optimizer"])

    def _hook_into_c10d(self, c10d: ModuleType) -> None:
        def before_destroying(group: object = None) -> None:
            if group is None or group is c10d.GroupMember.WORLD:
                self._sampler.note_leaving()
            else:
                self._sampler.recorder.joined_groups.reused_names.add(c10d._world.pg_names[group])

        def before_rendezvous(*_: object, **__: object) -> None:
            self.before_rendezvous()
            self._sampler.note_joining()
            if c10d.is_nccl_available():
                self._blocking.install()

        hooks: dict[str, Callable[..., None]] = {
            "init_process_group": before_rendezvous,
            "destroy_process_group": before_destroying,
        }
        for name, hook in hooks.items():
            setattr(c10d, name, with_hook(getattr(c10d, name), hook))
        vars(c10d)["init_process_group"] = self._sending_after(c10d.init_process_group)
        is_old = not hasattr(sys.modules["torch._C._distributed_c10d"], "_dump_fr_trace")
        if is_old and (size := os.environ.get("TORCH_FR_BUFFER_SIZE")):
            os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", size)

    def _sending_after(self, function: Callable[..., object]) -> Callable[..., object]:
        """Wraps `function` to send a sample at once, in case the rank is killed right after it."""

        @functools.wraps(function)
        def sending(*args: object, **options: object) -> object:
            result = function(*args, **options)
            with contextlib.suppress(Exception):
                self._send()
            return result

        return sending

    def _after_fork(self) -> None:
        """Drops the parent's connections in a child, which may yet become a rank of its own."""
        self._lock = threading.Lock()
        self._disconnect()
        if self._rank is None and not world():  # or it is a rank's helper
            self._start_thread()

    def _disconnect(self) -> None:
        connections, self._connections = self._connections, []
        if connections:
            faulthandler.unregister(signal.SIGURG)
            if self._handles_faults:
                faulthandler.disable()
            for connection in connections:
                connection.close()


def _program() -> str:
    """The name of the script or the module that this interpreter runs, or "-c"."""
    name = "".join(sys.argv[:1])
    # Until a module is loaded, `sys.argv` has "-m" in place of its name.
    return sys.orig_argv[-len(sys.argv)] if name == "-m" else os.path.basename(name)
