"""Keeps an agent running for each pod index of a local job that has spares or `minNodes`."""

import time
from collections.abc import Callable, Sequence

from rankwise.protocol import codec
from rankwise.protocol.history import History
from rankwise.protocol.voters import Contact
from rankwise_cli.local.pods import LocalPods, open_listener
from rankwise_cli.local.service import Service
from rankwise_cli.output import say
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.spec import Spec
from rankwise_operator.decide import incarnations, outcome, roster
from rankwise_operator.decide.outcome import Outcome
from rankwise_operator.decide.pods import Pod
from rankwise_operator.decide.replacement import PlannedPod, pods_to_create
from rankwise_operator.observer import Observer
from rankwise_operator.plan import names, objects
from rankwise_operator.plan.objects import NewPod

# A replacement ends its index's vacancy, so it waits until the coordinator has read of that.
REPLACEMENT_SECONDS = 1.0


def replaces_agents(spec: Spec) -> bool:
    return spec.min_nodes is not None or spec.spare_nodes is not None


class Upkeep:
    """Does to local agents what the operator does to pods, with the operator's decisions.

    `may_start` is asked before an agent is started for a pod index.
    """

    def __init__(
        self,
        pods: LocalPods,
        service: Service,
        observer: Observer,
        may_start: Callable[[int], bool],
    ) -> None:
        self.coordinator = 0  # the index of the pod that is to run it
        self._pods, self._service, self._observer = pods, service, observer
        self._may_start = may_start

    def advance(self, job: TrainingJob, history: History) -> TrainingJob | Outcome:
        """Returns the job with its pods in its status, or its outcome if too many keep failing."""
        now, latest = time.time(), {index: pod.as_pod() for index, pod in self._pods.items()}
        pods = list(latest.values())
        if result := outcome.from_failed_starts(job, pods):
            return result
        self._observer.follow(self._contacts())
        missing = pods_to_create(job, pods, history)
        lost = [entry.pod.node for entry in missing if entry.pod.incarnation]
        former = self.coordinator
        self.coordinator = roster.appointee(job, latest, self._observer.pod, lost)
        indices, vacancies = (
            len(incarnations.count(job, pods)),
            roster.vacancies(job, latest, missing, now),
        )
        given = objects.roster(job, self.coordinator, indices, vacancies)
        for new in self._due(job, missing, now):
            self._start(job, new, latest.get(new.node))
        # The pod that was to run the coordinator is told too, so that it no longer thinks so.
        for index in {former, self.coordinator} & self._pods.keys():
            self._pods[index].write_policy(codec.dumps(objects.worker_policy(job, given)))
        self._observer.follow(contacts := self._contacts())
        self._service.target = contacts[0] if contacts else None
        return self._recorded(job, pods)

    def _contacts(self) -> list[Contact]:
        live = (pod.contact for pod in self._pods.values() if pod.ended_at is None)
        return sorted(live, key=lambda contact: (contact.pod != self.coordinator, contact.pod))

    def _due(self, job: TrainingJob, missing: Sequence[PlannedPod], now: float) -> list[NewPod]:
        is_moving = self._observer.pod is None and bool(self._contacts())

        def is_due(entry: PlannedPod) -> bool:
            if not (former := self._pods.get(entry.pod.node)):
                return True
            earliest = max(entry.not_before, (former.ended_at or now) + REPLACEMENT_SECONDS)
            return now >= earliest and not is_moving

        wanted = (entry for entry in missing if entry.pod.node < job.spec.pods and is_due(entry))
        return [entry.pod for entry in wanted if self._may_start(entry.pod.node)]

    def _start(self, job: TrainingJob, new: NewPod, former: Pod | None) -> None:
        message = former and former.termination_message
        if former and not (message and message.is_released):
            code = former.termination["exitCode"]
            say(f"replacing pod {new.node}, whose agent has exited with code {code}")
        self._pods.start(job, new, self.coordinator, open_listener())

    def _recorded(self, job: TrainingJob, pods: Sequence[Pod]) -> TrainingJob:
        counts = incarnations.count(job, pods)
        name = names.pod_name(job, self.coordinator, max(counts[self.coordinator] - 1, 0))
        facts = {
            "incarnations": incarnations.encode(counts),
            "coordinator_pod": name,
            "resizable": True,
        }
        return job.model_copy(update={"status": job.status.model_copy(update=facts)})
