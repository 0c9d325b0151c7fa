"""What can happen to a pod on the test bed, whose processes and links are all on this machine."""

import contextlib
import json
import os
import signal
from pathlib import Path

from tests.support.cluster import OPERATOR, SYSTEM, Namespace


def apart(labels):
    """An affinity that puts these pods on different machines, while there is a choice."""
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}}
    wish = [{"weight": 100, "podAffinityTerm": term}]
    return {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wish}}


def sharing(**folders):
    """Parts of a pod spec, by which the trainer has each of these folders at /NAME."""
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in folders]
    volumes = [{"name": name, "hostPath": {"path": str(it)}} for name, it in folders.items()]
    return {"containers": [{"name": "trainer", "volumeMounts": mounts}], "volumes": volumes}


def processes(pod):
    """Of the pod's first container: this machine's pid for each of the container's own."""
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
    link = "ip", "link", "set", f"v{machine.removeprefix('node')}"
    cluster.run(*link, "down")
    try:
        yield
    finally:
        cluster.run(*link, "up")
        cluster.kubectl("wait", f"node/{machine}", "--for=condition=Ready", "--timeout=90s")


def move_operator_off(cluster, machine):
    system = Namespace(cluster, SYSTEM)
    if any(it["spec"].get("nodeName") == machine for it in system.get("pods")):
        with cordoned(cluster, machine):
            system.kubectl("delete", "pods", "--all")
            system.kubectl("rollout", "status", OPERATOR)
