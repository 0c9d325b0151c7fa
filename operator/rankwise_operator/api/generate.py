"""The files that are derived from the model. `make generate` writes them."""

import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from rankwise_operator.api.base import GROUP, PLURAL, Manifest
from rankwise_operator.api.crd import crd, job_schema
from rankwise_operator.api.job import MAX_NAME
from rankwise_operator.api.spec import MUTABLE, SIZE_FIELDS

_NOTICE = "Generated from operator/rankwise_operator/api by `make generate`. Do not edit."
_BOUNDS = {
    "minimum": "At least {}.",
    "maximum": "At most {}.",
    "maxItems": "At most {} items.",
    "maxProperties": "At most {} entries.",
}
# The reference leaves out the fields inside these, which Kubernetes documents.
_AS_IN_A_POD = ("template.spec", "env", "resources")


def generated_files() -> dict[str, str]:
    """The content of each generated file, by its path from the repository's root."""
    definition = f"# {_NOTICE}\n" + yaml.safe_dump(crd(), sort_keys=False, width=100)
    return {
        f"crds/{PLURAL}.{GROUP}.yaml": definition,
        # Helm never upgrades what is in a chart's crds/ folder, so this is a template.
        "charts/rankwise/templates/crd.yaml": definition,
        "docs/reference.md": _reference(),
    }


def _reference() -> str:
    fields = job_schema()["properties"]
    mutable = ", ".join(f"`{name}`" for name in MUTABLE)
    sizes = ", ".join(f"`{name}`" for name in SIZE_FIELDS)
    lines = [
        f"<!-- {_NOTICE} -->",
        "# TrainingJob reference",
        "",
        f"`apiVersion: {GROUP}/v1`, `kind: TrainingJob`, short name `tj`. A job's name has at most "
        f"{MAX_NAME} characters. `kubectl explain tj.spec` gives the same text as this page.",
    ]
    for part, intro in (
        (
            "spec",
            f"These can change at any time: {mutable}. So can {sizes}, unless `status.resizable` "
            "is false. The others can change only while the job is suspended.",
        ),
        ("status", "Times are UTC, in RFC 3339 form."),
    ):
        lines += [
            "",
            f"## {part}",
            "",
            intro,
            "",
            "| Field | Type | Meaning |",
            "| --- | --- | --- |",
        ]
        lines += _rows(fields[part], "")
    return "\n".join(lines) + "\n"


def _rows(parent: Manifest, prefix: str) -> Iterator[str]:
    """The reference's table rows for an object's fields, and for the fields inside those."""
    for name, field in parent.get("properties", {}).items():
        path, notes = prefix + name, [field["description"]]
        if not prefix and name in parent.get("required", []):
            notes.append("Required.")
        if field.get("default", {}) != {}:
            notes.append(f"Default: `{json.dumps(field['default'])}`.")
        notes += [
            text.format(field[key]) for key, text in _BOUNDS.items() if 0 < field.get(key, 0) < 1e9
        ]
        yield f"| `{path}` | {_type(field)} | {' '.join(notes)} |"
        if path not in _AS_IN_A_POD:
            yield from _rows(field, f"{path}.")
            yield from _rows(field.get("items", {}), f"{path}[].")


def _type(field: Manifest) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if "items" in field:
        return f"list of {field['items']['type']}s"
    return "map" if "additionalProperties" in field else str(field["type"])


if __name__ == "__main__":
    for file, content in generated_files().items():
        Path(file).write_text(content)
