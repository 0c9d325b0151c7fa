"""Downloads pods' logs from a job's output folder, through a pod that has it mounted."""

import io
import json
import posixpath
from collections.abc import Callable
from pathlib import Path

from rankwise.protocol.outputs import LOGS_FOLDER, LogFile
from rankwise_cli.client import remote
from rankwise_cli.client.api import Api
from rankwise_cli.errors import ClusterError

# How long the volume may take to answer.
VOLUME_SECONDS = 30

# Runs in the pod. It sends the folder's names, and is told which files to send. Each comes in
# pieces, of which each follows a line with its length, and the last is empty.
PROGRAM = """
import json, os, signal, sys

folder, seconds, out = sys.argv[1], int(sys.argv[2]), sys.stdout.buffer

def send(data):
    signal.alarm(0)  # the reader may take its time
    out.write(b"%d\\n%s" % (len(data), data))
    out.flush()
    signal.alarm(seconds)  # which ends the program also while it waits for the volume

def seek_last(file, lines):
    start = file.seek(0, os.SEEK_END)
    while start and lines >= 0:
        end, start = start, max(0, start - 65536)
        file.seek(start)
        lines -= file.read(end - start).count(b"\\n")
    file.seek(start)
    if start:
        file.readline()

try:
    signal.alarm(seconds)
    send(json.dumps(os.listdir(folder)).encode())
    signal.alarm(0)
    names, last = json.loads(sys.stdin.buffer.readline())
    signal.alarm(seconds)
    for name in names:
        with open(os.path.join(folder, name), "rb") as file:
            left = os.fstat(file.fileno()).st_size
            if last is not None:
                seek_last(file, last)
                left -= file.tell()
            while left > 0 and (data := file.read(min(left, 2**20))):
                send(data)
                left -= len(data)
        send(b"")
    signal.alarm(0)
    sys.stdin.buffer.read(1)  # after an exit, what is still on its way may be dropped
except OSError as error:
    sys.exit(f"{error.filename or folder}: {error.strerror}")
"""
_ENDED_BY_ALARM = 128 + 14


def download(
    api: Api,
    pod: str,
    folder: str,
    choose: Callable[[list[LogFile]], list[LogFile]],
    last: int | None,
    target: Path,
) -> None:
    """Writes the files that `choose` picks into `target`, each with at least its `last` lines.

    `pod` is the API path of a pod that has the job's `folder`.
    """
    arguments = posixpath.join(folder, LOGS_FOLDER), str(VOLUME_SECONDS)
    with remote.python(api, pod, PROGRAM, *arguments) as process:
        stream = io.BufferedReader(process)

        def receive() -> bytes:
            header = stream.readline().strip()
            if header.isdigit() and len(data := stream.read(int(header))) == int(header):
                return data
            if process.wait() == _ENDED_BY_ALARM:
                raise ClusterError(f"the volume has not answered for {VOLUME_SECONDS} s")
            process.check()
            raise ClusterError(f"pod {process.pod_name} sent something other than the logs")

        found = filter(None, map(LogFile.parse, json.loads(receive())))
        names = [file.name for file in choose(list(found))]
        try:
            process.write(json.dumps([names, last]).encode() + b"\n")
        except BrokenPipeError:
            process.check()
        for name in names:
            with (target / name).open("wb") as file:
                file.writelines(iter(receive, b""))
