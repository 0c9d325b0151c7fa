"""A stand-in for nvidia-smi, which answers queries as the real one does."""

import os
import sys

PROGRAM = """#!{python} -IS
import os, sys, time
machine = {nodes!r}.get(os.environ.get("NODE_RANK"), {default!r})
cards, driver, errors, mig, error_text, hangs = machine
time.sleep(600 * hangs)
fields = sys.argv[1].removeprefix("--query-gpu=").split(",")
if error_text:
    print(error_text)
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
    print(", ".join(str(values.get(field, "[N/A]")) for field in fields))
sys.exit(15 if error_text else 0)
"""

H100, RTX_4090 = "NVIDIA H100 80GB HBM3", "NVIDIA GeForce RTX 4090"
LOST = "Unable to determine the device handle for GPU0000:0B:00.0: Unknown Error"


def machine(cards, driver="570.86.15", errors="[N/A]", mig="[N/A]", error_text="", hangs=False):
    """Describes a machine: its GPU models, and what nvidia-smi prints or whether it hangs."""
    return list(cards), driver, errors, mig, error_text, hangs


def program(default, nodes=None, python=sys.executable):
    """The stand-in's source. `nodes` maps a node's index, as text, to another machine."""
    return PROGRAM.format(python=python, default=default, nodes=nodes or {})


def install(folder, default, nodes=None):
    """Writes the stand-in under `folder`, and returns a PATH on which it comes first."""
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin" / "nvidia-smi").write_text(program(default, nodes))
    (folder / "bin" / "nvidia-smi").chmod(0o755)
    return f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
