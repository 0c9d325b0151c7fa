"""The job's files, and the folder that ranks start in."""

import os
from dataclasses import dataclass
from pathlib import Path

from rankwise.errors import SetupError
from rankwise.protocol.config import WORK_FOLDER, JobConfig


@dataclass(frozen=True)
class Workspace:
    scratch: Path
    files: str | None = None  # where they were unpacked, if there are any
    folder: str | None = None  # None for the agent's own

    @property
    def existing_folder(self) -> str | None:
        """For `prepare`, which may be what creates the working folder."""
        return self.folder if self.folder and os.path.isdir(self.folder) else self.files


def unpack(job: JobConfig, home: Path) -> Workspace:
    if not job.files:
        return Workspace(home, folder=job.working_dir)
    folder = (home / WORK_FOLDER).resolve()
    for name, text in job.files.items():
        path = (folder / name).resolve()
        if folder not in path.parents:
            raise SetupError(f"the file {name!r} would be outside the work folder")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
            path.chmod(0o755 if text.startswith("#!") else 0o644)
        except OSError as error:
            raise SetupError(f"cannot write the file {name!r}: {error.strerror}") from None
    return Workspace(home, str(folder), str(folder / (job.working_dir or "")))
