"""The chart's operator, and operators that run as processes beside the test bed."""

import subprocess

from tests.support.cluster import SYSTEM, Namespace
from tests.support.waiting import until


def leader(cluster):
    """The name of the operator pod that holds the Lease."""
    lease = Namespace(cluster, SYSTEM).get("lease", "rankwise-operator")
    return lease["spec"].get("holderIdentity")


def metrics(cluster):
    """The leader's `/metrics` page, or nothing if it does not answer."""
    path = f"/api/v1/namespaces/{SYSTEM}/pods/{leader(cluster)}:8080/proxy/metrics"
    return cluster.kubectl("get", "--raw", path, check=False).stdout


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
