"""The chart and the workflows, checked by their own tools."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.support.jobs import ROOT


@pytest.fixture
def tool(lacking):
    def call(program, *arguments):
        lacking([] if shutil.which(program) else [program])
        return subprocess.run([program, *arguments], cwd=ROOT, capture_output=True, text=True)

    return call


def test_the_workflows_pass_actionlint(tool):
    done = tool("actionlint", *(ROOT / ".github" / "workflows").iterdir())
    assert (done.returncode, done.stdout) == (0, "")


def test_the_chart_passes_helm_lint(tool):
    done = tool("helm", "lint", "--strict", "charts/rankwise")
    assert done.returncode == 0, done.stdout


def test_the_charts_alerts_and_the_dashboards_queries_pass_promtool(tool, tmp_path):
    settings = "monitoring.alerts=true,monitoring.dashboard=true,monitoring.serviceMonitor=true"
    done = tool("helm", "template", "charts/rankwise", "--set", settings)
    objects = {
        manifest["kind"]: manifest for manifest in yaml.safe_load_all(done.stdout) if manifest
    }
    [endpoint] = objects["ServiceMonitor"]["spec"]["endpoints"]
    assert endpoint["port"] == objects["Service"]["spec"]["ports"][0]["name"]
    panels = json.loads((ROOT / "charts/rankwise/files/dashboard.json").read_text())["panels"]
    queries = [
        {"record": f"panel{panel['id']}", "expr": panel["targets"][0]["expr"]} for panel in panels
    ]
    groups = [*objects["PrometheusRule"]["spec"]["groups"], {"name": "panels", "rules": queries}]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": groups}))
    done = tool("promtool", "check", "rules", tmp_path / "rules.yaml")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "setting",
    [
        "imag.tag=x",
        "image.pullPolicy=Sometimes",
        "debug=maybe",
        "watchNamespaces={a*}",
        "logFormat=x",
    ],
)
def test_the_chart_refuses_a_bad_value(tool, setting):
    done = tool("helm", "template", "charts/rankwise", "--set", setting)
    assert done.returncode != 0
    assert "schema" in done.stderr


def test_every_value_reaches_the_deployment(tool):
    settings = (
        "existingKeySecret=mine,priorityClassName=high,nodeSelector.pool=system,podLabels.team=ml,"
        "tolerations[0].key=busy,imagePullSecrets[0].name=pull,podAnnotations.note=hi,debug=true"
    )
    done = tool("helm", "template", "charts/rankwise", "--set", settings)
    objects = {
        manifest["kind"]: manifest for manifest in yaml.safe_load_all(done.stdout) if manifest
    }
    assert "Secret" not in objects
    pod = yaml.safe_dump(objects["Deployment"]["spec"]["template"])
    for text in (
        "Name: mine",
        "Name: high",
        "pool: system",
        "team: ml",
        "busy",
        "pull\n",
        "note: hi",
        "--debug",
    ):
        assert text in pod
