"""Reads the state that the coordinator has chosen for an attempt."""

import contextlib
from pathlib import Path
from typing import Any

from rankwise.errors import StateMismatchError
from rankwise.protocol.checkpoints import Manifest, read_manifest
from rankwise.protocol.sessions import Place
from rankwise.protocol.snapshots import Snapshot
from rankwise.resume.checkpoints import find_damage
from rankwise.resume.connection import SnapshotReader, Unusable
from rankwise.resume.contents import unpack
from rankwise.resume.formats import Format, to_device
from rankwise.resume.resharding import Resharder
from rankwise.resume.shards import Meshes
from rankwise.resume.slots import SlotFiles


class DamagedCheckpoint(Unusable):
    """A file is missing, or is not as it was written."""


def from_slot(slot: SlotFiles, meshes: Meshes) -> Any:
    """All but parameters are copies, since an optimizer would go on using the slot's own."""
    contents = slot.read()
    return unpack(
        contents.skeleton,
        lambda index: to_device(contents.tensors[index], contents.infos[index], meshes, copy=True),
    )


def from_other_pods(
    snapshot: Snapshot, former_rank: int, slot: SlotFiles, place: Place, meshes: Meshes
) -> Any:
    procs, origin = place.position.procs_per_node, f"the snapshot of step {snapshot.step}"
    with contextlib.closing(SnapshotReader(snapshot, procs)) as reader:
        resharder = Resharder(reader.read, snapshot.nodes * procs, origin)
        return resharder.state(former_rank, slot, meshes, place.world_size)


def from_checkpoint(folder: Path, kind: Format, place: Place, meshes: Meshes) -> Any:
    manifest = read_manifest(folder)
    if manifest.format != kind.name:
        raise StateMismatchError(
            f"{folder} has the format {manifest.format}, and this script needs {kind.name}; it was "
            f"written by {manifest.snapshot.label}"
        )
    _require_whole(folder, manifest, place)
    try:
        return kind.read(folder, manifest.world_size, place, meshes)
    except StateMismatchError:
        raise
    except Exception:
        _require_whole(folder, manifest, None)  # it may be a file that another rank is to test
        raise


def _require_whole(folder: Path, manifest: Manifest, place: Place | None) -> None:
    if damage := find_damage(folder, manifest, place):
        raise DamagedCheckpoint(f"the checkpoint {folder} is damaged: {damage}")
