"""Takes the commands of docs/recipes.md from the page, and fits them to a test's small machine."""

import re
import shutil

from tests.support.jobs import ROOT

PAGE = (ROOT / "docs" / "recipes.md").read_text()
EXAMPLES = ROOT / "examples" / "recipes"
# Rank 1 fails once, with this many steps behind it.
CRASH_STEP = 60
CRASH = f"""
    import os
    take_step.count = getattr(take_step, "count", 0) + 1
    if (ctx.rank, os.environ["RANKWISE_ATTEMPT"], take_step.count) == (1, "0", {CRASH_STEP + 1}):
        raise ValueError("bad batch")
"""
_STEP = '    """Returns the loss."""\n'


def commands(heading):
    """The shell blocks of the section whose heading starts like this, with a rank on each node."""
    [section] = [text for text in PAGE.split("\n## ") if text.startswith(heading)]
    blocks = re.findall(r"```sh\n(.*?)```", section, re.S)
    return [re.sub(r"--gpus \d+", "--procs 1", block) for block in blocks]


def copy_examples(folder, in_each_step=""):
    """`in_each_step` is code that goes at the start of `take_step`."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True, ignore=ignored)
    source = (folder / "model.py").read_text()
    assert _STEP in source
    (folder / "model.py").write_text(source.replace(_STEP, _STEP + in_each_step))
