"""What `run --replace --resume` hands to the new job, and what it refuses."""

import contextlib

import pytest

from rankwise.protocol import codec
from rankwise.protocol.work import ScriptSave, Work
from rankwise_cli.client import InputError, takeover
from rankwise_cli.manifests import volumes
from rankwise_operator.plan import names
from rankwise_operator.plan.template import pod_template
from tests.support.jobs import stored

PATH, OWN = {"path": "/data"}, "/data/job-old"
WRITTEN = {"path": OWN, "step": 5}
IN_MEMORY = {"snapshotStep": 9}
NOT_YET = {"path": OWN, **IN_MEMORY}


def job(phase="Running", kept=None, mounts=("data:/data",), status=None, **spec):
    mounts, mounted = volumes.parse(mounts)
    pod = {"volumes": mounted, "containers": [{"name": "trainer", "volumeMounts": mounts}]}
    status = {"phase": phase, "checkpoint": kept, **(status or {})}
    return stored(status=status, **{"template": {"spec": pod}, **spec})


def refusal(words):
    return pytest.raises(InputError, match=words) if words else contextlib.nullcontext()


def own_save(is_ephemeral):
    save = ScriptSave(0, 5, "last.pt", 1.0, 1.0, is_ephemeral)
    return {"placement": {"work": codec.dumps(Work(script_save=save))}}


@pytest.mark.parametrize(
    ("kept", "old_from", "new_from", "expected"),
    [
        (WRITTEN, None, None, OWN),
        (WRITTEN, "/data/first", "/data/first", OWN),
        (WRITTEN, None, f"{OWN}/step-3-attempt-0", f"{OWN}/step-3-attempt-0"),
        ({"path": OWN, "step": 0}, "/data/first", None, OWN),
        ({"path": OWN}, "/data/second", "/data/first", "/data/second"),
        ({"path": OWN}, None, "/data/first", "/data/first"),
        ({"path": OWN}, None, None, None),
    ],
)
def test_the_new_job_starts_from_the_newest_work(kept, old_from, new_from, expected):
    old = job(kept=kept, checkpoint=PATH | {"from": old_from})
    new = takeover.successor(old, job(checkpoint=PATH | {"from": new_from}))
    assert (new.spec.checkpoint.start_from, new.spec.checkpoint.path) == (expected, "/data")
    assert new.spec.takes_over == names.lasting_name(old)


def test_the_output_folder_is_handed_down_a_line_of_jobs():
    new = takeover.successor(job(takesOver="job-first"), job())
    assert (new.spec.takes_over, new.spec.checkpoint) == ("job-first", None)


FAILING = {"warnings": [{"reason": "CheckpointFailed"}]}


@pytest.mark.parametrize(
    ("old", "words"),
    [
        (
            job(kept=IN_MEMORY, checkpoint={}),
            "only in its pods' memory, since it has no checkpoint",
        ),
        (job(kept=IN_MEMORY, checkpoint={"from": "/data/a"}), "only in its pods' memory"),
        (job("Held", NOT_YET, checkpoint=PATH), "it has written no checkpoint"),
        (job(kept=NOT_YET, status=FAILING, checkpoint=PATH), "it has written no checkpoint"),
        (job("Failed", IN_MEMORY), "has ended at step 9 without a checkpoint"),
        (job(status=own_save(True)), "last.pt, which dies with its pod"),
        (job(kept=NOT_YET, checkpoint=PATH), None),
        (job("Held", WRITTEN | IN_MEMORY, checkpoint=PATH), "add --checkpoint-from"),
        (job("Held", WRITTEN, checkpoint=PATH), None),
        (job(status=own_save(True), outputPath="/data"), "RANKWISE_OUTPUT_DIR"),
        (job(kept=IN_MEMORY, status=own_save(False)), None),
        (job("Failed", IN_MEMORY, outputPath="/data"), None),
        (job("Held", {"path": OWN}, checkpoint=PATH), None),
        (job("Pending"), None),
    ],
)
def test_state_that_would_be_lost_is_refused(old, words):
    with refusal(words):
        takeover.check_state(old, job())


def test_a_held_jobs_latest_steps_are_given_up_only_on_request():
    held = job("Held", WRITTEN | IN_MEMORY, checkpoint=PATH)
    takeover.check_state(held, new := job(checkpoint={"from": OWN}))
    assert takeover.successor(held, new).spec.checkpoint.start_from == OWN


def test_a_stop_that_wrote_no_first_checkpoint_is_refused():
    before = job(kept=NOT_YET, checkpoint=PATH)
    takeover.check_last_checkpoint(before, job("Suspended", WRITTEN, checkpoint=PATH))
    with pytest.raises(InputError, match="without writing a checkpoint"):
        takeover.check_last_checkpoint(before, job("Suspended", {"path": OWN}, checkpoint=PATH))


def mounting(source, **mount):
    mounts = [{"name": "v", "mountPath": "/data", **mount}]
    pod = {
        "volumes": [{"name": "v", **source}],
        "containers": [{"name": "trainer", "volumeMounts": mounts}],
    }
    return {"template": {"spec": pod}}


CLAIM = {"persistentVolumeClaim": {"claimName": "data"}}
NONE = {"mounts": []}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ({}, {}, None),
        ({}, mounting(CLAIM), None),
        ({}, {"mounts": ["data:/data:ro"]}, None),
        ({"mounts": ["nas:/a:/data"]}, {"mounts": [f"nas:/a/job-old:{OWN}"]}, None),
        ({}, NONE | {"profile": "storage"}, None),
        (NONE, NONE, None),  # the default profile may mount it
        ({}, NONE, "persistentVolumeClaim data volume; mount that"),
        ({}, {"mounts": ["data:/other"]}, "mount that"),
        ({}, {"mounts": ["other:/data"]}, "mount that"),
        ({}, mounting(CLAIM, subPath="below"), "mount that"),
        ({"mounts": ["/a:/data"]}, {"mounts": ["/b:/data"]}, "hostPath volume"),
        (mounting({"emptyDir": {}}), mounting({"emptyDir": {}}), "dies with its pod"),
        (NONE | {"profile": ""}, {}, "on no volume"),
        ({"outputPath": "/data/out"}, {}, "give --output-path /data/out"),
        ({"outputPath": "/data/out"}, {"outputPath": "/data"}, "give --output-path /data/out"),
        ({"outputPath": "/data/out"}, {"outputPath": "/data/out/"}, None),
    ],
)
def test_the_new_job_must_see_the_same_folders(old, new, words):
    jobs = job(kept=WRITTEN, checkpoint=PATH, **old), job(**new)
    with refusal(words):
        takeover.check_folders(*jobs, None)


def test_a_real_pod_shows_whether_a_profile_has_the_volume():
    old = job(kept=WRITTEN, mounts=[], checkpoint=PATH)
    takeover.check_folders(old, job(mounts=[]), pod_template(job(), ""))
    with pytest.raises(InputError, match="on no volume"):
        takeover.check_folders(old, job(), pod_template(old, ""))
    with pytest.raises(InputError, match="mount that"):
        takeover.check_folders(old, job(mounts=[], profile=""), pod_template(job(), ""))


def test_steps_that_a_failed_job_took_after_its_checkpoint_are_named():
    assert "step 9" in takeover.unsaved(job("Failed", WRITTEN | IN_MEMORY))
    assert not takeover.unsaved(job("Failed", WRITTEN | {"snapshotStep": 5}))
