"""The worker as a zip that any `python3` can run."""

import functools
import io
import zipfile
from pathlib import Path

import rankwise


@functools.cache
def worker_zip() -> bytes:
    """Zips the installed worker, without timestamps, so that one source gives the same bytes."""
    package = Path(rankwise.__file__).parent
    sources = {str(path.relative_to(package.parent)): path for path in package.rglob("*.py")}
    sources["__main__.py"] = package / "__main__.py"
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, path in sorted(sources.items()):
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
