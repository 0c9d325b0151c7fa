"""The fields of a spec that name a folder on a volume."""

import re
from typing import Any

from pydantic import Field

from rankwise_operator.api.base import rules

# Even at four bytes a character, this leaves room below Linux's limit for the files inside.
MAX_PATH = 900
# Only the API server checks this, since a relative path is good in local mode.
NOT_ABSOLUTE = "must be an absolute path on a cluster, on a volume that all nodes mount"
_PRINTABLE = r"^[^\x00-\x1f\x7f]*$"


def folder_field(name: str) -> Any:
    """`name` is the field's path below the spec, such as `checkpoint.from`."""
    schema = rules(("self.startsWith('/')", f"{name} {NOT_ABSOLUTE}"))
    return Field(
        default=None,
        alias=name.rpartition(".")[2],
        max_length=MAX_PATH,
        json_schema_extra=schema | {"pattern": _PRINTABLE},
    )


def check_folder(path: str | None) -> str | None:
    """The validator of such a field."""
    if path == "":
        raise ValueError("is empty; name a folder, or leave it out")
    if path and not re.fullmatch(_PRINTABLE, path):
        raise ValueError("cannot hold a NUL, a newline or another control character")
    if path and re.match(r"[a-zA-Z][\w+.-]*://", path):
        raise ValueError("is a URL, but must be a folder; mount the bucket, and name its path")
    return path
