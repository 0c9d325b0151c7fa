"""The record of a job's work: what it saved, what each attempt resumed from, and what it lost."""

import re
from dataclasses import replace

from rankwise.protocol.history import History
from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.verdict import Verdict
from rankwise.protocol.work import (
    MAX_WARNINGS,
    JobWarning,
    Reached,
    Reason,
    Resumption,
    ScriptSave,
    Source,
    Work,
    WorkSample,
)
from rankwise.text import count

# Each change of the history goes to every agent, so a new save is entered at most this often.
SAVE_SECONDS = 10.0
# An attempt has started over once it has stepped this long without a load. Not at its first step:
# PyTorch takes a dummy step to load an optimizer's state, and other ranks' samples may lag.
STARTED_OVER_SECONDS = 1.0
# After stepping for this long, a script is taken never to ask for snapshots.
UNUSED_SECONDS = 10.0
# What a script says when it is told to resume, and has nothing to resume from.
_NOTHING_FOUND = re.compile(
    r"FileNotFoundError|no such file|not found|does(n.t| not) exist|(can.?t|cannot|could not) find"
    r"|no (valid )?checkpoint",
    re.IGNORECASE,
)


class Warnings(dict[str, JobWarning]):
    """The latest warning of each reason. One that only repeats it keeps the first one's time."""

    def add(self, warning: JobWarning) -> None:
        known = self.get(warning.reason)
        if (known or len(self) < MAX_WARNINGS) and (not known or known.message != warning.message):
            self[warning.reason] = warning

    def warn(self, reason: Reason, message: str) -> None:
        self.add(JobWarning(reason, message))


class WorkLedger:
    """Enters what the ranks report about their work into the job's history.

    The coordinator calls `begin_attempt`, then `update` on each tick, and `end_attempt` once no
    rank is left. The last two return the history to go on with.
    """

    def __init__(self, warnings: Warnings, has_resume_args: bool, has_checkpoint: bool) -> None:
        self._warnings, self._has_resume_args = warnings, has_resume_args
        self._has_checkpoint, self._has_committed = has_checkpoint, False
        self._withholds_resume_args = False  # until an attempt takes steps again
        self._earlier_save: ScriptSave | None = None  # from before this attempt
        self._is_resumption_known = True
        self._save_entered_at = -SAVE_SECONDS
        self._seen: set[str] = set()  # the reasons of this attempt's warnings
        self._had_diverged = False  # in the attempt before

    def resumes(self, history: History) -> bool:
        """Whether the next attempt gets `resumeArgs`. It may save in a way that no probe sees."""
        return history.has_stepped and not self._withholds_resume_args

    def begin_attempt(self, history: History) -> None:
        self._earlier_save, self._is_resumption_known = history.work.script_save, False
        self._had_diverged = Reason.DIVERGED in self._seen
        self._save_entered_at, self._seen = -SAVE_SECONDS, set()

    def update(self, history: History, sample: ProgressSample, now: float) -> History:
        work = sample.work or WorkSample()
        if work.saved and now - self._save_entered_at >= SAVE_SECONDS:
            entered = _with_work(history, Work(script_save=work.saved))
            if entered != history:
                history, self._save_entered_at = entered, now
        history = self._note_sample(history, sample, sample.stepping >= STARTED_OVER_SECONDS)
        self._has_committed |= work.is_committed
        if work.step is not None and sample.stepping >= UNUSED_SECONDS:
            self._warn_if_checkpoint_is_unused()
        return history

    def end_attempt(
        self, history: History, sample: ProgressSample, is_whole: bool, committed: int | None = None
    ) -> History:
        """`is_whole` says that the attempt was watched from its start, so no sample is missing.

        `committed` is the exact step of ranks that take snapshots, which their samples may lag.
        """
        work = sample.work or WorkSample()
        history = self._note_sample(history, sample, is_sure=True)
        reached = None
        if work.step is not None or not is_whole:
            step_seconds = round(1 / sample.rate, 4) if sample.rate else 0.0
            reached = Reached(history.attempt, committed or work.step, step_seconds)
        return _with_work(history, Work(reached, script_save=work.saved))

    def excuse(self, history: History, verdict: Verdict, sample: ProgressSample) -> Verdict | None:
        """The verdict with a new hint, if `resumeArgs` caused it because nothing had been saved.

        The next attempt then goes without them, and this failure spends no restart.
        """
        save, text = history.work.script_save, f"{verdict.message} {verdict.last_output}"
        if (
            not (self._has_resume_args and self.resumes(history))
            or sample.step is not None
            or verdict.is_node_failure
            or (save and not save.is_ephemeral)
            or not _NOTHING_FOUND.search(text)
        ):
            return None
        self._withholds_resume_args = True
        self._warnings.warn(
            Reason.NOTHING_TO_RESUME,
            f"attempt {history.attempt} got resumeArgs and found nothing to resume from, so the "
            "next one starts without them",
        )
        return replace(
            verdict, hint="nothing had been saved to resume from; this spends no restart"
        )

    def _warn_if_checkpoint_is_unused(self) -> None:
        is_explained = self._warnings.keys() & {Reason.NOT_RESUMABLE, Reason.NO_SNAPSHOTS}
        if self._has_checkpoint and not self._has_committed and not is_explained:
            self._warnings.warn(
                Reason.NOT_RESUMABLE,
                "spec.checkpoint has saved and restored nothing, since the script takes steps "
                "without the Hugging Face Trainer, Lightning or commit(); call rankwise.keep() "
                "before its loop, and commit() in each step",
            )

    def _note_sample(self, history: History, sample: ProgressSample, is_sure: bool) -> History:
        work = sample.work or WorkSample()
        for warning in work.warnings:
            if warning.reason not in self._seen:
                self._seen.add(warning.reason)
                self._warnings.add(warning)
        if work.step is None or self._is_resumption_known:
            return history
        is_ours = work.resumed and work.resumed.source != Source.SCRIPT
        if not (is_sure or is_ours):
            return history
        resumption = self._resumption(history, work)
        self._is_resumption_known, self._withholds_resume_args = True, False
        return self._note_resumption(history, resumption, work) if resumption else history

    def _resumption(self, history: History, work: WorkSample) -> Resumption | None:
        """What a stepping attempt has resumed from, or None if that cannot be told."""
        resumed, start = work.resumed, work.reported_start
        if resumed and (resumed.source != Source.SCRIPT or resumed.step is not None):
            return resumed
        if not resumed and self._earlier_save:
            return Resumption(Source.NOTHING, 0)
        if start is not None:
            return Resumption(Source.SCRIPT if resumed or start else Source.NOTHING, start)
        may_load_unseen = self._has_resume_args and self.resumes(history)
        return resumed or (None if may_load_unseen else Resumption(Source.NOTHING, 0))

    def _note_resumption(
        self, history: History, resumption: Resumption, work: WorkSample
    ) -> History:
        """Adds to the latest failures what they have cost. A loss without one gets a warning."""
        reached, lost = history.work.reached, None
        if reached and reached.step is not None and resumption.step is not None:
            lost = max(reached.step - resumption.step, 0)
            seconds = round(history.work.lost_seconds + lost * reached.step_seconds, 2)
            history = _with_work(history, Work(lost_seconds=min(seconds, history.stepping_seconds)))
        failures = tuple(
            replace(
                failure,
                resumed_from=resumption.source,
                lost_steps=lost if reached and failure.attempt == reached.attempt else 0,
            )
            if not failure.resumed_from and failure.attempt >= (reached.attempt if reached else 0)
            else failure
            for failure in history.failures
        )
        if resumption.source == Source.NOTHING and work.is_committed and reached:
            self._warnings.warn(
                Reason.STARTED_OVER,
                f"attempt {history.attempt} has started over, since no snapshot or checkpoint was "
                "left; only a checkpoint in spec.checkpoint.path outlives the loss of all pods",
            )
        elif resumption.source == Source.NOTHING and (save := self._earlier_save):
            self._warnings.warn(Reason.STARTED_OVER, self._started_over(history.attempt, save))
        if lost and reached and all(failure.attempt != reached.attempt for failure in failures):
            remedy = "spec.checkpoint.path"
            remedy = remedy if work.is_committed else f"{remedy} and rankwise.keep()"
            advice = f"with {remedy}, a planned stop loses none"
            advice = "the weights had turned NaN after that step" if self._had_diverged else advice
            self._warnings.warn(
                Reason.STEPS_LOST,
                f"attempt {reached.attempt} was stopped at step {reached.step} and attempt "
                f"{history.attempt} goes on from step {resumption.step}, so {count(lost, 'step')} "
                f"must be taken again; {advice}",
            )
        return replace(history, failures=failures)

    def _started_over(self, attempt: int, save: ScriptSave) -> str:
        other = "use rankwise.keep()" if self._has_checkpoint else "set spec.checkpoint"
        remedy = f"put the script's flag for resuming in resumeArgs, or {other}"
        if save.is_ephemeral:
            remedy = f"save to a volume, since that folder dies with its pod, and {remedy}"
        return (
            f"attempt {attempt} has started over: it has not read {save.path}, which attempt "
            f"{save.attempt} saved at step {save.step}; to resume, {remedy}"
        )


def _with_work(history: History, work: Work) -> History:
    merged = history.work.merge(work)
    return history if merged == history.work else replace(history, work=merged)
