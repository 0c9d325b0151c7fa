import io
import os
import random
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from rankwise.agent.setup import new_code
from rankwise.agent.setup.new_code import CodeChange
from rankwise.agent.setup.workspace import unpack
from rankwise.protocol.config import JobConfig


def unpacked(parent, files, home=None):
    """A text that begins with `->` stands for a link."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            if text.startswith("->"):
                member.type, member.linkname = tarfile.SYMTYPE, text[2:]
            else:
                member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return unpack(JobConfig(("a",)), home or Path(tempfile.mkdtemp(dir=parent)), packed.getvalue())


def install(old, new):
    return CodeChange(old, new).install()


def tree(folder):
    return {
        str(path.relative_to(folder)): (
            f"->{os.readlink(path)}" if path.is_symlink() else path.is_dir() or path.read_text()
        )
        for path in Path(folder).rglob("*")
    }


def write(workspace, name, text):
    (path := Path(workspace.files, name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (1, 1))  # the file system's clock may not have moved since it was unpacked


@pytest.mark.parametrize("seed", range(40))
def test_the_folder_is_as_if_the_new_code_had_been_unpacked_there(tmp_path, seed):
    dice = random.Random(seed)

    def files(prefix="", depth=2):
        found = {}
        for name in dice.sample("abc", dice.randint(1, 3)):
            if depth and dice.random() < 0.4:
                found |= files(f"{prefix}{name}/", depth - 1)
            else:
                found[prefix + name] = dice.choice(["one", "two", "->b", "->/nowhere"])
        return found

    workspace = unpacked(tmp_path, files())
    for code in (files() for _ in range(4)):
        change = CodeChange(workspace, unpacked(tmp_path, code))
        assert change.conflicts() == []
        workspace = change.install()
        assert tree(workspace.files) == tree(unpacked(tmp_path, code).files)
        assert workspace.shipped.keys() == code.keys()


def test_nothing_that_the_job_has_written_is_lost(tmp_path):
    old = unpacked(tmp_path, dict.fromkeys(["same", "edited", "removed", "out/a", "a.py"], "old"))
    own = "same", "edited", "removed", "out/model.pt", "added", "dir/x", "file"
    for name in (*own, "a.py"):
        write(old, name, "job")
    write(old, "fetched", "new")
    clashes = ["edited", "added", "dir", "file/x"]
    new = dict.fromkeys([*clashes, "fetched", "a.py"], "new") | {"same": "old"}
    change = CodeChange(old, unpacked(tmp_path, new))
    assert [text.split()[2] for text in change.conflicts()] == clashes
    change.install()
    found = {name: text for name, text in tree(old.files).items() if text is not True}
    kept = dict.fromkeys([*own, "a.py.before-sync-1"], "job")
    assert found == kept | {"fetched": "new", "a.py": "new"}


def test_a_link_that_the_job_has_made_stays_and_nothing_behind_it_is_touched(tmp_path):
    names = "data/same", "data/edited", "data/removed"
    old, volume = unpacked(tmp_path, dict.fromkeys(names, "old")), tmp_path / "volume"
    Path(old.files, "data").rename(volume)
    Path(old.files, "data").symlink_to(volume)
    (volume / "same").unlink()
    install(old, unpacked(tmp_path, {"data/same": "old", "data/edited": "new", "data/b.py": ""}))
    assert tree(volume) == {"edited": "old", "removed": "old"}
    assert os.readlink(Path(old.files, "data")) == str(volume)


def test_a_volume_inside_the_folder_is_no_part_of_the_code(tmp_path, monkeypatch):
    (volume := tmp_path / "work" / "data").mkdir(parents=True)
    (volume / "dataset").write_text("precious")
    monkeypatch.setattr(new_code, "mount_points", lambda: {str(volume)})
    old = unpacked(tmp_path, {"a.py": "old", "data/README": "old"}, home=tmp_path)
    assert old.shipped.keys() == old.contents.keys() == {"a.py", "data/README"}
    change = CodeChange(old, unpacked(tmp_path, {"a.py": "new", "data/b.py": ""}))
    assert change.conflicts() == ["the new data/b.py is not used, since data is a volume"]
    change.install()
    assert tree(volume) == {"dataset": "precious", "README": "old"}


def test_an_edit_of_the_same_size_in_the_same_second_is_what_python_imports(tmp_path):
    def value():
        command = [sys.executable, "-E", "-c", "import a; print(a.value)"]
        return subprocess.check_output(command, cwd=old.files, text=True)

    old, new = (unpacked(tmp_path, {"a.py": f"value = {number}"}) for number in (1, 2))
    os.utime(Path(new.files, "a.py"), ns=(0, old.shipped["a.py"]))
    assert value() == "1\n"
    install(old, new)
    assert value() == "2\n"
