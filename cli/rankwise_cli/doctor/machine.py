"""`rankwise doctor`: the agent's preflight, for this machine."""

import os

from rankwise.agent.setup import preflight
from rankwise.machine import nccl
from rankwise.text import plain


def check_machine(ranks: int | None, granted: int) -> bool:
    """Prints the findings, and returns whether a job could start."""
    inspection = preflight.inspect(os.environ)
    hardware = inspection.hardware()
    lines = [f"cuda:{index}: {gpu}" for index, gpu in enumerate(hardware.gpus or ())]
    if hardware.driver:
        lines.append(f"driver: {hardware.driver}")
    if not hardware.gpus:
        lines.append(
            "no NVIDIA GPU is visible" if hardware.gpus == () else "no NVIDIA GPU is known"
        )
    if hardware.p2p_limitation and (settings := nccl.without_peer_to_peer(os.environ)):
        lines.append(f"note: a job here would be {nccl.explain(settings, hardware.p2p_limitation)}")
    findings = inspection.findings(ranks or len(hardware.gpus or ()) or 1, granted)
    lines += [
        f"{finding.cause or 'warning'}: this machine: {finding.message}" for finding in findings
    ]
    print(plain("\n".join(lines if findings else [*lines, "no problems found"])))
    return not any(finding.cause for finding in findings)
