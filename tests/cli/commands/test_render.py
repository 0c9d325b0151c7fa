"""Profiles, as `rankwise render` shows them."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from rankwise_cli.main import app
from rankwise_operator.api.pod import trainer
from tests.support import specs
from tests.support.jobs import manifest

EFA = specs.trainer(
    env=[{"name": "FI_PROVIDER", "value": "efa"}, {"name": "NCCL_DEBUG", "value": "WARN"}],
    resources={"limits": {"vpc.amazonaws.com/efa": 4}},
)
EFA["spec"]["containers"].append({"name": "fabric", "image": "daemon"})
VALUES = {"profiles": {"efa": EFA, "broken": {"sepc": {}}}, "defaultProfile": "efa", "debug": True}


@pytest.fixture
def render(tmp_path):
    def render(values=VALUES, **spec):
        (tmp_path / "values.yaml").write_text(json.dumps(values))
        flags = ["--values", str(tmp_path / "values.yaml")] if values else []
        (job := tmp_path / "job.yaml").write_text(json.dumps(manifest(**spec)))
        return CliRunner().invoke(app, ["render", "-f", str(job), *flags], catch_exceptions=False)

    return render


def last_pod(result):
    return list(yaml.safe_load_all(result.stdout))[-1]


def test_the_default_profile_lies_under_the_users_own_settings(render):
    pod = last_pod(render(gpusPerNode=8, env=[{"name": "NCCL_DEBUG", "value": "INFO"}]))
    env = {entry["name"]: entry.get("value") for entry in trainer(pod)["env"]}
    assert (env["FI_PROVIDER"], env["NCCL_DEBUG"]) == ("efa", "INFO")
    assert trainer(pod)["resources"]["limits"].keys() == {"nvidia.com/gpu", "vpc.amazonaws.com/efa"}
    assert {container["name"] for container in pod["spec"]["containers"]} == {"trainer", "fabric"}


def test_an_empty_name_asks_for_none(render):
    assert len(last_pod(render(profile=""))["spec"]["containers"]) == 1


@pytest.mark.parametrize(
    ("values", "name", "cause"),
    [
        (VALUES, "ib", "no profile 'ib'; the chart's values define broken, efa"),
        (VALUES, "broken", "sepc"),
        (None, "efa", "--values FILE"),
        ({"profiles": ["efa"]}, "efa", "a mapping under `profiles`"),
    ],
)
def test_a_profile_that_cannot_be_used_is_named(render, values, name, cause):
    result = render(values, profile=name)
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
