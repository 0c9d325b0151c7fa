"""A cluster as its users see it: through kubectl and helm."""

import contextlib
import json
import subprocess
from dataclasses import dataclass

from tests.support.jobs import ROOT
from tests.support.waiting import until

SYSTEM = "rankwise-test"
OPERATOR = "deployment/rankwise-operator"


def enforce_restricted(cluster, namespace):
    cluster.kubectl(
        "label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted"
    )


@dataclass
class Cluster:
    prefix: list  # in front of each command
    context: str
    registry: str
    tag: str
    torch_image: str

    def run(self, *command, stdin=None, check=True):
        done = subprocess.run(
            [*self.prefix, *command], input=stdin, text=True, capture_output=True, timeout=280
        )
        assert not check or done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", "--context", self.context, *arguments, **options)

    def helm(self, *arguments):
        return self.run("helm", "--kube-context", self.context, "-n", SYSTEM, *arguments)

    def install(self, verb="install", chart=ROOT / "charts" / "rankwise", *flags):
        image = f"image.repository={self.registry}/operator,image.tag={self.tag}"
        self.helm(verb, "rankwise", chart, "--set-string", image, "--wait", "--timeout=90s", *flags)

    @contextlib.contextmanager
    def installed(self):
        self.kubectl("create", "namespace", SYSTEM)
        try:
            self.install()
            yield
        finally:
            self.helm("uninstall", "rankwise")
            self.kubectl("delete", "namespace", SYSTEM)


@dataclass
class Namespace:
    cluster: Cluster
    name: str

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.name, *arguments, **options)

    def get(self, *arguments):
        found = json.loads(self.kubectl("get", *arguments, "-o", "json").stdout)
        return found.get("items", found)

    def create(self, manifest, *flags, **options):
        return self.kubectl("apply", "-f", "-", *flags, stdin=json.dumps(manifest), **options)

    def apply(self, manifest, image=None):
        manifest["spec"]["image"] = image or self.cluster.torch_image
        self.create(manifest)
        return Job(self, manifest["metadata"]["name"])


@dataclass
class Job:
    namespace: Namespace
    name: str

    @property
    def status(self):
        return self.namespace.get("tj", self.name).get("status", {})

    @property
    def selector(self):
        return f"--selector=rankwise.dev/job={self.name}"

    def pods(self, node=None):
        selector = self.selector + ("" if node is None else f",rankwise.dev/node-index={node}")
        return self.namespace.get("pods", selector)

    def pod_names(self, node=None):
        return [pod["metadata"]["name"] for pod in self.pods(node)]

    def pod(self, node):
        """The node's latest."""
        return max(self.pods(node), key=lambda it: int(it["metadata"]["name"].split("-")[-1]))

    def logs(self, node=None):
        selector = self.selector + ("" if node is None else f",rankwise.dev/node-index={node}")
        return self.namespace.kubectl("logs", selector, "--tail=-1", check=False).stdout

    def events(self):
        found = self.namespace.get("events", f"--field-selector=involvedObject.name={self.name}")
        return [(event["reason"], event["message"]) for event in found]

    def patch(self, **spec):
        patch = json.dumps({"spec": spec})
        self.namespace.kubectl("patch", "tj", self.name, "--type=merge", "-p", patch)

    def until(self, condition, seconds=120):
        return until(condition, seconds, self.describe)

    def reaches(self, phase, saying="", **fields):
        """Waits for a status like this, and returns it."""

        def look():
            status = self.status
            is_over = status.get("phase") in ("Succeeded", "Failed")
            matches = status.get("phase") == phase and saying in status["message"]
            matches = matches and fields.items() <= status.items()
            assert matches or not is_over, self.describe()
            return matches and status

        return self.until(look, 240)

    def says(self, text, times=1):
        self.until(lambda: self.logs().count(text) >= times)

    def reasons(self):
        return [reason for reason, _ in self.events()]

    def suspend(self):
        self.patch(suspend=True)
        return self.reaches("Suspended", "set suspend to false")

    def frees_its_resources(self):
        phases = ("Succeeded", "Failed")
        self.until(lambda: all(pod["status"]["phase"] in phases for pod in self.pods()))

    def describe(self):
        kubectl, cluster = self.namespace.kubectl, self.namespace.cluster
        parts = [
            json.dumps(self.status, indent=1),
            kubectl("get", "pods,events", "-o", "wide").stdout,
            self.logs(),
            cluster.kubectl(
                "-n", SYSTEM, "logs", OPERATOR, "--all-pods", "--tail=20", check=False
            ).stdout,
        ]
        return "\n".join(parts)
