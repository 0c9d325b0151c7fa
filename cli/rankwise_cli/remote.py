"""`rankwise run`, on a cluster."""

import os
import re
import time
from pathlib import Path

from rankwise.protocol.messages import Phase
from rankwise.text import count
from rankwise_cli import manifests, results
from rankwise_cli.client import Archive, Client, pack
from rankwise_cli.commands import note_limit
from rankwise_cli.messages import ClusterError, InputError, say
from rankwise_cli.options import Format
from rankwise_cli.views.terminal import dump, invocation
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.spec import NO_IMAGE

OPERATOR_SECONDS = 15


def prepare(
    job: TrainingJob, ships: bool, include: list[str] | None, exclude: list[str] | None
) -> Archive | None:
    if not job.spec.has_image:
        raise InputError(f"{NO_IMAGE}, or add --local")
    if not ships:
        if include or exclude:
            raise InputError("--include and --exclude choose what is shipped; add --code")
        return None
    archive = pack(".", include or (), exclude or ())
    size = f"{count(len(archive.files), 'file')}, {len(archive.data) / 1024:,.0f} KiB packed"
    say(f"the code is {Path.cwd()}: {size}")
    _point_out_gaps(job, archive)
    return archive


def _point_out_gaps(job: TrainingJob, archive: Archive) -> None:
    """What the job may need and will not find."""
    if withheld := archive.withheld:
        names = ", ".join(withheld[:5]) + (f" and {len(withheld) - 5} more" if withheld[5:] else "")
        say(f"left out as secret: {names}; use --secret, or --include to ship one anyway")
    for name in filter(os.path.islink, archive.files):
        if not Path(os.path.realpath(name)).is_relative_to(Path.cwd()):
            say(f"{name} links to {os.readlink(name)}, which is not shipped")
    script = next((it for it in job.spec.command if re.fullmatch(r"[\w.][\w./-]*\.py", it)), None)
    if script and not (os.path.exists(script) or script in job.spec.files or job.spec.prepare):
        say(f"the command names {script}, which is not in this folder")
    for word in job.spec.command[1:]:
        if os.path.isfile(word) and (name := os.path.normpath(word)) not in archive.files:
            if not os.path.isabs(name):
                say(f"the command names {word}, which is not shipped; see --include")
            elif Path(name).is_relative_to(Path.cwd()):
                say(f"the command names {word}, a path of this machine; make it relative")


def rehearse(job: TrainingJob, archive: Archive | None, output: Format | None) -> int:
    for name in archive.files if archive else ():
        say(f"would ship {name}")
    dump(manifests.as_written(job), output or Format.YAML)
    return 0


def leave(client: Client, job: TrainingJob) -> int:
    name = job.metadata.name
    follow, stop = (invocation(client, it, name) for it in ("logs -f", "delete"))
    say(f"{name} stays on the cluster; follow it with `{follow}`, or end it with `{stop}`")
    return 0


def attend(client: Client, job: TrainingJob, result: Path | None) -> int:
    """Returns the exit code."""
    name, spec, began, told = job.metadata.name, job.spec, time.monotonic(), ""

    def narrate(latest: TrainingJob) -> None:
        nonlocal job, told
        job, status, words = latest, latest.status, told
        if status.observed_generation is None and time.monotonic() - began > OPERATOR_SECONDS:
            words = f"no operator has seen the job yet; try `{invocation(client, 'doctor')}`"
        elif status.message and not status.is_final and status.phase != Phase.RUNNING:
            words = f"{status.phase}: {status.message}"
        if words != told:
            say(told := words)

    try:
        size = f"{count(spec.nodes, 'node')} x {count(spec.procs, 'rank')}"
        say(f"submitted {name} in the namespace {client.namespace}: {size}")
        note_limit(job)
        for line in client.logs(job, follow=True, on_status=narrate):
            print(line.text, flush=True)
    except KeyboardInterrupt:
        leave(client, job)
        return 130
    except (ClusterError, BrokenPipeError) as error:
        if isinstance(error, ClusterError) and error.status == 410:
            say(str(error))
            return 1
        leave(client, job)
        raise
    if results.conclude(job, result):
        return 0
    say(f"`{invocation(client, 'why', name)}` has more")
    return 1
