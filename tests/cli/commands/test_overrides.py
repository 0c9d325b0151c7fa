"""The flags of `run` that change a job from flags and a job from a manifest alike."""

import json
import shlex

import pytest
import yaml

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
    ],
)
def test_a_mistake_names_its_flag(run, flags, words):
    assert words in run(flags, code=2).stderr
