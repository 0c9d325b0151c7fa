"""Ways to disrupt a pod or a machine of the test bed, all of which runs on this computer."""

import contextlib
import json
import os
import signal
from pathlib import Path

from tests.support.cluster import OPERATOR, SYSTEM, Namespace
from tests.support.waiting import until


def processes(pod):
    """Maps each pid inside the pod's first container to that process's pid on this computer."""
    container, found = pod["status"]["containerStatuses"][0]["containerID"].split("/")[-1], {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if container in (folder / "cgroup").read_text():
                pids = (folder / "status").read_text().split("NSpid:")[1].split("\n")[0].split()
                found[int(pids[-1])] = int(folder.name)
    return found


def kill_agent(ns, pod):
    os.kill(processes(pod)[1], signal.SIGKILL)


def delete(ns, pod):
    ns.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")


def delete_by_force(ns, pod):
    ns.kubectl("delete", "pod", pod["metadata"]["name"], "--force", "--grace-period=0")


def evict(ns, pod):
    name = pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{ns.name}/pods/{name}/eviction"
    ns.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))


@contextlib.contextmanager
def cordoned(cluster, machine):
    cluster.kubectl("cordon", machine)
    try:
        yield
    finally:
        cluster.kubectl("uncordon", machine)


@contextlib.contextmanager
def unplugged(cluster, machine):
    """Cuts the machine off from the network, and afterwards waits until it can take pods again."""
    link = "ip", "link", "set", f"v{machine.removeprefix('node')}"
    cluster.run(*link, "down")
    try:
        yield
    finally:
        cluster.run(*link, "up")
        cluster.kubectl("wait", f"node/{machine}", "--for=condition=Ready", "--timeout=90s")
        until(lambda: not Namespace(cluster, SYSTEM).get("node", machine)["spec"].get("taints"))


def move_operator_off(cluster, machine):
    """Moves the operator's pods elsewhere, so that cutting the machine off does not stop them."""
    system = Namespace(cluster, SYSTEM)
    if any(pod["spec"].get("nodeName") == machine for pod in system.get("pods")):
        with cordoned(cluster, machine):
            system.kubectl("delete", "pods", "--all")
            system.kubectl("rollout", "status", OPERATOR)
