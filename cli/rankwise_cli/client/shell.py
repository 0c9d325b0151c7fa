"""Runs a shell or a command on one of a job's nodes, connected to the user's terminal or pipes."""

import contextlib
import inspect
import json
import os
import posixpath
import select
import signal
import termios
import threading
import tty
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from rankwise.access import drain, environment
from rankwise.access import shell as program
from rankwise.agent.process.reaper import TAG_VARIABLE
from rankwise.protocol.config import WORKER_FILE, Variable
from rankwise.protocol.identity import IDENTITY
from rankwise_cli.client import nodes, remote
from rankwise_cli.client.api import Api
from rankwise_cli.client.websockets import CHUNK_BYTES
from rankwise_cli.errors import ClusterError
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan.template import CONFIG_FOLDER, HOME_FOLDER

# With these, a script would act as a rank, or the agent would take it for one of its own processes.
_UNSET = sorted({*IDENTITY, *Variable, TAG_VARIABLE})


def run(
    api: Api,
    job: TrainingJob,
    pod: Pod,
    command: Sequence[str],
    stdin: BinaryIO | None,
    stdout: BinaryIO,
    stderr: BinaryIO,
) -> int:
    """Returns the command's exit code. It gets a terminal if all three streams are one."""
    source = stdin.fileno() if stdin else None
    is_terminal = bool(stdin and stdin.isatty() and stdout.isatty() and stderr.isatty())
    settings = {
        "size": os.get_terminal_size(stdout.fileno()) if is_terminal else None,
        "environment": posixpath.join(HOME_FOLDER, environment.LINK),
        "has_prepare": bool(job.spec.prepare),
        "unset": _UNSET,
        "startup": f"{CONFIG_FOLDER}/{WORKER_FILE}/rankwise/startup",  # for `import rankwise`
        "folders": [nodes.working_folder(job, pod), nodes.CODE_FOLDER],  # `prepare` may make it
    }
    modules = [drain, program] if stdin and not is_terminal else [program]
    words = [
        *remote.PYTHON,
        "-c",
        "".join(map(inspect.getsource, modules)),
        json.dumps(settings),
        *command,
    ]
    where = nodes.api_path(job, pod)
    with remote.Process(api, where, words, is_terminal) as process:
        if not (pid := process.readline().strip()).isdigit():
            process.check()
            raise ClusterError(f"python3 did not start in pod {pod.name}")
        try:
            if is_terminal and source is not None:
                with _raw_mode(source), _size_changes() as changes:
                    _relay(process, source, stdout, stderr, changes)
            else:
                _relay(process, source, stdout, stderr, None)
            return process.wait()
        except BaseException:
            _hang_up(api, where, int(pid))
            raise


def _relay(
    process: remote.Process,
    source: int | None,
    stdout: BinaryIO,
    stderr: BinaryIO,
    size_changes: int | None,
) -> None:
    """Passes bytes both ways until the command ends. It reads input no faster than it can send."""
    unsent = b""
    if source is None:
        process.close_input()
    while True:
        for arrived, stream in (process.output, stdout), (process.errors, stderr):
            if arrived:
                stream.write(bytes(arrived))
                stream.flush()
                arrived.clear()
        if not process.is_running:
            return
        watched = [one for one in (None if unsent else source, size_changes) if one is not None]
        if process.exchange(unsent, watched):
            unsent = b""
        for ready in select.select(watched, [], [], 0)[0]:
            data = os.read(ready, CHUNK_BYTES)
            if ready == size_changes:
                process.resize(*os.get_terminal_size(stdout.fileno()))
            elif not (unsent := data):
                source = None
                process.close_input()


def _hang_up(api: Api, pod: str, pid: int) -> None:
    """Does what closing a terminal does. Kubernetes would leave the command running."""
    command = [*remote.PYTHON, "-c", f"import os, signal; os.killpg({pid}, signal.SIGHUP)"]
    with contextlib.suppress(ClusterError), remote.Process(api, pod, command) as process:
        process.wait()


@contextlib.contextmanager
def _raw_mode(terminal: int) -> Iterator[None]:
    """Passes every key on, Ctrl-C included, and restores the terminal afterwards."""
    before = termios.tcgetattr(terminal)
    try:
        tty.setraw(terminal, termios.TCSADRAIN)  # keeps what was typed ahead
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal has been closed
            termios.tcsetattr(terminal, termios.TCSADRAIN, before)


@contextlib.contextmanager
def _size_changes() -> Iterator[int]:
    """Yields a pipe that gets a byte now, and whenever the terminal's size changes."""
    with contextlib.ExitStack() as stack:
        reader, writer = os.pipe()
        stack.callback(os.close, reader)
        stack.callback(os.close, writer)
        if threading.current_thread() is threading.main_thread():  # no other can handle a signal
            before = signal.signal(signal.SIGWINCH, lambda *_: os.write(writer, b"."))
            stack.callback(signal.signal, signal.SIGWINCH, before)
        os.write(writer, b".")
        yield reader
