"""The temporary folder of a local run, in which the job's files are kept apart from ours."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from rankwise.protocol.config import WORK_FOLDER
from rankwise_cli.errors import InputError
from rankwise_cli.output import say


@contextlib.contextmanager
def writing_temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write temporary files ({error.strerror}); "
            "free some space, or set TMPDIR to another folder"
        ) from None


class RunFolder:
    """Holds `node-N/work` for each agent, and a hidden folder for all that Rankwise writes.

    So whatever else appears in it is the job's, such as a `../model.pt`, and `tidy` keeps it.
    """

    def __init__(self, job_name: str) -> None:
        self._root = Path(tempfile.mkdtemp(prefix=f"rankwise-{job_name}-"))
        self._ours = self._root / ".rankwise"
        self.config = self._ours / "config"

    def make_home(self, index: int, incarnation: int = 0) -> Path:
        """Makes the folder of an agent, whose work folder is a link to the job's part.

        A replacement starts with a new one, as a pod does.
        """
        name = f"node-{index}-{incarnation}" if incarnation else f"node-{index}"
        home, work = self._ours / name, self._root / name / WORK_FOLDER
        home.mkdir(parents=True)
        work.mkdir(parents=True)
        (home / WORK_FOLDER).symlink_to(work)
        return home

    def tidy(self, given: Mapping[str, str]) -> None:
        """Removes the folder, unless the job saved something there. `given` is its `files`."""
        shutil.rmtree(self._ours, ignore_errors=True)
        if not (written := sorted(self._written(given))):
            shutil.rmtree(self._root, ignore_errors=True)
        elif len(written) == 1:
            say(f"the job wrote a file, which is kept: {written[0]}")
        else:
            place = os.path.commonpath(written)
            example = written[0].relative_to(place)
            say(f"the job wrote {len(written)} files, kept in {place}, such as {example}")

    def _written(self, given: Mapping[str, str]) -> Iterator[Path]:
        """The files that the job wrote or changed."""
        for path in self._root.rglob("*"):
            parts = path.relative_to(self._root).parts
            if path.is_file() and "__pycache__" not in parts:
                text = given.get("/".join(parts[2:])) if parts[1:2] == (WORK_FOLDER,) else None
                if text is None or path.read_bytes() != text.encode():
                    yield path
