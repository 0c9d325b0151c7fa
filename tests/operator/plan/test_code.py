from rankwise_operator.api.pod import trainer
from rankwise_operator.plan import code, objects
from rankwise_operator.plan.objects import NewPod
from rankwise_operator.plan.template import pod_template
from tests.support.jobs import stored

FIRST = stored(code={"secrets": ["a-0", "a-1"]})
SYNCED = stored(code={"secrets": ["b-0"], "digest": 64 * "b"}, revision=3)


def test_a_replacement_pod_has_the_latest_code_and_knows_its_revision():
    pod = objects.pod(SYNCED, pod_template(FIRST, ""), NewPod(0, 1))
    assert code.mounted_secrets(pod) == {"b-0"}
    assert {"name": "RANKWISE_REVISION", "value": "3"} in trainer(pod)["env"]


def test_a_worker_that_cannot_switch_keeps_the_code_that_its_peers_have():
    template = pod_template(FIRST, "")
    trainer(template)["env"].remove({"name": "RANKWISE_REVISION", "value": "0"})
    assert code.mounted_secrets(objects.pod(SYNCED, template, NewPod(0, 1))) == {"a-0", "a-1"}
