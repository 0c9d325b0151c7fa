"""Seeded swaps and changes of size, after which a job has the weights of an undisturbed one."""

import contextlib
import random
import time

import pytest

from tests.support import disruptions
from tests.support.elastic_cluster import MAIN, OTHER, ElasticTraining


class Soak(ElasticTraining):
    """Three nodes and a spare. Each fault leaves the job like that again, with pod 0 on OTHER."""

    def restore(self, *indices):
        """Lets these indices' replacements start, and waits for the spare."""
        for index in indices:
            self.place(index, OTHER if index == 0 else MAIN)
        self.job.reaches("Running", attempt=self.attempt, nodes=3, spareNodes=1)

    def index_of(self, node):
        return int(self.pod_of(node)["metadata"]["labels"]["rankwise.dev/node-index"])

    @property
    def spare(self):
        [index] = {0, 1, 2, 3} - set(map(self.index_of, range(3)))
        return index


def delete_a_node(soak, node, outage):
    index = soak.index_of(node)
    with outage():
        disruptions.delete(soak.ns, soak.job.pod(index))
        assert soak.recover(nodes=3) == 0
    soak.restore(index)


def kill_an_agent(soak, node, outage):
    index = soak.index_of(node)
    with outage():
        disruptions.kill_agent(soak.ns, soak.job.pod(index))
        assert soak.recover(nodes=3) < 15
    soak.restore(index)


def lose_the_spare(soak, _node, _outage):
    index = soak.spare
    disruptions.kill_agent(soak.ns, soak.job.pod(index))
    soak.restore(index)


def delete_two_nodes(soak, node, outage):
    indices = [soak.index_of(one) for one in (node, (node + 1) % 3)]
    names = [soak.job.pod(index)["metadata"]["name"] for index in indices]
    with outage():
        soak.ns.kubectl("delete", "pods", *names, "--wait=false")
        assert soak.recover(nodes=2) == 0
    soak.place(indices[0], OTHER if indices[0] == 0 else MAIN)
    assert soak.recover(nodes=3) == 0
    soak.restore(indices[1])


def scale_down_and_up(soak, _node, _outage):
    soak.job.patch(nodes=2)
    assert soak.recover(nodes=2) == 0
    soak.job.until(lambda: soak.job.pod(3)["status"]["phase"] == "Succeeded")
    soak.job.patch(nodes=3)
    assert soak.recover(nodes=3) == 0  # with the spare
    soak.restore(3)


def unplug_a_machine(soak, _node, outage):
    was_spare, is_down = soak.spare == 0, outage is not contextlib.nullcontext
    disruptions.move_operator_off(soak.ns.cluster, OTHER)
    with outage():
        with disruptions.unplugged(soak.ns.cluster, OTHER):
            if not was_spare:
                assert soak.recover(nodes=3) < 15
            if not is_down:
                soak.job.until(lambda: soak.job.pod(0)["spec"].get("schedulingGates"))
        if is_down and not was_spare:  # or the operator would find it silent, and replace it
            soak.job.says(f"pod 0 is a spare in attempt {soak.attempt}")
    soak.restore(*([] if is_down else [0]))


FAULTS = [
    *(delete_a_node, unplug_a_machine, delete_two_nodes),
    *(kill_an_agent, scale_down_and_up, lose_the_spare),
]


@pytest.mark.extended
@pytest.mark.timeout(0)
def test_a_job_that_swaps_and_resizes_ends_with_the_weights_of_an_undisturbed_one(
    ns, test_bed, tmp_path, operator_down, request
):
    dice, count = random.Random(1), request.config.getoption("--faults")
    spec = {"nodes": 3, "minNodes": 2, "spareNodes": 1, "leaseSeconds": 10}
    soak = Soak(
        ns,
        tmp_path,
        [OTHER, MAIN, MAIN, MAIN],
        checkpoint={"path": "/control/checkpoints"},
        env=[{"name": "RANKWISE_TEST_BATCH_SECONDS", "value": "5"}],
        **spec,
    )
    soak.restore()
    for fault in [*FAULTS, *dice.choices(FAULTS, k=count)][:count]:
        node, is_down = dice.randrange(3), dice.random() < 0.5
        print(f"{time.strftime('%X')} attempt {soak.attempt}: {fault.__name__}", node, is_down)
        fault(soak, node, operator_down if is_down else contextlib.nullcontext)
    assert soak.finish(nodes=3)["restarts"] == 0
