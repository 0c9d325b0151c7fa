"""Which ranks are named as slow, from made-up steps that pass through each rank's real window."""

import random
from dataclasses import replace
from statistics import fmean

import pytest

from rankwise.coordinator.slow_ranks import SlowRanks
from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.readings import GpuReading, Readings
from rankwise.protocol.timings import SlowRank, SlowReason
from rankwise.splits.timer import SPACING_SECONDS, is_timed
from rankwise.splits.window import StepTimes, Window


class Job:
    """Each node has one rank, and in each step all wait for the slowest."""

    def __init__(self, ranks=2, readings=None):
        self.slow = SlowRanks({node: f"gpu-{node}" for node in range(ranks)}, procs=1)
        self.windows, self.readings = [Window() for _ in range(ranks)], readings or {}
        self.now, self.step, self.shown, self.samples = 0.0, 0, [()], {}
        self.latest = []  # the seconds of each of the latest steps

    def trains(self, seconds, times):
        """`times` gives a rank's work, or all its times, from its number and the step's."""
        end = self.now + seconds
        while self.now < end:
            self.step += 1
            steps = [times(rank, self.step) for rank in range(len(self.windows))]
            steps = [one if isinstance(one, StepTimes) else StepTimes(one, 0, 0) for one in steps]
            longest = max(one.work + one.loader for one in steps)
            self.now += longest
            self.latest = [*self.latest[-15:], longest]
            if is_timed(self.step, fmean(self.latest) / SPACING_SECONDS):
                for window, one in zip(self.windows, steps, strict=True):
                    window.add(one._replace(peers=longest - one.work - one.loader), self.now)
                self.samples = dict(enumerate(map(self._sample, range(len(steps)))))
            self.slow.update(self.samples, self.now)
            if self.slow.ranks != self.shown[-1]:
                self.shown.append(self.slow.ranks)
        return self

    def _sample(self, rank):
        split = self.windows[rank].split(rank)
        return ProgressSample(splits=(split,) if split else (), readings=self.readings.get(rank))


def healthy(rank, step):
    return 0.1


def slower(factor, slow_rank=1):
    return lambda rank, step: 0.1 * (factor if rank == slow_rank else 1)


@pytest.mark.parametrize("ranks", [2, 3, 16])
def test_a_rank_that_turns_slow_is_named_within_20_s_and_cleared_when_it_recovers(ranks):
    job = Job(ranks).trains(60, healthy).trains(20, slower(1.5))
    assert (job.slow.ranks, job.slow.speed) == ((SlowRank(1, 1.5, "gpu-1"),), 0.67)
    job.trains(20, healthy)
    assert (job.slow.ranks, job.slow.speed) == ((), None)


def test_a_slow_gpu_is_named_although_all_ranks_compete_for_the_cpu():
    job = Job().trains(30, lambda rank, step: StepTimes(0.2 + 0.1 * rank, 0, 0, 0.15, True))
    assert [one.rank for one in job.slow.ranks] == [1]


def test_noise_does_not_change_what_is_shown():
    noise = random.Random(0)
    job = Job().trains(240, lambda rank, step: slower(1.5)(rank, step) * noise.uniform(0.9, 1.1))
    assert [[one.rank for one in shown] for shown in job.shown] == [[], [1]]


@pytest.mark.parametrize(
    ("usual", "factor", "seconds"),
    [
        (lambda noise, step: noise.uniform(0.05, 0.25), 2, 60),
        (lambda noise, step: noise.uniform(0.05, 0.25), 1.5, 150),
        (lambda noise, step: 0.1 + 0.2 * (step % 5 == 0), 1.5, 30),  # as in a Wasserstein GAN
    ],
)
def test_a_slow_rank_is_named_in_the_end_although_steps_vary(usual, factor, seconds):
    noise = random.Random(0)
    job = Job().trains(seconds, lambda rank, step: usual(noise, step) * (factor if rank else 1))
    assert [(one.rank, one.factor) for one in job.slow.ranks] == [(1, pytest.approx(factor, 0.2))]
    assert job.trains(120, lambda rank, step: usual(noise, step)).slow.ranks == ()


def test_only_the_eight_slowest_are_listed():
    job = Job(32).trains(60, lambda rank, step: 0.1 * max(1, rank - 20))
    assert [one.rank for one in job.slow.ranks] == list(range(31, 23, -1))
    assert job.slow.speed == 0.09


HOT, THROTTLED = (Readings((GpuReading(**{name: True}),)) for name in ("is_hot", "is_throttled"))


@pytest.mark.parametrize(
    ("times", "readings", "reason"),
    [
        (lambda step: StepTimes(0.1, 0.1, 0), {}, SlowReason.DATA_LOADER),
        (lambda step: StepTimes(0.1, 0.6 * (step % 4 == 0), 0), {}, SlowReason.DATA_LOADER),
        (
            lambda step: StepTimes(0.2, 0, 0, starved=0.1),
            {1: Readings(cpu_throttled=0.9)},
            SlowReason.CPU_THROTTLING,
        ),
        (lambda step: 0.2, {1: HOT}, SlowReason.GPU_HEAT),
        (lambda step: 0.2, {1: THROTTLED}, SlowReason.GPU_THROTTLING),
        (lambda step: 0.2, {0: THROTTLED, 1: THROTTLED}, None),
        (lambda step: 0.2, {1: Readings(cpu_throttled=0.9)}, None),
    ],
)
def test_a_reason_needs_evidence(times, readings, reason):
    job = Job(readings=readings).trains(30, lambda rank, step: times(step) if rank else 0.1)
    assert [replace(one, factor=0) for one in job.slow.ranks] == [SlowRank(1, 0, "gpu-1", reason)]


def evaluates(rank, step):
    is_due = rank == 0 and step % 5 == 0
    return StepTimes(0.1 + is_due, 0.001 + is_due, 0, batches=1 + 20 * is_due)


NOISE = random.Random()
HEALTHY = {
    "evaluation": evaluates,
    "a checkpoint at every other step": lambda rank, step: 0.1 + (rank == 0 and step % 2 == 0),
    "warm-up": lambda rank, step: 0.1 + 0.2 * (rank == 0 and step < 20),
    "compilation": lambda rank, step: 0.1 + 60 * (rank == 0 and step % 500 in (5, 6, 7)),
    "uneven batches": lambda rank, step: NOISE.uniform(0.05, 0.3),
    "two lengths of batch": lambda rank, step: NOISE.choice([0.1, 0.1, 0.3]),
    "uneven batches that grow": lambda rank, step: NOISE.uniform(0.05, 0.3) * (1 + step // 200),
    "uneven long steps": lambda rank, step: NOISE.uniform(1, 3),
    "uneven loading": lambda rank, step: StepTimes(0.05, NOISE.expovariate(10), 0),
    "loaders that all lag": lambda rank, step: StepTimes(0.1, 0.5 * ((step + rank) % 4 == 0), 0),
    "rare slow batches": lambda rank, step: StepTimes(0.1, 0.5 * (NOISE.random() < 0.15), 0),
    "pipeline stages": lambda rank, step: StepTimes(0.1 + 0.2 * rank, 0, 0, role=rank),
    "a shared core": lambda rank, step: StepTimes(0.1 + 0.1 * rank, 0, 0, starved=0.1 * rank),
    "a busy CPU that the GPU hides": lambda rank, step: StepTimes(0.1, 0, 0, 0.06 * rank, True),
    "a GPU that waits for a shared core": lambda rank, step: StepTimes(
        0.1 + 0.1 * rank, 0, 0, 0.05 + 0.1 * rank, True
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_has_no_slow_rank(name):
    NOISE.seed(0)
    assert Job().trains(240, HEALTHY[name]).shown == [()]


def test_a_difference_of_a_few_milliseconds_is_no_alarm():
    assert Job().trains(30, lambda rank, step: 0.002 + 0.004 * rank).shown == [()]


def test_a_pause_does_not_confirm_a_suspicion():
    job = Job().trains(7, slower(2))
    for second in range(60):
        job.slow.update(job.samples, job.now + second)
    assert job.samples[1].splits
    assert job.slow.ranks == ()


@pytest.mark.parametrize("step_seconds", [0.1, 10])
def test_a_pause_does_not_count_towards_the_time_for_a_swap(step_seconds):
    def times(rank, step):
        return step_seconds * (1 + rank)

    job = Job().trains(60 * step_seconds, times)
    assert job.slow.ranks or job.trains(20, times).slow.ranks
    for _ in range(5000):
        job.now += 1
        job.slow.update(job.samples, job.now)
    assert not any(job.trains(0.1, times).slow.nodes_slow_for(1500) for _ in range(20))
    assert any(job.trains(0.1, times).slow.nodes_slow_for(1500) for _ in range(10_000))
