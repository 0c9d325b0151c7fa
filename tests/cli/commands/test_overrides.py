"""The flags of `run` that change a job from flags and a job from a manifest alike."""

import copy
import json
import re
import shlex

import pytest
import yaml

from rankwise_cli.client import Overrides
from tests.support.jobs import manifest


@pytest.fixture(params=["flags", "manifest"])
def run(request, rankwise, tmp_path):
    """A dry run of one job, which is given in either way, with more flags."""
    (tmp_path / "job.yaml").write_text(json.dumps(manifest()))
    name = manifest()["metadata"]["name"]
    rest = {"flags": f"--name={name} --image=image python train.py", "manifest": "-f job.yaml"}
    return lambda flags, **options: rankwise(
        "run", "--dry-run", *shlex.split(f"{flags} {rest[request.param]}"), **options
    )


@pytest.mark.parametrize(
    ("flags", "spec"),
    [
        ("--hold 600", {"failurePolicy": {"holdSeconds": 600}}),
        ("--hold 0", {"failurePolicy": {"holdSeconds": 0}}),
        ("--output-path /results", {"outputPath": "/results"}),
        ("--fetch model.pt --fetch logs", {"fetchSeconds": 600}),
        ("--hang-timeout 90", {"failurePolicy": {"hangTimeoutSeconds": 90}}),
        ("--local --restricted", {}),
        ("--set spec.image=1.10", {"image": "1.10"}),
        ("--set spec.nodes=2 --set spec.nodes=03", {"nodes": 3}),
        ("--set spec.minNodes=2 --set spec.nodes=3", {"minNodes": 2, "nodes": 3}),
        ("--hold 5 --set spec.failurePolicy.holdSeconds=6", {"failurePolicy": {"holdSeconds": 6}}),
        ("--set spec.failurePolicy.warmRestart=no", {"failurePolicy": {"warmRestart": False}}),
        ("--set spec.checkpoint={}", {"checkpoint": {}}),
        ("--set spec.autoInit=None", {"autoInit": "None"}),
        ("--set 'spec.prepare=a=[b] # c: {d}'", {"prepare": "a=[b] # c: {d}"}),
        ("--set spec.profile=", {"profile": ""}),
        ("--set spec.command[2]=--lr=1", {"command": ["python", "train.py", "--lr=1"]}),
        ("--set spec.command[-1]=eval.py", {"command": ["python", "eval.py"]}),
        (
            "--set 'spec.command=[a, 010, 1e-3, no, ~]'",
            {"command": ["a", "010", "1e-3", "no", "~"]},
        ),
        ("--unset spec.command[1]", {"command": ["python"]}),
        (
            "--set spec.failurePolicy.failOnExitCodes=[3]",
            {"failurePolicy": {"failOnExitCodes": [3]}},
        ),
        ("--set spec.files.conf/a.b.yaml=null", {"files": {"conf/a.b.yaml": "null"}}),
        ("--set spec.resources.limits.a.io/rdma=1", {"resources": {"limits": {"a.io/rdma": "1"}}}),
        (r"--set 'spec.resources.limits.a\.io/b=1'", {"resources": {"limits": {"a.io/b": "1"}}}),
        (
            "--set spec.env[name=A].value=1 --set spec.env[name=B].value=no "
            "--set spec.env[name=A].value=1.10",
            {"env": [{"name": "A", "value": "1.10"}, {"name": "B", "value": "no"}]},
        ),
    ],
)
def test_a_flag_becomes_its_field(run, flags, spec):
    assert yaml.safe_load(run(flags).stdout) == manifest(**spec)


def test_labels_stay_text(run):
    printed = run("--label lr=1e-3 --label example.com/warm=no --label empty=").stdout
    labels = {"lr": "1e-3", "example.com/warm": "no", "empty": ""}
    assert yaml.safe_load(printed)["metadata"]["labels"] == labels


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--label sweep", "--label: expected KEY=VALUE"),
        ("--label =a", "cannot be a label's key"),
        ("--label a=b,c=d", "repeat --label"),
        ("--label 'a=b c'", "cannot be a label's value"),
        ("--hold 9999999999", "--hold: input should be less"),
        ("--output-path=", "--output-path: is empty"),
        ("--output-path s3://bucket", "--output-path: is a URL"),
        ("--exclude-machine a,b", "repeat the flag"),
        ("--set spec.nodes", "expected PATH=VALUE"),
        ("--set nodes=2", "did you mean spec.nodes?"),
        ("--set spec.node=2", "did you mean nodes?"),
        ("--set spec.maxRestarts=2", "did you mean failurePolicy.maxRestarts?"),
        ("--set spec.template.spec.hostIpc=true", "did you mean hostIPC?"),
        ("--set 'spec.template.spec.tolerations=[{kee: a}]'", "did you mean key?"),
        ("--set status.phase=Failed", "use one of metadata, spec"),
        ("--set spec..nodes=2", "expected a path"),
        ("--set spec.nodes=two", "--set spec.nodes: expected a whole number, but got 'two'"),
        ("--set spec.nodes=1.5", "expected a whole number"),
        ("--set spec.nodes=null", "use --unset"),
        ("--set spec.nodes=5000", "rankwise: spec.nodes: input should be less"),
        ("--set spec.nodes.a=1", "spec.nodes is a single value"),
        ("--set spec.suspend=maybe", "expected true or false"),
        ("--set 'spec.command=python a.py'", "expected a list, as in [a, b]"),
        ("--set spec.command=[a", "is not valid YAML"),
        ("--set 'spec.command=&a [*a]'", "--set spec.command: "),
        ("--set spec.command[5]=a", "the list has 2 items"),
        ("--set spec.env.LR=1", "spec.env[name=LR]"),
        ("--set spec.env[0].value=1", "spec.env[0].name: is required"),
        ("--set spec.checkpoint[0]=1", "spec.checkpoint is not a list"),
        ("--set metadata.name=Big", "metadata.name: use lower-case"),
        ("--unset spec.checkpoint.path", "--unset spec.checkpoint.path: is not set"),
        ("--unset spec.command", "spec.command: is required"),
        ("--unset spec --exclude-machine a", "spec: is required"),
        ("--fetch a --detach", "--fetch does not go with --detach"),
        ("--fetch a --local", "--fetch does not go with --local"),
        ("--fetch=", "--fetch: is empty"),
        ("--resume", "--resume needs --replace"),
        ("--replace --local", "--replace does not go with --local"),
    ],
)
def test_a_mistake_names_its_flag(run, flags, words):
    assert words in run(flags, code=2).stderr


def pod_spec(printed):
    return yaml.safe_load(printed.stdout)["spec"]["template"]["spec"]


def test_a_field_of_the_pod_gets_the_type_that_kubernetes_gives_it(run):
    trainer = "spec.template.spec.containers[name=trainer]"
    fields = [
        "spec.template.spec.hostIPC=true",
        "spec.template.spec.priorityClassName=100",
        "spec.template.spec.nodeSelector.nvidia.com/gpu.present=true",
        "spec.template.spec.tolerations=[{value: 1, tolerationSeconds: 1}]",
        f"{trainer}.livenessProbe.tcpSocket.port=80",
        f"{trainer}.startupProbe.tcpSocket.port=http",
        f"{trainer}.ports[containerPort=80].name=http",
    ]
    assert pod_spec(run(shlex.join(f"--set={field}" for field in fields))) == {
        "hostIPC": True,
        "priorityClassName": "100",
        "nodeSelector": {"nvidia.com/gpu.present": "true"},
        "tolerations": [{"value": "1", "tolerationSeconds": 1}],
        "containers": [
            {
                "name": "trainer",
                "livenessProbe": {"tcpSocket": {"port": 80}},
                "startupProbe": {"tcpSocket": {"port": "http"}},
                "ports": [{"containerPort": 80, "name": "http"}],
            }
        ],
    }


def test_restricted_covers_every_container_and_keeps_the_jobs_own_settings():
    own = {"securityContext": {"runAsUser": 7}, "initContainers": [{"name": "first"}]}
    job = manifest(env=[{"name": "HOME", "value": "/data"}], template={"spec": own})
    before = copy.deepcopy(job)
    spec = Overrides(restricted=True).apply(job)["spec"]
    pod = spec["template"]["spec"]
    assert (pod["securityContext"]["runAsUser"], pod["securityContext"]["runAsNonRoot"]) == (
        7,
        True,
    )
    for container in pod["containers"][0], pod["initContainers"][0]:
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert [entry["value"] for entry in spec["env"] if entry["name"] == "HOME"] == ["/data"]
    assert job == before


@pytest.mark.parametrize(
    ("flag", "source"),
    [
        ("nas.lan:/export/a:/data", {"nfs": {"server": "nas.lan", "path": "/export/a"}}),
        ("10.0.0.1:/:/data:ro", {"nfs": {"server": "10.0.0.1", "path": "/"}}),
        ("/mnt/my disk:/data:ro", {"hostPath": {"path": "/mnt/my disk", "type": "Directory"}}),
    ],
)
def test_a_volume_can_be_an_nfs_export_or_a_folder_of_the_machine(rankwise, flag, source):
    flags = "run", "--dry-run", "--image=i", f"--volume={flag}", "--volume=/other:/other"
    pod = pod_spec(rankwise(*flags, "a"))
    mount, other = pod["containers"][0]["volumeMounts"]
    assert pod["volumes"][0] == {"name": mount["name"], **source}
    assert (mount["mountPath"], "readOnly" in mount) == ("/data", flag.endswith(":ro"))
    assert mount["name"] != other["name"]
    assert "that level allows no" in rankwise(*flags, "--restricted", "a", code=2).stderr


@pytest.mark.parametrize(
    "flag", ["nfs://nas/a:/data", "s3://bucket", "/data", "nas:a:/b", "a:/b:rw"]
)
def test_a_volume_in_another_notation_is_refused(rankwise, flag):
    assert "SERVER:/EXPORT:/data" in rankwise("run", f"--volume={flag}", "a", code=2).stderr


def test_a_variable_that_looks_like_a_secret_is_named_without_its_value(rankwise, monkeypatch):
    secrets = ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "db_password"]
    others = ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "HF_TOKEN_PATH", "MONKEY"]
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    flags = ["--env=HF_TOKEN", *(f"--env={name}=hunter2" for name in secrets[1:] + others)]
    said = rankwise("run", "--dry-run", "--image=i", *flags, "a").stderr
    assert re.findall(r"--env (\w+) looks like a secret", said) == secrets
    assert "hunter2" not in said
    assert "secret" not in rankwise("run", "--dry-run", "--local", *flags, "a").stderr


def test_replace_needs_a_name(rankwise):
    assert "needs the --name" in rankwise("run", "--replace", "--image=i", "a", code=2).stderr


@pytest.mark.parametrize("has_own_term", [False, True])
def test_excluding_a_machine_keeps_the_machines_that_a_profile_demands(
    rankwise, run, tmp_path, has_own_term
):
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    pools = [{"matchExpressions": [{"key": pool, "operator": "Exists"}]} for pool in "ab"]
    profile = {"spec": {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": pools}}}}}
    values = {"profiles": {"pools": profile}, "defaultProfile": "pools"}
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    terms = f"spec.template.spec.affinity.nodeAffinity.{required}.nodeSelectorTerms"
    own = shlex.quote(f"--set={terms}={json.dumps(pools[:1])}") if has_own_term else ""
    (tmp_path / "job.yaml").write_text(
        run(f"--exclude-machine gpu-1 --exclude-machine gpu-2 {own}").stdout
    )
    *_, pod = yaml.safe_load_all(
        rankwise("render", "-f", "job.yaml", "--values=values.yaml").stdout
    )
    rules = [{"key": "metadata.name", "operator": "NotIn", "values": [f"gpu-{n}"]} for n in (1, 2)]
    expected = [pool | {"matchFields": rules} for pool in (pools[:1] if has_own_term else pools)]
    assert pod["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == expected
