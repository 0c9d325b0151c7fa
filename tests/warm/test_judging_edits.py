"""Which edits leave a standby's imports as they were. Each is judged on a real import record."""

import json
import subprocess
import sys

import pytest

# Runs the script under the recorder. Each edit is then made, judged and undone.
JUDGE = """
import json, os, pathlib, runpy, sys
from rankwise.agent.standby import sources
from rankwise.warm import edits
from rankwise.warm.recording import ImportRecorder

sys.path[:1] = [os.getcwd(), os.path.abspath("site-packages")]
recorder = ImportRecorder()
runpy.run_path(os.path.abspath("train.py"), run_name="__main__")
record = recorder.finish()
texts, verdicts = sources.read({0: record})[0], {}
for name, changes in json.load(sys.stdin).items():
    files = {path: path.read_text() for path in pathlib.Path().glob("*.py")}
    for file, old, new in changes:
        text = files.get(path := pathlib.Path(file), "")
        assert not old or text.count(old) == 1, (name, old)
        path.unlink() if new is None else path.write_text(text.replace(old, new, 1))
    try:
        edits.check_shadows({"heavy", "needed", "optional"}, sys.path, os.getcwd())
        imports = edits.Edits(record, texts).carry_over(record.imports, use_generators=True)
        verdicts[name] = {one.name: [line.line for line in one.callers] for one in imports}
    except edits.ImportsChanged as change:
        verdicts[name] = str(change).replace(os.getcwd() + "/", "")
    for path in pathlib.Path().glob("*.py"):
        path.unlink()
    for path, text in files.items():
        path.write_text(text)
print(json.dumps(verdicts))
"""
FILES = {
    "site-packages/heavy/__init__.py": "import needed\ndef step(*_):\n    import heavy.lazy\n"
    "def __getattr__(name):\n    import heavy.trainer\n    return 1",
    **{f"site-packages/heavy/{name}.py": "" for name in ("lazy", "trainer", "extra")},
    **{f"site-packages/{name}.py": "" for name in ("needed", "patcher", "tracker", "other")},
    "settings.py": "IS_TRACKED = True\nRATE = 0.1\ndef set_up():\n    return 1\n",
    "model.py": "import patcher\nclass Net:\n    def forward(self):\n        return 2\n",
    "late.py": "SIZE = 3\n",
    "train.py": """\
import os, sys
import heavy
from heavy import Trainer
import settings
from model import Net

def main():
    settings.set_up()
    if settings.IS_TRACKED:
        import tracker
    import late
    for step in range(4):
        heavy.step(Net().forward(), settings.RATE)

if __name__ == "__main__":
    main()
""",
}
HEAVY, LOOP = "import heavy\n", "    for step"


def before(anchor, line):
    indent = anchor[: len(anchor) - len(anchor.lstrip())]
    return [("train.py", anchor, f"{indent}{line}\n{anchor}")]


HARMLESS = {
    "the loop": [("train.py", "range(4)", "range(5)")],
    "a method": [("model.py", "return 2", "return 5")],
    "a constant": [("settings.py", "0.1", "0.2")],
    "a new function": [("settings.py", "", "def unused():\n    import json\n")],
    "a file that is imported last": [("late.py", "3", "print(4)")],
    "a comment": before(HEAVY, "# What a library!"),
    "a standard module": before(HEAVY, "import pdb"),
    "reading a variable": before(LOOP, "print(os.environ['HOME'], os.environ.get('A'))"),
    "more of a loaded library": before(LOOP, "from heavy import extra"),
    "a new file": [*before(LOOP, "import new"), ("new.py", "", "import heavy, json")],
    "a file that nothing imports": [("unused.py", "", "import other")],
}
EARLY = "which may run before the import of tracker"
LAZY = "which may affect the import of heavy.lazy"
HARMFUL = {
    "a dropped import": ([("model.py", "import patcher\n", "")], "model.py has changed at line 1"),
    "a dropped name": ([("train.py", "from heavy import Trainer\n", "")], EARLY),
    "a dropped last import": ([("train.py", "import tracker", "pass")], EARLY),
    "an added import": (before(HEAVY, "import other"), f"train.py has changed at line 2, {EARLY}"),
    "another order": (before(HEAVY, "import patcher"), EARLY),
    "a new condition": ([("train.py", HEAVY, "if 0:\n    import heavy\n")], EARLY),
    "a condition's value": ([("settings.py", "True", "False")], "settings.py has changed"),
    "a function that runs first": ([("settings.py", "return 1", "exit()")], "at line 4"),
    "a function that is not called": ([("train.py", "    main()", "    pass")], EARLY),
    "a seed": (before(HEAVY, "import random; random.seed(1)"), EARLY),
    "a setting": (before("import settings", "heavy.precision = 16"), EARLY),
    "sys.path": (before(HEAVY, "sys.path.insert(0, 'vendor')"), EARLY),
    "sys.modules": (before(HEAVY, "sys.modules['needed'] = None"), EARLY),
    "a late variable": (before(LOOP, "os.environ['MODE'] = '1'"), f"at line 12, {LAZY}"),
    "a late seed": (before(LOOP, "heavy.manual_seed(1)"), LAZY),
    "a late sys.modules": (before(LOOP, "sys.modules['a'] = None"), LAZY),
    "a late sys.stdout": (before(LOOP, "sys.stdout = None"), LAZY),
    "a late library": (before(LOOP, "import other"), "train.py now imports other"),
    "a new file's library": (
        [*before(LOOP, "import new"), ("new.py", "", "import other")],
        "new.py now imports other",
    ),
    "a deleted file": ([("model.py", "", None)], "model.py has changed"),
    "a syntax error": ([("late.py", "3", "(")], "late.py has a syntax error"),
    "a shadow": ([("heavy.py", "", "")], "heavy is now heavy.py"),
    "a dependency's shadow": ([("needed.py", "", "")], "needed is now needed.py"),
    "an optional dependency": ([("optional.py", "", "")], "optional is now optional.py"),
}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    """For each edit, why it needs a cold start, or else the lines that make each import."""
    folder = tmp_path_factory.mktemp("project")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    changes = HARMLESS | {name: edit for name, (edit, _) in HARMFUL.items()}
    output = subprocess.check_output(
        [sys.executable, "-Bc", JUDGE], input=json.dumps(changes), cwd=folder, text=True
    )
    return json.loads(output)


@pytest.mark.parametrize("edit", HARMLESS)
def test_an_edit_that_cannot_affect_an_import_is_warm(verdicts, edit):
    assert {"heavy", "patcher", "tracker", "heavy.lazy"} <= set(verdicts[edit]), verdicts[edit]


@pytest.mark.parametrize("edit", HARMFUL)
def test_an_edit_that_may_affect_an_import_is_cold_and_says_why(verdicts, edit):
    assert isinstance(verdicts[edit], str)
    assert HARMFUL[edit][1] in verdicts[edit]


def test_the_record_follows_the_lines_that_an_edit_has_moved(verdicts):
    names = ("heavy", "heavy.trainer", "patcher", "tracker", "heavy.lazy")
    assert [verdicts["the loop"][name] for name in names] == [[2], [3], [1, 5], [10, 16], []]
    assert [verdicts["a comment"][name] for name in names] == [[3], [4], [1, 6], [11, 17], []]
