"""`shell`, `port-forward`, `cp` and `run --fetch`, as a user who has only `edit`."""

import contextlib
import os
import pty
import random
import re
import select
import signal
import subprocess
import termios

import pytest

from rankwise_cli.client import reader_pod
from tests.support import jobs
from tests.support.cluster import Job, enforce_restricted
from tests.support.waiting import until

WAITS = """
    node = os.environ["NODE_RANK"]
    open("whose", "w").write(f"node {node} in {os.uname().nodename}")
    print("attempt", ATTEMPT, "is up")
    while not os.path.exists("end"):
        assert not os.path.exists(f"crash-{ATTEMPT}")
        time.sleep(0.05)
"""
PREPARE = "export GREETING='hé llo'; python3 -m http.server 6006 >/dev/null 2>&1 &"
GET = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=30)
connection.request("GET", sys.argv[2])
try:
    print(connection.getresponse().read().decode(), end="")
except OSError:
    pass
"""
AWAITS_HANG_UP = 'trap "touch hung-up; exit" HUP; echo $((6*7))!; while :; do sleep 0.1; done'
WRITES = """
import os, pathlib
node = os.environ["NODE_RANK"]
pathlib.Path("out").mkdir()
for name, text in {"same": "x", f"shard-{node}": node, "log": f"of {node}"}.items():
    pathlib.Path("out", name).write_text(text)
if node == "0":
    pathlib.Path("model.pt").write_text("new")
"""
LOCKED = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}
NOT_ROOT = {"runAsNonRoot": True, "runAsUser": 1234, "seccompProfile": {"type": "RuntimeDefault"}}


class Terminal:
    """A command that runs in a pseudo-terminal, as in a user's window."""

    def __init__(self, user, *arguments):
        self.keyboard, self.device = pty.openpty()
        termios.tcsetwinsize(self.device, (30, 100))
        self.settings, self.screen = termios.tcgetattr(self.device), b""
        command = [*user.ns.cluster.prefix, *user.shell, "setsid", "--ctty", "rankwise", *arguments]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        self.process = subprocess.Popen(command, **streams)

    def type(self, text):
        os.write(self.keyboard, text.encode())

    def shows(self, text):
        def is_shown():
            while select.select([self.keyboard], [], [], 0)[0]:
                self.screen += os.read(self.keyboard, 65536)
            return text.encode() in self.screen

        until(is_shown, describe=lambda: self.screen.decode())

    def ends(self, code):
        assert self.process.wait(60) == code, self.screen
        assert termios.tcgetattr(self.device) == self.settings

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.device)


@pytest.fixture
def volume(ns, test_bed, tmp_path):
    """A folder of this computer, which the namespace has as the PersistentVolumeClaim `out`."""
    (folder := tmp_path / "out").mkdir()
    folder.chmod(0o777)
    shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ns.name}
    offer = shared | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
    wish = shared | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": ns.name}
    for kind, name, spec in (("Volume", ns.name, offer), ("VolumeClaim", "out", wish)):
        kind, metadata = f"Persistent{kind}", {"name": name}
        ns.create({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec})
    yield folder
    ns.kubectl("delete", "pv", ns.name, "--wait=false")


def restricted_job(ns, **spec):
    enforce_restricted(ns.cluster, ns.name)
    mount = {"name": "out", "mountPath": "/out"}
    pod = {
        "securityContext": NOT_ROOT,
        "containers": [{"name": "trainer", "securityContext": LOCKED, "volumeMounts": [mount]}],
        "volumes": [{"name": "out", "persistentVolumeClaim": {"claimName": "out"}}],
    }
    return ns.apply(jobs.script(WAITS, outputPath="/out", template={"spec": pod}, **spec))


def readers(ns):
    return ns.read("pods", labelSelector=reader_pod.LABEL)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_a_node_is_reached_through_a_restart_a_swap_and_a_suspension(user, ns, volume):
    job = restricted_job(ns, prepare=PREPARE, spareNodes=1)
    forward = user.start("port-forward", "job", ":6006")
    # Whichever pod is ready first gets the node.
    index = 1 if job.reaches("Running", spareNodes=1).get("movedNodes") else 0
    first, spare = (job.pod(one)["metadata"]["name"] for one in (index, 1 - index))
    port = re.search(r"127.0.0.1:(\d+)", forward.says("is in pod").output)[1]

    def served():
        return user.run("python", "-c", GET, port, "/whose").stdout

    until(lambda: served() == f"node 0 in {first}", describe=lambda: forward.output)

    with contextlib.closing(Terminal(user, "shell", "job")) as terminal:
        terminal.type('echo "$GREETING in $PWD is $(stty size)"; touch crash-0\n')
        terminal.shows("hé llo in /rankwise/work is 30 100")
        job.says("attempt 1 is up")
        termios.tcsetwinsize(terminal.device, (40, 120))
        terminal.type(
            "until stty size | grep 120; do sleep 0.1; done; sh -c 'echo $((6*7)); cat'\n"
        )
        terminal.shows("40 120\r\n42")
        terminal.type("\x03")
        terminal.shows("^C")
        terminal.type("exit\n")
        terminal.ends(130)

    ns.kubectl("delete", "pod", first, "--wait=false")
    until(lambda: served() == f"node 0 in {spare}", describe=lambda: forward.output)
    program = """if True:
        import os, sys, rankwise
        print(sys.stdin.read().upper(), open("whose").read())
        sys.stderr.write(str({"RANK", "WORLD_SIZE", "RANKWISE_FAMILY"} & set(os.environ)))
        sys.exit(7)
    """
    done = user("shell", "job", "--", "python3", "-c", program, stdin="é" * 300_000, code=7)
    assert (done.stdout, done.stderr) == (f"{'É' * 300_000} node 0 in {spare}\n", "set()")

    (data := user.folder / "data" / "é").mkdir(parents=True)
    (data / "blob").write_bytes(random.Random(0).randbytes(5 * 2**20))
    user("cp", "data", "job:.")
    user("cp", "job:data", "back")
    assert files_in(user.folder / "back") == files_in(user.folder / "data")
    user("shell", "job", "--", "sleep", "0.5", stdin="unread" * 2**20)

    folder = volume / job.suspend()["outputPath"].removeprefix("/out/")
    (folder / "node-0").mkdir(parents=True, exist_ok=True)
    (folder / "node-0" / "model.pt").write_text("weights")
    user("cp", "job:model.pt", ".")
    assert (user.folder / "model.pt").read_text() == "weights"
    until(lambda: not readers(ns))
    forward.says("has no running pod (Suspended")
    forward.ctrl_c()


# It takes 2 MB a second, so the pod's end has long written everything when the last of it arrives.
READS_SLOWLY = """
import io, sys, time
from rankwise_cli.client import Client, remote

def slowly(process, receive=remote.Process._receive):
    before = len(process.output)
    receive(process)
    time.sleep((len(process.output) - before) / 2e6)

remote.Process._receive = slowly
client, output = Client(), io.BytesIO()
if sys.argv[1] == "cp":
    print(client.download("job", "big", "copy").size)
else:
    print(client.shell("job", ["cat", "big"], stdout=output) or len(output.getvalue()))
"""


def test_a_slow_reader_gets_the_end_of_a_copy_and_of_a_commands_output(user, ns):
    job, size = ns.apply(jobs.script(WAITS)), 30 * 2**20
    job.says("is up")
    user("shell", "job", "--", "truncate", f"--size={size}", "big", stdin="")
    for how in ("cp", "shell"):
        assert user.run("python", "-c", READS_SLOWLY, how).stdout == f"{size}\n"
    user("shell", "job", "--", "sh", "-c", "kill -9 $$", stdin="", code=137)
    commands = "shell", "job", "--", "sh", "-c", "cat /proc/*/cmdline; true"
    assert f"--size={size}" not in user(*commands, stdin="").stdout, "a process has stayed behind"
    user("shell", "job", "--", "touch", "end", stdin="")  # which ends the pod
    job.reaches("Succeeded")


def test_run_fetches_from_every_node_and_keeps_what_was_there(user, cluster):
    (user.folder / "train.py").write_text(WRITES)
    (user.folder / "model.pt").write_text("old")
    flags = "--name=job", "--nodes=2", "--image", cluster.torch_image, "--exclude=model.pt"
    user("run", *flags, "--fetch=model.pt", "--fetch=out", "--", "python", "train.py")
    assert files_in(user.folder) == {
        "train.py": WRITES.encode(),
        "model.pt": b"new",
        "model.pt.~1~": b"old",
        "node-1/out/log": b"of 1",
        "out/same": b"x",
        "out/shard-0": b"0",
        "out/shard-1": b"1",
        "out/log": b"of 0",
    }


@pytest.mark.extended
def test_pods_stay_after_a_slip_in_a_fetched_name_unless_the_job_has_failed(user, ns, cluster):
    (user.folder / "train.py").write_text(WRITES)
    flags = "--image", cluster.torch_image, "--fetch=modle.pt", "--max-restarts=0"
    failing = user.start("run", "--name=failing", *flags, "--", "false")
    run = user.start("run", "--name=job", *flags, "--", "python", "train.py")
    assert "not fetched: modle.pt" in failing.ends(1)
    run.says("the pods stay")
    user("cp", "job:model.pt", ".")
    run.ctrl_c()
    Job(ns, "job").reaches("Succeeded")
    assert "--output-path" in user("cp", "job:model.pt", ".", code=2).stderr


@pytest.mark.extended
def test_a_port_is_forwarded_again_after_a_suspension_until_the_job_ends(user, ns):
    job = ns.apply(jobs.script(WAITS, prepare=PREPARE))
    forward = user.start("port-forward", "job", "16006:6006", ":6007").says("is in pod")
    job.suspend()
    job.patch(suspend=False)
    job.reaches("Running")
    expected = f"node 0 in {job.pod(0)['metadata']['name']}"
    get = "python", "-c", GET, "16006", "/whose"
    until(lambda: user.run(*get).stdout == expected, 30, lambda: forward.output)
    user("shell", "job", "--", "truncate", "--size=100M", "big", stdin="")
    assert len(user.run("python", "-c", GET, "16006", "/big").stdout) == 100 * 2**20
    user.run("python", "-c", GET, re.search(r":(\d+) leads to port 6007", forward.output)[1], "/")
    forward.says("nothing listens on port 6007")
    assert "choose another" in user("port-forward", "job", "16006", code=2).stderr
    job.touch("end")
    assert "Traceback" not in forward.ends(0)


@pytest.mark.extended
def test_a_shell_works_while_prepare_is_retried_and_while_the_job_is_held(user, ns):
    policy = {"maxRestarts": 20, "holdSeconds": 600, "failOnExitCodes": [9]}
    prepare = "test -e go; export GREETING=hello"
    job = ns.apply(jobs.script("sys.exit(9)", prepare=prepare, failurePolicy=policy))
    job.says("trying again")
    assert "not available" in user("shell", "job", "--", "touch", "go", stdin="").stderr
    job.reaches("Held")
    assert user("shell", "job", stdin="echo $GREETING").stdout == "hello\n"
    on_disk = "grep", "-rs", "GREETING", "/rankwise"
    assert not user("shell", "job", "--", *on_disk, stdin="", code=1).stdout
    assert "cannot run nope" in user("shell", "job", "--", "nope", stdin="", code=127).stderr

    with contextlib.closing(Terminal(user, "shell", "job")) as terminal:
        terminal.type(f"sh -c '{AWAITS_HANG_UP}'\n")
        terminal.shows("42!")
        terminal.process.send_signal(signal.SIGTERM)
        terminal.ends(128 + signal.SIGTERM)
    waits = "shell", "job", "--", "timeout", "20", "sh", "-c", "until rm hung-up; do sleep 1; done"
    user(*waits, stdin="")
    user.start("shell", "job", "--", "sh", "-c", AWAITS_HANG_UP).says("42!").ctrl_c()
    user(*waits, stdin="")

    user("shell", "job", "--", "rm", "/rankwise/environment", stdin="")  # as with an older worker
    done = user("shell", "job", stdin='echo "$PWD [$WORLD_SIZE]"')
    assert (done.stdout, "not available" in done.stderr) == ("/rankwise/work []\n", True)

    (user.folder / "big").write_bytes(bytes(50 * 2**20))
    assert "is not a file" in user("cp", "big", "job:/dev/null", code=2).stderr
    user("shell", "job", "--", "truncate", "--size=2G", "big", stdin="")
    download = user.start("cp", "job:big", ".")
    until(lambda: list(user.folder.glob(".rankwise-cp-*")))
    download.ctrl_c()
    assert [file.stat().st_size for file in user.folder.iterdir()] == [50 * 2**20]
    commands = "shell", "job", "--", "sh", "-c", "cat /proc/*/cmdline; true"
    until(lambda: "exec(sys.stdin" not in user(*commands, stdin="").stdout)
    assert "there is no /rankwise/work/nope" in user("cp", "job:nope", ".", code=2).stderr


@pytest.mark.extended
def test_a_reader_says_why_it_cannot_start_and_ends_by_itself(user, ns, volume):
    job = restricted_job(ns)
    job.says("is up")
    job.touch("end")
    job.reaches("Succeeded")
    (volume / "other").write_text("text")
    user("cp", "job:/out/other", ".")
    assert (user.folder / "other").read_text() == "text"
    assert "on no volume" in user("cp", "job:/etc/passwd", ".", code=2).stderr
    until(lambda: not readers(ns))

    killed = """if True:
        import os
        from rankwise_cli.client import Client, reader_pod, volume
        reader_pod._PROGRAM = reader_pod._PROGRAM.replace(str(reader_pod.IDLE_SECONDS), "5")
        job = (client := Client()).status("job")
        with volume.mounted(client.api, job, client.pods(job)):
            os._exit(0)
    """
    user.run("python", "-c", killed)
    until(lambda: [pod["status"]["phase"] for pod in readers(ns)] == ["Succeeded"])

    lacking = jobs.manifest("lacking", outputPath="/out", suspend=True)
    lacking["spec"]["template"] = ns.get("tj", "job")["spec"]["template"]
    lacking["spec"]["template"]["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] = "gone"
    ns.apply(lacking)
    user.start("cp", "lacking:model.pt", ".").says('"gone" not found').ctrl_c()
    user("cp", "job:/out/other", ".")
    until(lambda: not readers(ns))
