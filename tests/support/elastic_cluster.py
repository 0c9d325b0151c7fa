"""A job on the test bed whose pods get a machine only when, and where, the test says so."""

import json
import re

from rankwise_operator.decide.pods import Pod
from tests.support import jobs, pod_specs
from tests.support.ddp import IMPORT_DYNAMO
from tests.support.kept_training import EVERY_STEP, steps_of
from tests.support.warm import READY

# Every rank takes the same batch, so the weights do not depend on the job's size, except for their
# rounding. The script ends by comparing them with those of one process that was never disturbed.
SCRIPT = f"""
    {jobs.IMPORT_TORCH}
    {IMPORT_DYNAMO}
    import pathlib, re, rankwise
    from torch.distributed.fsdp import fully_shard
    control = pathlib.Path("/control")
    [machine] = re.findall(r"RANKWISE_MACHINE=([\\w.-]+)", open("/proc/1/environ").read())
    dist.init_process_group("gloo")

    def build(is_sharded):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(16, 33), torch.nn.Linear(33, 1)).double()
        if is_sharded:
            mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
            fully_shard(model, mesh=mesh)
        return model, torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)

    def take_step(model, optimizer, step):
        batch = torch.randn(8, 16, generator=torch.Generator().manual_seed(step)).double()
        optimizer.zero_grad()
        (model(batch) - batch.sum(1, keepdim=True).sin()).square().mean().backward()
        optimizer.step()

    def has_ended():
        dist.all_reduce(seen := torch.tensor(int((control / "end").exists())))
        return bool(seen)

    model, optimizer = build(is_sharded=True)
    state = rankwise.keep(model=model, optimizer=optimizer)
    while not has_ended():
        assert not (control / f"crash-{{ATTEMPT}}-{{RANK}}").exists()
        take_step(model, optimizer, state.step)
        time.sleep(0.4 if (control / f"slow-{{machine}}").exists() else 0.1)
        (control / f"steps-{{ATTEMPT}}-{{RANK}}-{{state.step + 1}}").touch()
        state.commit()
    whole = [parameter.full_tensor() for parameter in model.parameters()]
    alone, optimizer = build(is_sharded=False)
    for step in range(state.step):
        take_step(alone, optimizer, step)
    pairs = zip(whole, alone.parameters())
    is_equal = all(torch.allclose(ours, theirs, rtol=0, atol=1e-9) for ours, theirs in pairs)
    print("equals" if is_equal else "DIFFERS FROM", "an undisturbed run")
    dist.barrier()
    dist.destroy_process_group()
"""
GATE = {"name": "rankwise.dev/test"}
MAIN, OTHER = "node1", "node2"  # the machines; tests unplug the second


def place(job, index, machine=MAIN):
    """Gives a machine to the pod with this index, once there is one that waits at the gate."""

    def waiting():
        pods = (Pod(pod) for pod in job.pods(index) if pod["spec"].get("schedulingGates"))
        return next((pod.name for pod in pods if not pod.is_lost), None)

    spec = {"schedulingGates": [], "nodeSelector": {"kubernetes.io/hostname": machine}}
    name = job.until(waiting)
    job.namespace.kubectl("patch", "pod", name, "--type=merge", "-p", json.dumps({"spec": spec}))


class ElasticTraining:
    """An FSDP2 job with one rank on each node. It shares the folder `control` with the test."""

    def __init__(self, ns, control, machines, **spec):
        """`machines` has that of each of the first pods. Any further pod waits at the gate."""
        self.ns, self.control, self.attempt = ns, control, 0
        pod = pod_specs.host_folders(control=control) | {"schedulingGates": [GATE]}
        spec.setdefault("failurePolicy", {"maxDisruptions": 100, "stopGraceSeconds": 2})
        env = [EVERY_STEP, pod_specs.SHORT_BACKOFF, *spec.pop("env", ())]
        self.job = ns.apply(jobs.script(SCRIPT, env=env, template={"spec": pod}, **spec))
        for index, machine in enumerate(machines[: spec["nodes"]]):
            self.place(index, machine)
        self.job.reaches("Running", nodes=spec["nodes"])  # before a spare can get ahead of a node
        for index in range(spec["nodes"], len(machines)):
            self.place(index, machines[index])
        self.await_steps()

    def place(self, index, machine=MAIN):
        place(self.job, index, machine)

    def await_steps(self):
        self.job.until(lambda: len(steps_of(self.control, self.attempt)) >= 10, 400)

    def await_warm_spares(self, times=1):
        pattern = rf"spare pod \d+ {READY}"
        self.job.until(lambda: len(re.findall(pattern, self.job.logs())) >= times, 400)

    def recover(self, nodes):
        """Waits for the next attempt, which must have this size. Returns the steps it repeats."""
        self.attempt += 1
        self.await_steps()
        ranks = {path.name.split("-")[2] for path in self.control.glob(f"steps-{self.attempt}-*")}
        assert len(ranks) == nodes, self.job.describe()
        before, after = (steps_of(self.control, self.attempt - back) for back in (1, 0))
        return before[-1] - after[0] + 1

    def pod_of(self, node):
        """The latest pod at the index that runs this node, by the job's status."""
        moved = self.job.reaches("Running", attempt=self.attempt).get("movedNodes", {})
        return self.job.pod(next((int(pod) for pod in moved if moved[pod] == node), node))

    def finish(self, nodes):
        (self.control / "end").touch()
        status = self.job.reaches("Succeeded", attempt=self.attempt, nodes=nodes)
        self.job.until(lambda: self.job.logs().count("equals an undisturbed run") == nodes)
        return status
