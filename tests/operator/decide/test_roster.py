import json

import pytest

from rankwise.protocol import codec
from rankwise.protocol.config import Variable
from rankwise.protocol.history import History, Policy
from rankwise.protocol.identity import Assignment
from rankwise.protocol.messages import Phase, Report, Silence, TerminationMessage
from rankwise.protocol.roster import by_pod
from rankwise_operator.api.pod import trainer
from rankwise_operator.decide import cleanup, outcome, roster, unreachable_pods
from rankwise_operator.decide import status as statuses
from rankwise_operator.decide.actions import Creation
from rankwise_operator.decide.pods import current
from rankwise_operator.decide.upkeep import plan_upkeep
from rankwise_operator.plan import names, objects
from rankwise_operator.plan.objects import NewPod
from rankwise_operator.plan.template import pod_template
from tests.support.jobs import stored
from tests.support.pods import RUNNING, exited, in_gang, pod, unplaced

JOB = stored(nodes=2, spareNodes=1)
TRAINING = Report(Phase.RUNNING, "running", History(attempt=0), assignment=Assignment(2, 1))


def running(index, job=JOB):
    return pod(RUNNING, NewPod(index), job=job)


def of_first_release(member):
    annotations = member.manifest["metadata"]["annotations"]
    annotations[names.POLICY_ANNOTATION] = json.dumps({"max_restarts": 3})
    return member


def rosters_written(upkeep):
    """By the index of the pod that each is written to."""
    return {
        names.index_in(update.name): codec.loads(
            Policy, update.patch["metadata"]["annotations"][names.POLICY_ANNOTATION]
        ).roster
        for update in upkeep.policy_updates()
    }


def test_a_crashed_coordinators_pod_is_listed_to_another_that_the_service_then_selects():
    pods = [pod(exited(), job=JOB, phase="Failed"), running(1), running(2)]
    upkeep = plan_upkeep(JOB, pods, TRAINING, 100, 1000)
    [creation] = upkeep.actions
    assert ([new.node for new in creation.pods], creation.coordinator) == ([0], 1)
    written = rosters_written(upkeep)[1]
    [(index, vacancy)] = by_pod(written.vacancies).items()
    assert (written.coordinator, index, vacancy.incarnation) == (1, 0, 1)
    assert vacancy.predecessor.gone
    assert upkeep.after(Creation(True)).conclude().status.coordinator_pod == pods[1].name


def test_a_pod_that_is_still_stopping_is_not_vacant():
    pods = [running(0), pod(RUNNING, NewPod(1), deleted=130, job=JOB), running(2)]
    assert plan_upkeep(JOB, pods, TRAINING, 100, 1000).vacancies == ()


def test_a_job_whose_first_pod_finds_no_room_is_coordinated_from_another():
    upkeep = plan_upkeep(JOB, [unplaced(), running(1), running(2)], TRAINING, 0, 1000)
    written = rosters_written(upkeep)
    assert (written[0].coordinator, [*by_pod(written[1].vacancies)]) == (1, [0])


def test_beside_pods_of_the_first_release_the_coordinator_stays_in_pod_0():
    job = stored(nodes=2)
    pods = [pod(exited(), job=job, phase="Failed"), running(1, job)]
    upkeep = plan_upkeep(job, [*map(of_first_release, pods)], TRAINING, 100, 1000)
    assert upkeep.actions[0].coordinator is None
    assert upkeep.after(Creation(True)).conclude().status.resizable is False


@pytest.mark.parametrize(
    ("mark", "reason"),
    [(of_first_release, "release 0.1.0"), (lambda member: in_gang("Kueue", member), "Kueue")],
)
def test_an_edit_that_slips_past_the_api_server_changes_nothing_but_a_warning(mark, reason):
    pods = [mark(running(index, stored(nodes=2))) for index in range(2)]
    assert roster.held_to_size(stored(nodes=2), pods).status.warnings is None
    held = roster.held_to_size(stored(nodes=3), pods)
    [warning] = held.status.warnings
    assert (held.spec.pods, warning.reason, reason in warning.message) == (2, "ResizeRefused", True)


def test_surplus_pods_are_not_replaced_and_only_those_that_never_ran_are_deleted():
    job, released = stored(nodes=1), codec.dumps(TerminationMessage(is_released=True))
    ended, waiting = pod(exited(released), NewPod(2), phase="Succeeded"), unplaced(NewPod(3))
    pods = [running(0), running(1), ended, waiting]
    assert plan_upkeep(job, pods, TRAINING, 0, 1000).actions == ()
    assert cleanup.cleanup(job, pods, 0) == cleanup.Cleanup(delete=[waiting])


def test_spares_that_keep_failing_to_start_do_not_fail_a_job_that_has_its_nodes():
    never_ran = exited(codec.dumps(TerminationMessage()))
    failing = [pod(never_ran, NewPod(index, 20, failed_starts=20)) for index in (1, 2)]
    assert outcome.from_failed_starts(JOB, [running(0), running(1), failing[1]]) is None
    assert outcome.from_failed_starts(JOB, [running(0), *failing]).phase == Phase.FAILED


@pytest.mark.parametrize(("may_be_outvoted", "given_up"), [(False, [1, 2]), (True, [])])
def test_pods_that_may_be_training_by_themselves_are_not_given_up_on(may_be_outvoted, given_up):
    silences = (Silence((1, 2), 0, is_long=True),)
    report = Report(
        Phase.PENDING, "", History(), silences=silences, may_be_outvoted=may_be_outvoted
    )
    lost = unreachable_pods.lost(current(map(running, range(3))), report)
    assert [member.node for member, _ in lost] == given_up


def test_status_and_events_follow_the_assignment():
    def after(job, number, assignment):
        report = Report(Phase.RUNNING, "", History(number), assignment=assignment, spares=1)
        status = statuses.ongoing(job, report, 0)
        events = {event.reason: event.message for event in statuses.events(job.status, status)}
        return job.model_copy(update={"status": status}), events

    job, _ = after(JOB, 0, Assignment(2, 1))
    job, events = after(job, 1, Assignment(2, 1, {"2": 0}))
    assert events["Swapped"] == "pod 2 has taken over node 0 from pod 0"
    assert (job.status.nodes, job.status.moved_nodes, job.status.spare_nodes) == (2, {"2": 0}, 1)
    job, events = after(job, 2, Assignment(1, 1))
    assert (events["Resized"], job.status.world_size) == ("attempt 2 runs on 1 node, after 2", 1)


def test_on_the_host_network_each_pod_has_its_own_port_and_the_service_leads_to_it():
    job = stored(nodes=2, template={"spec": {"hostNetwork": True}})
    template = pod_template(job, "10.0.0.1")
    pods = [objects.pod(job, template, NewPod(index)) for index in range(2)]
    variables = [{one["name"]: one.get("value") for one in trainer(made)["env"]} for made in pods]
    ports = [
        int(env[name]) for env in variables for name in (Variable.LISTEN_PORT, Variable.READY_PORT)
    ]
    assert len(set(ports)) == 4
    assert objects.service(job, template, 1)["spec"]["ports"][0]["targetPort"] == ports[2]


def test_the_former_appointee_is_left_with_no_vacancy_that_could_go_out_of_date():
    pods = [pod(exited(), job=JOB, phase="Failed"), running(1), running(2)]
    assert rosters_written(plan_upkeep(JOB, pods, TRAINING, 100, 1000))[0].vacancies == ()


def test_a_surplus_pod_that_has_ended_is_still_known_to_be_gone_after_its_deletion():
    job, pods = stored(nodes=1), [running(0), pod(exited(), NewPod(1), phase="Succeeded")]
    status = plan_upkeep(job, pods, TRAINING, 0, 1000).conclude().status
    later = plan_upkeep(job.model_copy(update={"status": status}), pods[:1], TRAINING, 0, 1000)
    assert [vacancy.predecessor.gone for vacancy in later.vacancies] == [True]


def test_new_pods_that_keep_failing_to_start_do_not_fail_the_job_that_was_scaled_up():
    failing = pod(exited(codec.dumps(TerminationMessage())), NewPod(2, 20, failed_starts=20))
    job = stored(nodes=3, status={"nodes": 2})
    assert outcome.from_failed_starts(job, [running(0), running(1), failing]) is None
