"""Each command, as a user who has only `edit` in one namespace."""

import hashlib
import json
import os
import random
import re
import signal
import sys

import yaml

from tests.support import disruptions, jobs
from tests.support.cluster import Job
from tests.support.users import User
from tests.support.waiting import until

SHOWS_ITS_FOLDER = """
import hashlib, os, pathlib, sys, time
rank, attempt = os.environ["RANK"], os.environ["RANKWISE_ATTEMPT"]
print("attempt", attempt, "has", *sorted(map(str, pathlib.Path().rglob("*"))))
print("digest", hashlib.sha256(open("data/blob", "rb").read()).hexdigest())
print("given", os.environ["TEXT"], os.environ["TOKEN"], os.environ["ONE"], file=sys.stderr)
pathlib.Path(f"/out/{rank}-{attempt}").touch()
while len(list(pathlib.Path("/out").glob(f"*-{attempt}"))) < 4:
    time.sleep(0.1)
sys.exit((rank, attempt) == ("3", "0"))
"""
COUNTS = """
import itertools, os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
for number in itertools.count():
    print("attempt", os.environ["RANKWISE_ATTEMPT"], "line", number)
    if signal.sigtimedwait([signal.SIGTERM], 0.2):
        break
print("attempt", os.environ["RANKWISE_ATTEMPT"], "ends after", number)
"""
STALLS = """
    import rankwise, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    step = 0
    while True:
        dist.all_reduce(torch.ones(1))
        rankwise.report(step=(step := step + 1), loss=1 / step)
        time.sleep(600 if RANK == 2 and os.path.exists("stall") else 0.05)
"""


def claim(ns, folder):
    """Offers a folder of this computer as the PersistentVolumeClaim `out`."""
    folder.mkdir()
    shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ns.name}
    volume = shared | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
    wish = shared | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": ns.name}
    for kind, name, spec in (("Volume", ns.name, volume), ("VolumeClaim", "out", wish)):
        metadata = {"name": name}
        ns.create(
            {"apiVersion": "v1", "kind": f"Persistent{kind}", "metadata": metadata, "spec": spec}
        )


def test_a_folder_becomes_a_job_and_goes_away_with_it(user, ns, test_bed, tmp_path):
    blob = random.Random(0).randbytes(15 * 2**20)
    (user.folder / "data").mkdir()
    (user.folder / "data" / "blob").write_bytes(blob)
    files = {"train.py": SHOWS_ITS_FOLDER, ".gitignore": "*.ckpt", "old.ckpt": "", ".env": "A=b"}
    for name, text in files.items():
        (user.folder / name).write_text(text)
    claim(ns, tmp_path / "out")
    ns.kubectl("create", "secret", "generic", "hub", "--from-literal=TOKEN=t0ken")
    done = user(
        *("run", "--name=job", "--nodes=2", "--procs=2", "--image", test_bed.torch_image),
        *("--env=TEXT=$(TOKEN)$$", "--secret=hub", "--secret=ONE=hub/TOKEN", "--volume=out:/out"),
        *("--prepare=echo prepared", "--result=result.json", "--", "python", "train.py"),
    )
    assert done.stdout.count("attempt 1 has .gitignore data data/blob train.py\n") == 4
    assert done.stdout.count(f"] digest {hashlib.sha256(blob).hexdigest()}") == 8
    assert done.stdout.count("] given $(TOKEN)$$ t0ken t0ken\n") == 8
    assert "[node 1 prepare] prepared" in done.stdout
    assert "left out as secret: .env" in done.stderr
    assert json.loads((user.folder / "result.json").read_text())["status"]["restarts"] == 1

    everything = user("logs", "job").stdout.splitlines()
    assert sorted(everything) == sorted(done.stdout.splitlines())
    assert user("logs", "job", "--tail=3").stdout.splitlines() == everything[-3:]
    for attempt in (0, 1):
        lines = user("logs", "job", "--rank=2", f"--attempt={attempt}").stdout.splitlines()
        assert sorted(line.split()[2] for line in lines) == ["attempt", "digest", "given"]
        assert f"[rank 2] attempt {attempt} has .gitignore data data/blob train.py" in lines
    assert user("list").stdout.splitlines()[1].split()[:4] == ["job", "Succeeded", "2x2", "1"]
    assert "rank 3 on node 1" in user("status", "job").stdout

    assert "another job's" in user("run", "-f", "result.json", "--name=again", code=2).stderr
    assert len(ns.get("secrets", "--selector=rankwise.dev/job=job")) == 16 + 1
    user("delete", "job")
    until(lambda: [secret["metadata"]["name"] for secret in ns.get("secrets")] == ["hub"])
    ns.kubectl("delete", "pv", ns.name, "--wait=false")


def test_logs_follow_a_job_through_a_new_pod_and_a_suspension(user, ns, cluster):
    (user.folder / "count.py").write_text(COUNTS)
    flags = "--nodes=2", f"--image={cluster.torch_image}"
    left = user.start("run", *flags, "python", "count.py").says("[rank 1] attempt 0").ctrl_c()
    [name] = re.findall(r"`rankwise logs -f (count-\w+)`", left)
    job, logs = Job(ns, name), user.start("logs", "-f", name).says("[rank 1] attempt 0")
    watch = user.start("status", name, "--watch").says("Running")
    disruptions.delete(ns, job.pod(1))
    logs.says("attempt 1 line 5\n", times=2)
    user("suspend", name)
    job.reaches("Suspended", "set suspend to false")
    assert f"rankwise resume {name}" in user("why", name).stdout
    user("resume", name)
    logs.says("attempt 2 line 5\n", times=2)
    watch.says("Disrupted").ctrl_c()
    user("delete", name)
    output = logs.ends(2)
    assert f"the job {name} was deleted" in output
    for rank in (0, 1):
        for attempt in (0, 1, 2):
            numbers = re.findall(rf"^\[rank {rank}\] attempt {attempt} line (\d+)$", output, re.M)
            assert list(map(int, numbers)) == list(range(len(numbers)))
            assert (
                attempt == 2
                or f"[rank {rank}] attempt {attempt} ends after {numbers[-1]}" in output
            )


def test_status_stacks_and_why_find_the_rank_that_stands_still(user, ns, test_bed, tmp_path):
    job = ns.apply(jobs.script(STALLS, nodes=2, procsPerNode=2))
    job.until(lambda: job.status.get("progress", {}).get("step"))
    job.until(
        lambda: len(user.data("status", "job")["live"]["trend"]["series"].get("loss", [])) > 2
    )
    # On a busy machine, live detail can be late.
    job.until(lambda: re.search(r"loss +\S+ +█[▁-█]*▁", user("status", "job").stdout))

    def seen_in_the_script():
        found = (
            stack
            for stack in user.data("stacks", "job")["stacks"]
            if "train.py" in str(stack["text"])
        )
        return sorted(rank for stack in found for rank in stack["ranks"])

    job.until(lambda: seen_in_the_script() == [0, 1, 2, 3])
    job.touch("stall", node=1)
    ns.kubectl("wait", "--for=condition=Stalled", "tj/job", "--timeout=120s")
    job.until(lambda: "Stalled" in user("list").stdout)
    titles = ["rank 2 at train.py:11", "3 ranks (0-1, 3) at train.py:9: waiting for peers"]
    job.until(lambda: re.findall(r"^\S.*", user("stacks", "job").stdout, re.M) == titles)
    job.until(lambda: titles[0] in user("why", "job").stdout)
    job.until(lambda: re.search(r"node 1 +!○ +2-3 +node", user("status", "job").stdout))

    viewer = User(ns, tmp_path, "view")
    assert "no live detail: that takes the edit role" in viewer("status", "job").stdout
    coordinator = disruptions.processes(job.pod(0))[1]
    os.kill(coordinator, signal.SIGSTOP)
    try:
        shown = user("status", "job").stdout
    finally:
        os.kill(coordinator, signal.SIGCONT)
    assert re.search(r"the coordinator in pod \S+\s+does\s+not\s+answer", shown)
    assert "node 1" in shown


def test_a_failure_is_the_exit_code_and_its_words_stay_text(user, cluster):
    source = r"""
        print("\x1b]0;title\x07[bold]hello[/bold]")
        raise ModuleNotFoundError("No module named '[red]x\x1b[2J'")
    """
    manifest = jobs.script(source, image=cluster.torch_image, failurePolicy={"maxRestarts": 0})
    done = user("run", "-f", "-", stdin=json.dumps(manifest), code=1)
    assert "[rank 0] [bold]hello[/bold]" in done.stdout
    why = user("why", "job").stdout
    assert "train.py:6" in why
    assert "Traceback (most recent call last)" in why
    assert user.data("why", "job")["failure"]["hint"] in why
    for shown in (done.stdout, done.stderr, why, user("status", "job").stdout, user("list").stdout):
        assert ("[red]x" in shown, "\x1b" in shown) == (True, False)
    assert "no stacks of job, which is Failed" in user("stacks", "job", code=2).stderr
    assert "has failed already" in user("suspend", "job", code=2).stderr
    assert (
        "there is a job job already"
        in user("run", "-f", "-", stdin=json.dumps(manifest), code=2).stderr
    )


def test_a_job_that_cannot_start_says_what_it_waits_for(user, ns, cluster):
    flags = "--name=big", "--gpus=200", f"--image={cluster.torch_image}"
    user.start("run", *flags, "true").says("Insufficient nvidia.com/gpu").ctrl_c()
    advice = user("why", "big").stdout
    assert "can never fit" in advice
    assert "ask for less on each node" in advice
    assert user("run", "--detach", *flags, "--name=other", "true").stdout == "other\n"
    listed = yaml.safe_load(
        user.run("kubectl", "rankwise", "-n", ns.name, "list", "-o", "yaml").stdout
    )
    assert [job["metadata"]["name"] for job in listed["items"]] == ["big", "other"]
    assert (
        f"{ns.name}  big"
        in cluster.run("rankwise", "--context", cluster.context, "list", "-A").stdout
    )
    assert user.run("kubectl", "__complete", "rankwise", "why", "b").stdout.split()[0] == "big"


def test_a_job_that_is_deleted_as_it_ends_still_gives_its_result(user, cluster):
    manifest = jobs.script("", image=cluster.torch_image, ttlSecondsAfterFinished=0)
    assert "job succeeded" in user("run", "-f", "-", stdin=json.dumps(manifest)).stderr


def test_a_job_that_cannot_be_read_hides_no_other(user, ns):
    ns.apply(jobs.manifest("odd", resources={"limits": {"cpu": -1}}))
    ns.apply(jobs.manifest("fine", suspend=True))
    listed = user("list")
    assert ("fine" in listed.stdout, "cannot read the job odd" in listed.stderr) == (True, True)
    assert "is not a quantity" in user("why", "odd", code=2).stderr
    user("delete", "odd")


def test_code_that_cannot_be_stored_leaves_no_job(user, ns):
    ns.kubectl("create", "quota", "none", "--hard=secrets=0")
    until(lambda: ns.get("quota", "none")["status"])
    assert "exceeded quota" in user("run", "--image=i", "true", code=2).stderr
    assert ns.get("trainingjobs") == []


def test_each_kind_of_trouble_is_one_sentence_with_its_remedy(user):
    def complaint(*arguments):
        [line] = user(*arguments, code=2).stderr.splitlines()
        return line

    assert "there is no job nope" in complaint("status", "nope")
    assert "ask an admin for the edit role" in complaint("list", "-n", "default")
    assert "leave out -A" in complaint("list", "-A")
    user.log_in("expired")
    assert "log in again" in complaint("logs", "job")


def test_doctor_checks_the_cluster(user, ns, test_bed, tmp_path, operator_down):
    found = user("doctor").stdout
    assert "ok: the operator is working in this namespace" in found
    assert "note: you may not list the cluster's machines" in found
    as_admin = test_bed.run("rankwise", "doctor", "--cluster", "-n", ns.name).stdout
    assert re.search(r"ok: 2 machines with \d+ nvidia.com/gpu", as_admin)
    assert "you cannot create/patch/delete" in User(ns, tmp_path, "view")("doctor", code=1).stdout
    with operator_down():
        assert "problem: no operator took up a job" in user("doctor", "--cluster", code=1).stdout
    assert ns.get("trainingjobs") == []


def test_an_imported_job_keeps_kubeflows_meaning_of_rank(user, cluster):
    script = (
        "import torch, torch.distributed as d; d.init_process_group('gloo'); "
        "d.all_reduce(x := torch.ones(1)); print(f'rank {d.get_rank()} of {x.item():.0f}'); "
        "d.barrier(); import os; os._exit(0)"
    )
    shell = (
        'echo "pod $RANK of $WORLD_SIZE"; python -m torch.distributed.run --nnodes=$WORLD_SIZE '
        "--node_rank=$RANK --nproc_per_node=2 --master_addr=$MASTER_ADDR --no-python "
        f'--master_port=$MASTER_PORT python -c "{script}"'
    )
    container = {"name": "pytorch", "image": cluster.torch_image, "command": ["sh", "-c", shell]}
    role = {
        "replicas": 1,
        "restartPolicy": "Never",
        "template": {"spec": {"containers": [container]}},
    }
    theirs = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "job"}}
    theirs["spec"] = {"pytorchReplicaSpecs": {"Master": role, "Worker": role}}
    ours = user("import", "-f", "-", stdin=json.dumps(theirs)).stdout
    output = user("run", "-f", "-", stdin=ours).stdout
    assert sorted(re.findall(r"pod (\d) of 2", output)) == ["0", "1"]
    assert sorted(re.findall(r"rank (\d) of 4", output)) == ["0", "1", "2", "3"]


def test_the_clients_example_in_the_docs_runs(user, cluster):
    [example] = re.findall(r"```python\n(.*?)```", (jobs.ROOT / "docs/cli.md").read_text(), re.S)
    (user.folder / "train.py").write_text("print('trained')")
    example = re.sub(r"registry.example.com/[\w-]+", cluster.torch_image, example)
    output = user.run(sys.executable, "-c", example).stdout
    assert output.count("] trained\n") == 2
    assert output.endswith("Succeeded\n")
    assert user.data("list")["items"] == []


def test_the_quick_starts_commands_work(user, cluster):
    text = (jobs.ROOT / "README.md").read_text().replace("\\\n", "")
    section = text[text.index("## Run your own code") : text.index("## Limits")]
    commands = "".join(re.findall(r"```sh\n(.*?)```", section, re.S))
    (user.folder / "train.py").write_bytes((jobs.ROOT / "examples/image/train.py").read_bytes())
    commands = re.sub(r"--image \S+", f"--image {cluster.torch_image}", commands)
    assert "Succeeded" in user.run("sh", "-ec", commands).stdout
