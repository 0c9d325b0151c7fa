"""What can happen to a simulated job. Each takes the world and the kubelet of one running pod."""

import math

from rankwise.protocol.revisions import Revision
from rankwise.protocol.verdict import Cause, Verdict

# Faults that must restart nothing


def reset_connection(world, kubelet):
    kubelet.worker.connection = None


def short_partition(world, kubelet):
    others = world.kubelets.values()
    if all(world.now > other.network_down_until + 3 for other in others):  # or they would add up
        kubelet.network_down_until = world.now + world.random.uniform(0, 11)


def operator_outage(world, kubelet):
    world.operator_down_until = world.now + world.random.uniform(1, 120)


def operator_cannot_reach_coordinator(world, kubelet):
    world.operator_blind_until = world.now + world.random.uniform(1, 200)


def edit_stop_grace(world, kubelet):
    world.edit(failurePolicy={"stopGraceSeconds": world.random.choice([0, 5, 60])})


def delete_config_map(world, kubelet):
    if config_map := world.api.find("ConfigMap", kubelet.pod.base_name):
        world.api.remove(config_map)


def delete_secret(world, kubelet):
    for secret in world.api.of_kind("Secret"):
        world.api.remove(secret)


def fill_quota(world, kubelet):
    world.quota_full_until = world.now + world.random.uniform(1, 100)


HARMLESS = [
    reset_connection,
    short_partition,
    operator_outage,
    operator_cannot_reach_coordinator,
    edit_stop_grace,
    delete_config_map,
    delete_secret,
    fill_quota,
]

# The job's own failures


def crash(world, kubelet):
    ranks = kubelet.worker.ranks
    if ranks and ranks.is_training:
        world.crashed.add(ranks.attempt)
        ranks.failure = Verdict(Cause.EXIT_CODE, rank=ranks.position.node)


def crash_together(world, kubelet):
    for worker in world.workers:
        crash(world, worker.kubelet)


CRASHES = [crash, crash_together]

# The cluster's failures


def partition(world, kubelet):
    """The pod's network is down, while its kubelet still reaches the API server."""
    kubelet.network_down_until = world.now + world.random.uniform(5, 60)


def cut_off_machine(world, kubelet):
    """Its processes run on, and hear of no deletion."""
    kubelet.machine_cut_off_until = world.now + world.random.choice([20, 100, math.inf])


def cut_off_machine_and_lower_grace(world, kubelet):
    cut_off_machine(world, kubelet)
    world.edit(failurePolicy={"stopGraceSeconds": 0})


def cut_off_node_0_in_its_last_checkpoint(world, kubelet):
    """Node 0 trains on alone for minutes, and is cut off once the other nodes have exited 0."""

    def cut_off_when_alone():
        others = [worker.ranks for worker in world.workers if worker is not first]
        if all(not other or other.is_done for other in others) and any(others):
            first.kubelet.machine_cut_off_until = world.now + world.random.choice([20, 100, 300])
        elif ranks.is_training:
            world.later(1, cut_off_when_alone)

    first = next((worker for worker in world.workers if worker.server), None)
    if first and (ranks := first.ranks):
        ranks.finish_at = world.now + 200
        cut_off_when_alone()


def power_off_machine(world, kubelet):
    kubelet.machine_cut_off_until = math.inf
    kubelet.end(137)


def kill_agent(world, kubelet):
    kubelet.end(137)


def delete_pod(world, kubelet, grace=None):
    if pod := kubelet.stored:
        world.api.delete_pod(pod, grace)


def force_delete_pod(world, kubelet):
    delete_pod(world, kubelet, grace=0)


def delete_pod_and_then_force(world, kubelet):
    delete_pod(world, kubelet)
    world.later(world.random.uniform(1, 20), lambda: force_delete_pod(world, kubelet))


def remove_pod_at_once(world, kubelet):
    """As a deletion by force does to a pod of release 0.1.0, which has no finalizer."""
    if pod := kubelet.stored:
        world.api.remove(pod)


def delete_pod_and_then_remove(world, kubelet):
    delete_pod(world, kubelet)
    seconds = world.random.uniform(1, 20)
    world.later(seconds, lambda: kubelet.is_running and remove_pod_at_once(world, kubelet))


def delete_all_pods_in_an_outage(world, kubelet):
    """The job may have finished by then."""

    def delete_all():
        for pod in world.api.of_kind("Pod"):
            world.api.delete_pod(pod, grace)

    seconds, grace = world.random.uniform(1, 150), world.random.choice([None, 0])
    world.operator_down_until = world.now + seconds + world.random.uniform(1, 30)
    world.later(seconds, delete_all)


def delete_service(world, kubelet):
    if service := world.api.find("Service", kubelet.pod.base_name):
        world.api.remove(service)


LOSSES = [
    partition,
    cut_off_machine,
    cut_off_machine_and_lower_grace,
    cut_off_node_0_in_its_last_checkpoint,
    power_off_machine,
    kill_agent,
    delete_pod,
    force_delete_pod,
    delete_pod_and_then_force,
    remove_pod_at_once,
    delete_pod_and_then_remove,
    delete_all_pods_in_an_outage,
    delete_service,
]

# Stops on purpose


def request_restart(world, kubelet):
    """As `rankwise restart` does, which may or may not get to tell the coordinator itself."""
    world.edit(revision=(number := world.job["spec"].get("revision", 0) + 1))
    for server in (worker.server for worker in world.workers if worker.server):
        if world.random.random() < 0.5:
            server.coordinator.revisions.note(Revision(number))


def hold_after_the_last_restart(world, kubelet):
    world.edit(failurePolicy={"holdSeconds": world.random.choice([20, 200])})


def wait_for_a_fetch(world, kubelet):
    world.edit(fetchSeconds=world.random.choice([20, 200]))


def requeue_soon(world, kubelet):
    """If the pod's replacement is slow to get a machine."""
    world.edit(scheduling={"timeoutSeconds": 10})
    delete_pod(world, kubelet)


def suspend_and_resume(world, kubelet):
    world.edit(suspend=True)
    world.later(world.random.uniform(1, 60), lambda: world.edit(suspend=False))


# Changes of size, and the faults that matter to a job which can go on without some pods


def scale(world, kubelet):
    spec, nodes = world.job["spec"], world.random.randint(1, 5)
    world.edit(
        nodes=nodes, **({"minNodes": min(spec["minNodes"], nodes)} if world.is_elastic else {})
    )


def change_spares(world, kubelet):
    world.edit(spareNodes=world.random.randint(0, 2))


def take_away_room(world, kubelet):
    """No replacement gets a machine for a while."""
    world.no_room_until = world.now + world.random.uniform(10, 200)
    delete_pod(world, kubelet)


def lose_spare(world, kubelet):
    spares = [worker.kubelet for worker in world.workers if worker.agent.is_spare]
    if spares and world.status.phase == "Running":
        fault = world.random.choice([delete_pod, force_delete_pod, kill_agent, power_off_machine])
        fault(world, world.random.choice(spares))


def split_network(world, kubelet):
    """Some pods reach only each other. Their kubelets may be cut off with them."""
    kubelets = [worker.kubelet for worker in world.workers]
    island = world.random.sample(kubelets, world.random.randint(1, len(kubelets)))
    until, with_kubelets = world.now + world.random.uniform(5, 200), world.random.random() < 0.5
    for member in (one for one in island if one.is_reachable):
        member.island, member.network_down_until = island, until
        member.machine_cut_off_until = until if with_kubelets else 0
        world.later(until - world.now, lambda member=member: setattr(member, "island", None))


def flap(world, kubelet):
    """Its network goes down again and again."""
    for turn in range(world.random.randint(2, 5)):
        world.later(60 * turn, lambda: partition(world, kubelet))


def lose_two_at_once(world, kubelet):
    fault = world.random.choice([delete_pod, kill_agent, power_off_machine])
    for worker in world.random.sample(world.workers, min(len(world.workers), 2)):
        fault(world, worker.kubelet)


def lose_coordinator_in_an_outage(world, kubelet):
    operator_outage(world, kubelet)
    fault = world.random.choice([delete_pod, kill_agent, power_off_machine, partition])
    for host in [worker for worker in world.workers if worker.server]:
        fault(world, host.kubelet)


RESIZES = [scale, scale, change_spares]
MOVES = [take_away_room, split_network, flap, lose_two_at_once, lose_coordinator_in_an_outage]
