"""The chart's operator, and operators that run as processes beside the test bed."""

import subprocess

from tests.support.cluster import POLL_SECONDS, SYSTEM, Namespace
from tests.support.waiting import until


def leader(cluster):
    """The name of the pod that holds the operator's Lease, if any does."""
    leases = Namespace(cluster, SYSTEM).read("leases", "apis/coordination.k8s.io/v1")
    return leases[0]["spec"].get("holderIdentity") if leases else None


def metrics(cluster):
    """The leader's `/metrics` page, or nothing if it does not answer."""
    path = f"/api/v1/namespaces/{SYSTEM}/pods/{leader(cluster)}:8080/proxy/metrics"
    code, text = cluster.api.get(path)
    return text if code == 200 else ""


def wait_for_leader(cluster):
    """Waits until the chart's operator is at work."""

    def describe():
        return cluster.kubectl("-n", SYSTEM, "get", "pods,leases,events", "-o", "wide").stdout

    until(lambda: "rankwise_leader 1.0" in metrics(cluster), 240, describe, POLL_SECONDS)


class Operator:
    """An operator process whose log goes to a file. The test that starts it must `kill` it."""

    def __init__(self, cluster, log, *flags, env=()):
        self._log = log
        with log.open("w") as output:
            command = [*cluster.prefix, "env", *env, "rankwise-operator", *flags]
            self.process = subprocess.Popen(command, stderr=output)

    @property
    def output(self):
        return self._log.read_text()

    def says(self, text):
        """Waits until the log contains this text."""
        until(lambda: text in self.output, 120, lambda: self.output)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
