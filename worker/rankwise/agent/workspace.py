"""The folder that ranks start in."""

from pathlib import Path

from rankwise.library.topology import SetupError
from rankwise.protocol.config import WORK_FOLDER, JobConfig


def unpack(job: JobConfig, home: Path) -> str | None:
    """Writes the job's files and returns the working folder, or None for the agent's own."""
    if not job.files:
        return job.working_dir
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
    return job.working_dir or str(folder)
