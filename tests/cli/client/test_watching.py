import time

from rankwise_cli.client import watching
from rankwise_cli.client.watching import Saves


def test_saves_start_a_sync_but_logs_and_a_file_that_each_sync_changes_do_not(
    tmp_path, monkeypatch
):
    def after_writing(*names):
        for name in names:
            with (tmp_path / name).open("a") as file:
                file.write("x")
        found = saves.changed()
        saves.note_sync()
        return found

    monkeypatch.setattr(watching, "ECHO_SECONDS", 600)
    saves = Saves(tmp_path, (), ())
    assert after_writing("a.py", "run.log", "nohup.out", ".a.py.swp") == ({"a.py"}, set())
    assert after_writing("a.py", "output") == ({"a.py", "output"}, set())
    assert after_writing("a.py", "output") == ({"a.py"}, {"output"})
    assert after_writing("output") == (set(), set())


def test_a_file_that_is_saved_during_each_slow_sync_stays_watched(tmp_path, monkeypatch):
    saves, clock = Saves(tmp_path, (), ()), time.time
    for number in range(4):
        (tmp_path / "config.yaml").write_text(f"lr: {number}")
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: clock() + 20)  # the rest of the sync
            saves.note_sync()
            assert saves.changed() == ({"config.yaml"}, set())
