"""What `run` and `render` say about an `outputPath` that cannot work on a cluster."""

import pytest

from rankwise_cli.errors import InputError
from rankwise_cli.manifests.validation import check_checkpoint_paths
from tests.support import jobs


def test_a_relative_path_is_refused():
    with pytest.raises(InputError, match=r"job\.yaml: spec\.outputPath: must be an absolute path"):
        check_checkpoint_paths(jobs.stored(outputPath="results"), "job.yaml")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"persistentVolumeClaim": {"claimName": "a"}}, ""),
        ({"emptyDir": {}}, "the output path /a is on the emptyDir volume a"),
        ({"nfs": {"readOnly": True}}, "which is read-only"),
        (None, "the output path /a is on no volume"),
    ],
)
def test_a_path_that_keeps_nothing_gets_a_warning(capsys, source, words):
    trainer = {"name": "trainer", "volumeMounts": [{"name": "a", "mountPath": "/a"}]}
    pod = {"volumes": [{"name": "a", **source}], "containers": [trainer]} if source else {}
    check_checkpoint_paths(jobs.stored(outputPath="/a", template={"spec": pod}), "job.yaml")
    said = " ".join(capsys.readouterr().err.split())
    assert words in said if words else not said
