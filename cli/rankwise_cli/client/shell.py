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
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from rankwise.access import drain, environment
from rankwise.access import shell as program
from rankwise.agent.process.reaper import TAG_VARIABLE
from rankwise.protocol.config import WORKER_FILE, Variable
from rankwise.protocol.identity import IDENTITY
from rankwise_cli.client import nodes, remote
from rankwise_cli.client.api import Api
from rankwise_cli.client.end_mark import EndMark
from rankwise_cli.client.websockets import CHUNK_BYTES
from rankwise_cli.errors import ClusterError
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan.template import CONFIG_FOLDER, HOME_FOLDER

# With these, a script would act as a rank, or the agent would take it for one of its own processes.
_UNSET = sorted({*IDENTITY, *Variable, TAG_VARIABLE})
# Short, since a user who has pressed Ctrl-C on a dead connection waits this long.
_SIGNAL_SECONDS = 15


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
    mark = EndMark()
    settings = {
        "end_mark": None if is_terminal else mark.text,
        "size": os.get_terminal_size(stdout.fileno()) if is_terminal else None,
        "environment": posixpath.join(HOME_FOLDER, environment.LINK),
        "has_prepare": bool(job.spec.prepare),
        "unset": _UNSET,
        "startup": f"{CONFIG_FOLDER}/{WORKER_FILE}/rankwise/startup",  # for `import rankwise`
        "folders": [nodes.working_folder(job, pod), nodes.CODE_FOLDER],  # `prepare` may make it
    }
    is_piped = bool(stdin) and not is_terminal
    modules = [drain, program] if is_piped else [program]
    words = [
        *remote.PYTHON,
        "-c",
        "".join(map(inspect.getsource, modules)),
        json.dumps(settings),
        *command,
    ]
    where = nodes.api_path(job, pod)
    with remote.Process(api, where, words, is_terminal, may_leave_input=is_piped) as process:
        if not (pid := process.readline().strip()).isdigit():
            process.check()
            raise ClusterError(f"python3 did not start in pod {pod.name}")

        def write_output() -> bool:
            _write(stdout, mark.take_output(process.output, is_last=not process.is_running))
            _write(stderr, bytes(process.errors))
            process.errors.clear()
            return process.is_running and mark.exit_code is None

        try:
            if is_terminal and source is not None:
                with _raw_mode(source), _size_changes() as changes:
                    _relay(process, source, stdout, write_output, changes)
            else:
                _relay(process, source, stdout, write_output)
            code = process.wait() if mark.exit_code is None else mark.exit_code
        except BaseException:
            # As closing a terminal does. Kubernetes would leave the command running.
            with contextlib.suppress(ClusterError):
                _send_signal(api, where, f"os.killpg({int(pid)}, signal.SIGHUP)")
            raise
        if mark.exit_code is not None:
            with contextlib.suppress(ClusterError):  # the command may have ended its pod
                _send_signal(api, where, f"os.kill({int(pid)}, signal.SIGUSR1)")
                while process.is_running:  # for the last of its errors
                    process.exchange()
                    write_output()
        elif not (code or is_terminal):
            raise ClusterError("the command has succeeded, but the end of its output was lost")
        return code


def _relay(
    process: remote.Process,
    source: int | None,
    stdout: BinaryIO,
    write_output: Callable[[], bool],
    size_changes: int | None = None,
) -> None:
    """Passes bytes both ways, until `write_output` says that no more will come.

    It reads input no faster than it can send.
    """
    unsent = b""
    if source is None:
        process.close_input()
    while write_output():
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


def _write(stream: BinaryIO, data: bytes) -> None:
    if data:
        stream.write(data)
        stream.flush()


def _send_signal(api: Api, pod: str, statement: str) -> None:
    """Runs the Python statement in the pod. The process that it names may have gone."""
    command = [*remote.PYTHON, "-c", f"import os, signal; {statement}"]
    with remote.Process(api, pod, command, connect_seconds=_SIGNAL_SECONDS) as process:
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
