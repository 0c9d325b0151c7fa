"""Seeded faults of every kind, after which a job has exactly the weights of an undisturbed one."""

import os
import random
import signal
import time

import pytest

from tests.support import jobs, mishaps
from tests.support.cluster import SYSTEM

TRAINS = """
    import hashlib, pathlib, torch, torch.distributed as dist
    folder = pathlib.Path("/run-folder")
    signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    # Otherwise DDP reorders its buckets after one step, and with them the order of each sum.
    parallel = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer, step = torch.optim.AdamW(model.parameters()), 0
    if "--resume" in sys.argv and (folder / "checkpoint").exists():
        step, weights, moments = torch.load(folder / "checkpoint")
        model.load_state_dict(weights), optimizer.load_state_dict(moments)

    def publish(name, write):
        write(folder / f"{name}.new")
        os.replace(folder / f"{name}.new", folder / name)

    while step < int((folder / "steps").read_text()):
        batch = torch.randn(8, 16, generator=torch.Generator().manual_seed(4 * step + RANK))
        optimizer.zero_grad()
        (parallel(batch) - batch.sum(1, keepdim=True).sin()).square().mean().backward()
        optimizer.step()
        step += 1
        if RANK == 0 and step % 10 == 0:
            state = step, model.state_dict(), optimizer.state_dict()
            publish("checkpoint", lambda path: torch.save(state, path))
        publish(f"rank-{RANK}", lambda path: path.write_text(f"{ATTEMPT} {step} {os.getpid()}"))
        time.sleep(float(os.environ["PAUSE"]))
    digest = hashlib.sha256(b"".join(it.detach().numpy().tobytes() for it in model.parameters()))
    (folder / f"weights-{RANK}").write_text(digest.hexdigest())
    dist.barrier()
    os._exit(0)  # Gloo's threads now and then abort an interpreter that is ending
"""


class Training:
    def __init__(self, ns, name, folder, steps, pause):
        self.ns, self.folder = ns, folder / name
        self.folder.mkdir()
        self.end_at(steps)
        pod = mishaps.sharing(**{"run-folder": self.folder})
        manifest = jobs.script(
            TRAINS,
            name,
            nodes=2,
            procsPerNode=2,
            resumeArgs=["--resume"],
            env=[{"name": "PAUSE", "value": str(pause)}],
            failurePolicy={"maxRestarts": 100, "maxDisruptions": 100, "hangTimeoutSeconds": 40},
            template={"spec": pod | {"affinity": mishaps.apart({"rankwise.dev/job": name})}},
        )
        self.job = ns.apply(manifest)

    def end_at(self, steps):
        (self.folder / "steps.new").write_text(str(steps))
        (self.folder / "steps.new").replace(self.folder / "steps")

    def rank(self, rank):
        """Its attempt, step and pid."""
        file = self.folder / f"rank-{rank}"
        return [*map(int, file.read_text().split())] if file.exists() else [-1, 0, 0]

    def steps(self, attempt, count):
        """Waits for so many more steps in this attempt, and no later one."""
        self.job.until(lambda: all(self.rank(it)[0] >= attempt for it in range(4)), 300)
        goal = self.rank(0)[1] + count
        self.job.until(lambda: self.rank(0)[1] >= goal)
        assert self.rank(0)[0] == attempt, self.job.describe()

    def signal(self, rank, number):
        os.kill(mishaps.processes(self.job.pod(rank // 2))[self.rank(rank)[2]], number)

    def unplug(self, rank, seconds):
        with mishaps.unplugged(self.ns.cluster, self.job.pod(rank // 2)["spec"]["nodeName"]):
            time.sleep(seconds)

    def partition(self, rank):
        """Pods that share a machine would not notice, so one of them is moved instead."""
        machine, other = (self.job.pod(node)["spec"]["nodeName"] for node in (0, 1))
        if machine == other:
            mishaps.evict(self.ns, self.job.pod(rank // 2))
        else:
            self.unplug(rank, 25)

    def weights(self):
        self.job.reaches("Succeeded")
        return [(self.folder / f"weights-{rank}").read_text() for rank in range(4)]


def to_pod(mishap):
    return lambda training, rank: mishap(training.ns, training.job.pod(rank // 2))


def restart_operator(training, _):
    training.ns.cluster.kubectl("-n", SYSTEM, "delete", "pods", "--all", "--wait=false")


RESTART, DISRUPTION, NOTHING = "restart", "disruption", "nothing"
# A short soak has the first few.
FAULTS = {
    "kill a rank": (RESTART, lambda it, rank: it.signal(rank, signal.SIGKILL)),
    "raise in a rank": (RESTART, lambda it, rank: it.signal(rank, signal.SIGUSR1)),
    "delete a pod": (DISRUPTION, to_pod(mishaps.delete)),
    "kill an agent": (DISRUPTION, to_pod(mishaps.kill_agent)),
    "restart the operator": (NOTHING, restart_operator),
    "unplug a machine for 3 s": (NOTHING, lambda it, rank: it.unplug(rank, 3)),
    "crash a rank": (RESTART, lambda it, rank: it.signal(rank, signal.SIGSEGV)),
    "stop a rank": (RESTART, lambda it, rank: it.signal(rank, signal.SIGSTOP)),
    "unplug a machine for 25 s": (DISRUPTION, Training.partition),
    "evict a pod": (DISRUPTION, to_pod(mishaps.evict)),
    "delete a pod by force": (DISRUPTION, to_pod(mishaps.delete_by_force)),
}


@pytest.mark.timeout(0)
def test_a_job_ends_with_the_weights_of_an_undisturbed_one(ns, test_bed, tmp_path, request):
    dice, count = random.Random(1), request.config.getoption("--faults")
    names = dice.sample(([*FAULTS] * count)[:count], count)
    training, costs, attempt = Training(ns, "soaked", tmp_path, 10**9, pause=0.05), [], 0
    for name in names:
        # Sometimes before there are standbys, and so soon that the job backs off.
        training.steps(attempt, dice.choice([5, 120, 120]))
        (cost, throw), rank = FAULTS[name], dice.randrange(4)
        print(f"attempt {attempt}: {name}, at rank {rank}")
        throw(training, rank)
        costs.append(cost)
        attempt += cost != NOTHING
    training.steps(attempt, 20)
    training.end_at(steps := training.rank(0)[1] + 100)
    weights, status = training.weights(), training.job.status
    assert (status["attempt"], status["restarts"]) == (attempt, costs.count(RESTART))
    assert weights == Training(ns, "undisturbed", tmp_path, steps, pause=0).weights()
