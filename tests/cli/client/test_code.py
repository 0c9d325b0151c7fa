"""From a folder to a pod's work folder."""

import io
import os
import random
import tarfile

import pytest

from rankwise.agent.setup.workspace import unpack
from rankwise.errors import SetupError
from rankwise.protocol.config import JobConfig
from rankwise_cli.client import InputError, pack

KEY = "-----BEGIN PRIVATE KEY-----\n" + "A" * 64


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def unpacked(home, parts, **files):
    home.mkdir()
    unpack(JobConfig(("a",), files=files), home, b"".join(parts))
    return home / "work"


@pytest.mark.parametrize("name", [".env.example", "a/.env.prod.sample", "template.env"])
def test_a_template_for_variables_is_no_secret_unless_it_holds_a_key(tmp_path, name):
    assert pack(fill(tmp_path, {name: "TOKEN="})).files == (name,)
    assert pack(fill(tmp_path, {name: KEY})).withheld == (name,)


def test_secrets_and_environments_stay_behind_unless_asked_for(tmp_path):
    secret = {".env": "", "a/.env.prod": "", ".ssh/config": "", "tls.pem": KEY}
    secret["account.json"] = '{"private_key": "%s"}' % KEY.replace("\n", "\\n")  # noqa: UP031
    others = {
        "ca.pem": "",
        "venv/pyvenv.cfg": "",
        "env/conda-meta/a": "",
        "x.bin": "",
        "notes.md": "",
        ".gitignore": "*.bin",
    }
    archive = pack(fill(tmp_path, secret | others), exclude=["*.md"])
    assert (archive.files, archive.withheld) == ((".gitignore", "ca.pem"), tuple(sorted(secret)))
    assert {".env", "x.bin"} < set(pack(tmp_path, include=[".env", "*.bin"]).files)
    assert "a/.env.prod" in pack(tmp_path, include=["a"]).withheld
    for pattern in ("nothing", "../other", "/etc/passwd"):
        with pytest.raises(InputError, match="--include"):
            pack(tmp_path, include=[pattern])


def test_a_folder_arrives_whole_and_files_go_on_top(tmp_path):
    folder = fill(tmp_path / "code", {"run.sh": "#!", "a/b.py": "b", "c.py": "old"})
    (folder / "run.sh").chmod(0o700)
    (folder / "blob").write_bytes(blob := random.Random(0).randbytes(5 * 2**19))
    (folder / "data").symlink_to("/volume")
    os.mkfifo(folder / "pipe")
    parts = pack(folder).parts()
    assert list(map(len, parts[:-1])) == [2**20] * 2
    work = unpacked(tmp_path / "home", parts, **{"c.py": "new"})
    assert sorted(path.name for path in work.iterdir()) == ["a", "blob", "c.py", "data", "run.sh"]
    assert ((work / "blob").read_bytes(), (work / "c.py").read_text()) == (blob, "new")
    assert (os.readlink(work / "data"), (work / "run.sh").stat().st_mode & 0o777) == (
        "/volume",
        0o755,
    )


def test_a_large_folder_is_refused_with_its_largest_files(tmp_path):
    fill(tmp_path, {"small.py": "a"})
    (tmp_path / "weights").write_bytes(random.Random(0).randbytes(17 * 2**20))
    with pytest.raises(InputError, match=r"(?s)over 16 MiB packed.*17.0 MiB  weights.*small.py"):
        pack(tmp_path)
    os.truncate(tmp_path / "small.py", 2**40)
    with pytest.raises(InputError, match=r"(?s)over 256 MiB unpacked.*small.py.*weights"):
        pack(tmp_path)


@pytest.mark.parametrize(
    "members",
    [
        [("../../escaped", tarfile.REGTYPE, "")],
        [("{tmp}/escaped", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, "{tmp}"), ("link/escaped", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, "{tmp}/escaped"), ("link", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, "{tmp}"), ("link/escaped", tarfile.SYMTYPE, "a")],
        [("hard", tarfile.LNKTYPE, "{tmp}/escaped")],
        [("device", tarfile.CHRTYPE, "")],
    ],
)
def test_nothing_is_written_outside_the_work_folder(tmp_path, members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, kind, target in members:
            member = tarfile.TarInfo(name.format(tmp=tmp_path))
            member.type, member.linkname = kind, target.format(tmp=tmp_path)
            archive.addfile(member)
    with pytest.raises(SetupError, match=r"outside the work folder|no file, folder or link"):
        unpacked(tmp_path / "home", [data.getvalue()])
    assert os.listdir(tmp_path) == ["home"]


def test_code_that_lacks_a_part_is_refused(tmp_path):
    (tmp_path / "blob").write_bytes(random.Random(0).randbytes(2**21))
    with pytest.raises(SetupError, match="not a whole"):
        unpacked(tmp_path / "home", pack(tmp_path).parts()[:1])


def test_exclude_takes_a_path_as_a_shell_completes_it(tmp_path):
    fill(tmp_path, dict.fromkeys(["token", "data/a", "src/token", "src/data/a"], ""))
    assert pack(tmp_path, exclude=["./token", "./data/", ""]).files == ("src/data/a", "src/token")


@pytest.mark.parametrize("pattern", ["data\\", "!", "data[1"])
def test_an_exclude_that_could_match_nothing_is_refused(tmp_path, pattern):
    with pytest.raises(InputError, match=r"--exclude .* is not a valid pattern"):
        pack(tmp_path, exclude=[pattern])
