"""Both ends of a copy, on real folders."""

import io
import json
import os
import subprocess
import sys
import tarfile

import pytest

from rankwise.access import archive


def packed(source, notes=None):
    stream = io.BytesIO()
    archive.pack(source, stream, (notes if notes is not None else []).append)
    return stream.getvalue()


def unpack(data, target, **options):
    notes = []
    archive.unpack(io.BytesIO(data), target, notes.append, **options)
    return notes


def stream_of(*members):
    """Each member is a file's name, a folder's that ends in a slash, or a name, type and link."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for member in members:
            if isinstance(member, str):
                member = member, tarfile.DIRTYPE if member.endswith("/") else tarfile.REGTYPE, ""
            info = tarfile.TarInfo()
            info.name, info.type, info.linkname = member
            tar.addfile(info)
    return stream.getvalue()


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_folder_arrives_with_its_links_and_programs(tmp_path):
    source, target, notes = tmp_path / "source", tmp_path / "new" / "target", []
    (source / "empty").mkdir(parents=True)
    (source / "é").mkdir()
    (source / "run").write_text("#!")
    (source / "run").chmod(0o4755)
    (source / "é" / "link").symlink_to("../run")
    os.mkfifo(source / "pipe")
    assert unpack(packed(source, notes), target) == []
    assert names_in(target) == ["empty", "run", "é", "é/link"]
    assert (target / "run").stat().st_mode & 0o7100 == 0o100
    assert os.readlink(target / "é" / "link") == "../run"
    assert notes == [f"left out {source / 'pipe'}, which is no file, folder or link"]


def test_a_source_that_is_a_link_is_followed(tmp_path):
    (tmp_path / "step-9").write_text("weights")
    (tmp_path / "latest").symlink_to("step-9")
    unpack(packed(tmp_path / "latest"), tmp_path / "copy")
    assert not (tmp_path / "copy").is_symlink()
    assert (tmp_path / "copy").read_text() == "weights"


@pytest.mark.parametrize(
    "members",
    [
        ["top/../escaped"],
        ["../escaped"],
        ["{outside}/escaped"],
        ["top/{outside}/escaped"],
        [("top/link", tarfile.SYMTYPE, ".."), "top/link/escaped"],
        [("top/link", tarfile.SYMTYPE, "."), "top/link/", "top/link/escaped"],
        [("top/hard", tarfile.LNKTYPE, "../kept")],
        [("top/device", tarfile.CHRTYPE, "")],
        ["top/away/", "top/away/escaped"],
        ["top/away/escaped"],
    ],
)
def test_nothing_is_written_outside_the_target(tmp_path, members):
    (target := tmp_path / "target").mkdir()
    (target / "away").symlink_to(tmp_path)
    (tmp_path / "kept").write_text("kept")
    members = [one.format(outside=tmp_path) if isinstance(one, str) else one for one in members]
    with pytest.raises(archive.Refused):
        unpack(stream_of("top/", *members), target)
    assert sorted(os.listdir(tmp_path)) == ["kept", "target"]


@pytest.mark.parametrize("link", ["/etc/passwd", "../..", "../here/..", "../../target"])
def test_a_link_that_may_lead_out_of_the_copy_is_left_out(tmp_path, link):
    links = ("top/here", tarfile.SYMTYPE, "."), ("top/sub/link", tarfile.SYMTYPE, link)
    [note] = unpack(stream_of("top/", "top/sub/", *links), tmp_path / "target")
    assert note.startswith("left out the link")
    assert os.listdir(tmp_path / "target" / "sub") == []


def test_a_link_in_the_target_is_replaced_and_not_written_through(tmp_path):
    (target := tmp_path / "target").mkdir()
    (tmp_path / "kept").write_text("kept")
    (target / "file").symlink_to("../kept")
    unpack(stream_of("top/", "top/file"), target)
    assert ((tmp_path / "kept").read_text(), (target / "file").read_text()) == ("kept", "")


def test_a_copy_that_is_cut_short_leaves_the_old_file(tmp_path):
    (tmp_path / "new").write_bytes(bytes(100_000))
    (tmp_path / "old").write_text("old")
    with pytest.raises(tarfile.ReadError):
        unpack(packed(tmp_path / "new")[:60_000], tmp_path / "old")
    assert (names_in(tmp_path), (tmp_path / "old").read_text()) == (["new", "old"], "old")


def test_a_file_that_is_rewritten_while_it_is_read_stops_the_copy(tmp_path):
    (file := tmp_path / "model.pt").write_bytes(bytes(1_000_000))
    os.utime(file, (0, 0))

    class Stream(io.BytesIO):
        def write(self, data):
            file.write_text("short")

    with pytest.raises(archive.Refused, match="was rewritten during the copy"):
        archive.pack(file, Stream(), print)


def test_a_file_takes_the_place_of_no_folder_or_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    for name in ("pipe", "folder"):
        with pytest.raises(archive.Refused, match="is not a file"):
            unpack(stream_of("top"), tmp_path / name)


def test_only_an_old_file_that_differs_is_kept(tmp_path):
    source, target = tmp_path / "source", tmp_path / "model"
    for text in ("one", "two", "two", "three"):
        source.write_text(text)
        unpack(packed(source), target, keep_old=True)
    kept = {path.name: path.read_text() for path in tmp_path.glob("model*")}
    assert kept == {"model": "three", "model.~1~": "one", "model.~2~": "two"}


@pytest.mark.parametrize(
    ("destination", "source", "target"),
    [
        ("folder", "out/model.pt", "folder/model.pt"),
        ("folder", "out/", "folder/out"),
        ("folder", "out/.", "folder"),
        ("folder", "..", "folder"),
        ("new", "out", "new"),
        ("new/", "out", "new/out"),
    ],
)
def test_the_target_is_chosen_as_by_cp(tmp_path, destination, source, target):
    (tmp_path / "folder").mkdir()
    assert archive.target_of(f"{tmp_path}/{destination}", source) == tmp_path / target


@pytest.mark.parametrize("action", ["pack", "digests"])
def test_the_pods_end_stays_until_its_reader_has_everything(tmp_path, action):
    request = json.dumps({"action": action, "sources": [str(tmp_path)], "only": None})
    command = [sys.executable, "-m", "rankwise.access.archive"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as pod:
        pod.stdin.write(f"{request}\n".encode())
        assert json.loads(pod.stdout.readline())
        with pytest.raises(subprocess.TimeoutExpired):
            pod.wait(0.5)
        pod.stdin.write(b"\n")
        assert pod.wait(60) == 0
