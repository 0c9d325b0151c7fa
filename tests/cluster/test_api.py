"""What `kubectl` itself accepts and refuses."""

import json

import pytest

from rankwise_cli.manifests import kube_yaml
from rankwise_operator.api.crd import job_schema
from rankwise_operator.api.spec import MUTABLE, SIZE_FIELDS
from tests.support import jobs, specs
from tests.support.cluster import Job, Namespace


@pytest.fixture(scope="module")
def default(cluster):
    return Namespace(cluster, "default")


@pytest.mark.parametrize("case", specs.BAD)
def test_apply_refuses_a_bad_job_and_names_the_cause(default, case):
    manifest, cause = specs.BAD[case]
    done = default.create(manifest, "--dry-run=server", check=False)
    assert done.returncode != 0
    assert cause in done.stderr


def test_apply_refuses_a_job_without_an_image(default):
    done = default.create(jobs.manifest(image=None), "--dry-run=server", check=False)
    assert "image is required" in done.stderr


@pytest.mark.parametrize("case", specs.GOOD)
def test_apply_accepts_a_good_job(default, case):
    assert "created" in default.create(specs.GOOD[case], "--dry-run=server").stdout


def test_explain_describes_the_fields(default):
    text = default.kubectl("explain", "tj.spec.failurePolicy.maxRestarts").stdout
    assert "How often the job restarts" in text


def test_only_the_size_the_policy_and_deadlines_can_change_until_the_job_is_suspended(ns):
    template = {"spec": {"nodeSelector": {"no": "where"}}}
    first = jobs.manifest(template=template, resources={"limits": {"cpu": 0.5}}, files={"a": "b"})
    ns.create(first)
    changes = {
        "nodes": 2,
        "minNodes": 1,
        "spareNodes": 1,
        "leaseSeconds": 9,
        "gpusPerNode": 1,
        "procsPerNode": 2,
        "image": "other",
        "command": ["other"],
        "autoInit": "Torch",
        "launch": "PerNode",
        "prepare": "true",
        "resumeArgs": ["--resume"],
        "checkpoint": {},
        "outputPath": "/out",
        "takesOver": "other",
        "fetchSeconds": 9,
        "revision": 1,
        "entrypoint": ["env"],
        "workingDir": "/app",
        "profile": "",
        "files": None,
        "code": {"secrets": ["part"]},
        "env": [{"name": "A"}],
        "resources": {"limits": {"cpu": 0.6}},
        "gpuResource": "",
        "template": {"spec": {"nodeSelector": {"else": "where"}}},
        "failurePolicy": {"maxRestarts": 9},
        "scheduling": {"timeoutSeconds": 9},
        "suspend": True,
        "startDeadlineSeconds": 999,
        "activeDeadlineSeconds": 999,
        "ttlSecondsAfterFinished": 999,
    }
    assert changes.keys() == job_schema()["properties"]["spec"]["properties"].keys()
    for field, value in changes.items():
        edited = first | {"spec": first["spec"] | {field: value}}
        done = ns.create(edited, "--dry-run=server", check=False)
        if field in (*MUTABLE, *SIZE_FIELDS):
            assert done.returncode == 0, done.stderr
        else:
            assert f"{field} cannot be changed" in done.stderr
    job = Job(ns, "job")
    job.suspend()
    job.patch(**changes | {"gpusPerNode": 2})


def test_code_changes_only_with_a_higher_revision_and_a_digest(ns):
    def refusal(**spec):
        patch = json.dumps({"spec": spec})
        return ns.kubectl("patch", "tj", "job", "--type=merge", "-p", patch, check=False).stderr

    ns.create(jobs.manifest(code={"secrets": ["old"]}, revision=1))
    new = {"secrets": ["new"], "digest": 64 * "a"}
    assert "code cannot be changed" in refusal(code=new)
    assert "code cannot be changed" in refusal(code={"secrets": ["new"]}, revision=2)
    assert "revision cannot be lowered" in refusal(revision=None)
    assert refusal(code=new, revision=2) == ""


def test_local_mode_reads_scalars_as_kubectl_does(default):
    scalars = """3e-4 1e3 1.10 1. .5 +1 -0 010 0o17 0x1F 0b11 089 1_000 12:30 2024-01-02 y N yes Off
        true ~ null NULL None = 1.2.3 1e 0x v1 1,000 2024-01-02T03:04:05Z -.5e+2""".split()  # noqa: SIM905
    text = "apiVersion: rankwise.dev/v1\nkind: TrainingJob\nmetadata: {name: a}\nspec:\n  values:\n"
    text += "".join(f"  - {scalar}\n" for scalar in scalars)
    flags = ["--dry-run=client", "--validate=false", "-o", "json"]
    theirs = json.loads(default.kubectl("create", "-f", "-", *flags, stdin=text).stdout)
    [ours] = kube_yaml.load_all(text.encode())
    assert list(map(repr, ours["spec"]["values"])) == list(map(repr, theirs["spec"]["values"]))


def test_rendered_objects_are_valid_kubernetes(default, cluster):
    quickstart = jobs.ROOT / "examples" / "quickstart.yaml"
    rendered = cluster.run("rankwise", "render", "-f", quickstart).stdout
    created = default.kubectl("create", "-f", "-", "--dry-run=server", stdin=rendered).stdout
    kinds = [line.partition("/")[0] for line in created.splitlines()]
    assert kinds == ["service", "configmap", "secret", "pod", "pod"]
