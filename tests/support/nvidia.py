"""A stand-in for nvidia-smi, which answers queries as the real one does."""

import os
import sys

PROGRAM = """#!{python} -IS
import os, sys, time
machine = {nodes!r}.get(os.environ.get("NODE_RANK"), {default!r})
cards, driver, errors, mig, complaint, hangs = machine
time.sleep(600 * hangs)
fields = sys.argv[1].removeprefix("--query-gpu=").split(",")
if complaint:
    print(complaint)
for index, name in enumerate(cards):
    values = {{
        "index": index,
        "count": len(cards),
        "uuid": f"GPU-{{index}}a{{index}}b",
        "name": name,
        "driver_version": driver,
        "ecc.errors.uncorrected.volatile.total": errors,
        "mig.mode.current": mig,
    }}
    print(", ".join(str(values[field]) for field in fields))
sys.exit(15 if complaint else 0)
"""

H100, RTX_4090 = "NVIDIA H100 80GB HBM3", "NVIDIA GeForce RTX 4090"
LOST = "Unable to determine the device handle for GPU0000:0B:00.0: Unknown Error"


def machine(cards, driver="570.86.15", errors="[N/A]", mig="[N/A]", complaint="", hangs=False):
    return list(cards), driver, errors, mig, complaint, hangs


def program(default, nodes=None, python=sys.executable):
    """`nodes` gives some nodes, by their index as text, another machine."""
    return PROGRAM.format(python=python, default=default, nodes=nodes or {})


def install(folder, default, nodes=None):
    """Returns a PATH that has it."""
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin" / "nvidia-smi").write_text(program(default, nodes))
    (folder / "bin" / "nvidia-smi").chmod(0o755)
    return f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
