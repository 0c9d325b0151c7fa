import os
import secrets

import pytest

from rankwise.agent.standby import sharing
from rankwise.protocol import codec
from rankwise.protocol.standby import ImportRecord, RecordedImport


def record(*names, folder="/app", rank=1, **fields):
    imports = tuple(RecordedImport(name, None, (str(folder),), str(folder)) for name in names)
    return ImportRecord(imports, position={"RANK": str(rank)}, **fields)


def names(found):
    return [[entry.name for entry in one.imports] for one in found.values()]


@pytest.fixture
def pods(tmp_path):
    """The folders of two pods with the same script, and the record that the first has made."""
    folders = [tmp_path / "first", tmp_path / "second"]
    for age, folder in enumerate(folders, 1):
        folder.mkdir()
        (folder / "train.py").write_text("import torch")
        os.utime(folder / "train.py", ns=(age, age))
    (folders[0] / "generated.py").touch()
    mtimes = {str(file): file.stat().st_mtime_ns for file in folders[0].iterdir()}
    return *folders, record("torch", folder=folders[0], source_mtimes=mtimes)


def test_a_record_gets_the_other_pods_folder_and_modification_times(pods):
    first, second, made = pods
    assert sharing.unpack(sharing.pack([made], str(first)), [0], str(second)) == {
        0: record("torch", folder=second, source_mtimes={str(second / "train.py"): 2})
    }


@pytest.mark.parametrize(("edited", "reason"), [(0, "was edited"), (1, "train.py is different")])
def test_a_record_of_other_code_is_refused(pods, edited, reason):
    first, second, made = pods
    (pods[edited] / "train.py").write_text("import jax")
    with pytest.raises(ValueError, match=reason):
        sharing.unpack(sharing.pack([made], str(first)), [0], str(second))


@pytest.mark.parametrize(("rank", "kept"), [(0, ["torch"]), (2, ["wandb", "torch"])])
def test_what_only_rank_0_imports_is_left_out(rank, kept):
    shared = sharing.pack([record("wandb", "torch", rank=rank), record("torch", "csv")], None)
    assert names(sharing.unpack(shared, [0, 1], None)) == [kept, ["torch", "csv"]]


def test_a_huge_record_is_cut_to_fit_a_message():
    many = [secrets.token_hex(40) for _ in range(3000)]
    shared = sharing.pack([record(*many)] * 2, None)
    assert len(codec.dump_line(shared)) < 60 * 1024
    assert names(sharing.unpack(shared, [0, 1], None)) == [many[:750]] * 2
