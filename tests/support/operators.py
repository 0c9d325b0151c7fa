"""The chart's operator, and operators that run as processes beside the test bed."""

import subprocess

from tests.support.cluster import SYSTEM, Namespace
from tests.support.waiting import until


def leader(cluster):
    lease = Namespace(cluster, SYSTEM).get("lease", "rankwise-operator")
    return lease["spec"].get("holderIdentity")


def metrics(cluster):
    path = f"/api/v1/namespaces/{SYSTEM}/pods/{leader(cluster)}:8080/proxy/metrics"
    return cluster.kubectl("get", "--raw", path, check=False).stdout


class Operator:
    def __init__(self, cluster, log, *flags, env=()):
        self._log = log
        with log.open("w") as output:
            command = [*cluster.prefix, "env", *env, "rankwise-operator", *flags]
            self.process = subprocess.Popen(command, stderr=output)

    @property
    def output(self):
        return self._log.read_text()

    def says(self, text):
        until(lambda: text in self.output, 120, lambda: self.output)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
