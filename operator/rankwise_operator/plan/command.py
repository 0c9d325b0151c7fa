"""What can be told from a job's command before it runs."""

from dataclasses import replace

from rankwise.errors import SetupError
from rankwise.launchers import torchrun
from rankwise.launchers.nesting import nested_launcher
from rankwise.text import count
from rankwise_operator.api.spec import MAX_PROCS, Spec


def mistake(spec: Spec, is_edited: bool = False) -> str | None:
    """Why the command cannot work in this job, if that is so.

    The CRD cannot check this, since CEL cannot parse a command line. An edit may have changed
    the job's size, which then wins over torchrun's --nnodes.
    """
    if spec.launch == "PerNode":
        return None
    try:
        wrapper = torchrun.unwrap(spec.command)
        if wrapper and is_edited:
            flags = {flag: value for flag, value in wrapper.flags.items() if flag != "nnodes"}
            wrapper = replace(wrapper, flags=flags)
        found = (
            _conflict(wrapper, spec)
            if wrapper
            else spec.world_size > 1 and nested_launcher(spec.command)
        )
    except SetupError as error:
        found = str(error)
    return f"spec.command: {found}" if found else None


def ignored_flags(spec: Spec) -> list[str]:
    """The torchrun flags in the command that have no effect. The command must have no `mistake`."""
    wrapper = torchrun.unwrap(spec.command) if spec.launch == "PerRank" else None
    return [f"--{flag}" for flag in wrapper.flags if flag in torchrun.IGNORED] if wrapper else []


def _conflict(wrapper: torchrun.Torchrun, spec: Spec) -> str | None:
    """Where torchrun's flags contradict the spec."""
    wrapper.shown_ranks()  # raises if --local-ranks-filter is malformed
    procs = wrapper.procs
    conflict = wrapper.conflict(spec.nodes, spec.procs) or _min_nodes_conflict(wrapper, spec)
    if conflict or not procs:
        return conflict
    flag = f"--nproc-per-node is {procs}"
    if 0 < spec.gpus_per_node < procs:
        return f"{flag} but each node has {count(spec.gpus_per_node, 'GPU')}; remove the flag"
    return f"{flag}, and the most is {MAX_PROCS}" if procs > MAX_PROCS else None


def _min_nodes_conflict(wrapper: torchrun.Torchrun, spec: Spec) -> str | None:
    if wrapper.nodes is None or spec.least_nodes in wrapper.nodes:
        return None
    return (
        f"--nnodes is {wrapper.flags['nnodes']} but minNodes is {spec.least_nodes}; "
        f"write --nnodes={spec.least_nodes}:{spec.nodes}, or remove the flag"
    )
