"""Draws the README's pictures from a real job. Start it with `cluster.sh exec`."""

import io
import os
import pty
import re
import subprocess
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from tests.support.cluster import Cluster, Job, Namespace

HERE, IMAGE, COLUMNS = Path(__file__).parent, "localhost/rankwise/torch:test", 80


def draw(command: str) -> None:
    chunks: list[bytes] = []

    def keep(descriptor: int) -> bytes:
        chunks.append(os.read(descriptor, 65536))
        return chunks[-1]

    pty.spawn(["env", f"COLUMNS={COLUMNS}", "TERM=xterm", "rankwise", command, "gpt"], keep)
    console = Console(file=io.StringIO(), width=COLUMNS, record=True)
    console.print(Text.from_ansi(b"".join(chunks).decode().replace("\r", "").rstrip()))
    svg = console.export_svg(title=f"rankwise {command} gpt", theme=MONOKAI, unique_id=command)
    # The reader's own monospaced font, and not one from the web.
    (HERE.parent / f"{command}.svg").write_text(re.sub(r"@font-face \{.*?\}", "", svg, flags=re.S))


def main() -> None:
    cluster = Cluster([], "testbed", "localhost/rankwise", "test", IMAGE)
    job = Job(Namespace(cluster, "default"), "gpt")
    flags = f"--detach --name=gpt --nodes=2 --gpus=2 --max-restarts=1 --image={IMAGE}".split()
    with cluster.installed():
        subprocess.run(["rankwise", "run", *flags, "python", "train.py"], cwd=HERE, check=True)
        job.reaches("Running", attempt=1)
        job.until(lambda: job.status["progress"].get("slowRanks"))
        draw("status")
        job.reaches("Failed")
        draw("why")
        cluster.run("rankwise", "delete", "gpt")


main()
