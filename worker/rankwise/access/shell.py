"""Becomes the user's command, or a shell. It is sent as part of a URL, so keep it short."""

import contextlib
import json
import os
import shutil
import signal
import sys
import termios
from fcntl import ioctl
from struct import pack


def outlive_command(end_mark: str) -> None:
    """Returns in a child. This process stays until SIGUSR1 says that all output has arrived.

    The container runtime may drop output that is still on its way when the process exits.
    """
    if child := os.fork():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        code = code if code >= 0 else 128 - code
        os.set_blocking(1, True)
        os.write(1, end_mark.encode() + bytes([code]))
        signal.sigtimedwait([signal.SIGUSR1], 600)
        os._exit(code)


def main(settings_as_json: str, *command: str) -> None:
    settings = json.loads(settings_as_json)
    with contextlib.suppress(OSError):
        os.setsid()
    print(os.getpid(), flush=True)  # with which the CLI can hang up
    if size := settings["size"]:
        ioctl(0, termios.TIOCSWINSZ, pack("4H", size[1], size[0], 0, 0))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    try:
        with open(settings["environment"], "rb") as published:
            found = json.load(published)
    except OSError:
        found = {"variables": os.environ, "is_prepared": not settings["has_prepare"]}
    if not found["is_prepared"]:
        print("rankwise: what prepare exports is not available in this shell", file=sys.stderr)
    env = {name: text for name, text in found["variables"].items() if name not in settings["unset"]}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [settings["startup"], env.get("PYTHONPATH")]))
    if "TERM" in os.environ:
        env["TERM"] = os.environ["TERM"]
    os.chdir(next(filter(os.path.isdir, [*settings["folders"], "."])))
    env["PWD"] = os.getcwd()
    if settings["end_mark"]:
        outlive_command(settings["end_mark"])
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    command = command or (shutil.which("bash", path=env.get("PATH")) or "/bin/sh",)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        print(f"rankwise: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    main(*sys.argv[1:])
