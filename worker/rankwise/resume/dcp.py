"""Checkpoints in PyTorch's distributed checkpoint format, written without any collective.

Each rank R writes `__R_0.distcp`, a series of `torch.save` records, and `rank-R.json`, which says
where they are. Rank 0 then adds `.metadata` for PyTorch's tools, and `index.json` for Rankwise.
PyTorch's tools see replicated and sharded tensors whole, and rank 0's values of everything else.
"""

from __future__ import annotations

import collections
import importlib
import io
import math
import pickle
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from rankwise.errors import StateMismatchError
from rankwise.protocol import codec
from rankwise.protocol.sessions import Place
from rankwise.resume.contents import Contents, TensorInfo, unpack
from rankwise.resume.formats import to_device
from rankwise.resume.shards import Box, Meshes, overlap, require_all_ranks

if TYPE_CHECKING:
    from torch import Tensor

_INDEX, _METADATA = "index.json", ".metadata"
_Path = tuple[str | int, ...]  # the keys that lead to a value in a state


@dataclass(frozen=True)
class Record:
    """Where one `torch.save` record is. For a tensor, also which part of the whole it holds."""

    file: str
    start: int
    length: int
    shape: tuple[int, ...] = ()
    offset: tuple[int, ...] = ()


@dataclass(frozen=True)
class Entry:
    """One record, under a key by which PyTorch's tools know it."""

    key: str
    path: str  # a `_Path`, as JSON
    record: Record
    info: TensorInfo | None = None  # None for a value that is no tensor


@dataclass(frozen=True)
class SavedTensor:
    """One tensor of a rank's state: in its own record, or in all ranks' records of a key."""

    info: TensorInfo
    record: Record | None = None
    key: str | None = None


@dataclass(frozen=True)
class RankFile:
    skeleton: Record
    tensors: tuple[SavedTensor, ...]
    entries: tuple[Entry, ...]


@dataclass(frozen=True)
class Index:
    records: dict[str, tuple[Record, ...]]  # by key


class DistributedCheckpoint:
    """The `Format` of `keep`. It loads into another number of ranks too."""

    name = "dcp"

    def prepare(self, place: Place) -> None:
        if place.rank == 0:
            importlib.import_module("torch.distributed.checkpoint")

    def write(self, folder: Path, contents: Contents, place: Place) -> Iterable[str]:
        names = f"__{place.rank}_0.distcp", f"rank-{place.rank}.json"
        with (folder / names[0]).open("wb") as file:
            described = _RankWriter(file, names[0], place).write(contents)
        (folder / names[1]).write_text(codec.dumps(described), encoding="utf-8")
        return names

    def finish(self, folder: Path, world_size: int) -> Iterable[str]:
        by_key: dict[str, list[Entry]] = collections.defaultdict(list)
        for rank in range(world_size):
            for entry in _rank_file(folder, rank).entries:
                by_key[entry.key].append(entry)
        records = {key: tuple(one.record for one in entries) for key, entries in by_key.items()}
        (folder / _INDEX).write_text(codec.dumps(Index(records)), encoding="utf-8")
        (folder / _METADATA).write_bytes(pickle.dumps(_metadata(by_key)))
        return _INDEX, _METADATA

    def read(self, folder: Path, world_size: int, place: Place, meshes: Meshes) -> Any:
        """With more ranks than before, the new ones take the generators and buffers of old ones."""
        described = _rank_file(folder, place.rank % world_size)
        index = codec.loads(Index, (folder / _INDEX).read_bytes()).records

        def tensor_at(position: int) -> Tensor:
            saved = described.tensors[position]
            info, sharding = saved.info, saved.info.sharding
            if sharding:
                require_all_ranks(sharding, world_size, place.world_size, str(folder))
            box = meshes.box(sharding) if sharding else (info.shape, (0,) * len(info.shape))
            records = [saved.record] if saved.record else index.get(saved.key or "", ())
            return to_device(_read_box(folder, records, box, info), info, meshes, copy=False)

        return unpack(_read_bytes(folder, described.skeleton), tensor_at)


class _RankWriter:
    """Writes one rank's share of the records."""

    def __init__(self, file: BinaryIO, name: str, place: Place) -> None:
        self._file, self._name, self._place = file, name, place
        self._entries: list[Entry] = []

    def write(self, contents: Contents) -> RankFile:
        skeleton = Record(self._name, 0, self._file.write(contents.skeleton))
        paths: dict[int, list[_Path]] = {id(tensor): [] for tensor in contents.tensors}
        for path, value in {
            _key(path): (path, value) for path, value in _leaves(contents.tree())
        }.values():
            if id(value) in paths:
                paths[id(value)].append(path)
            elif self._place.rank == 0:
                self._entries.append(Entry(_key(path), codec.dumps(path), self._save(value)))
        tensors = [
            self._write_tensor(tensor, info, paths[id(tensor)])
            for tensor, info in zip(contents.tensors, contents.infos, strict=True)
        ]
        return RankFile(skeleton, tuple(tensors), tuple(self._entries))

    def _write_tensor(self, tensor: Tensor, info: TensorInfo, paths: list[_Path]) -> SavedTensor:
        """`paths` has several entries for tied weights, and none inside some other object."""
        place, sharding = self._place, info.sharding
        if sharding and math.prod(sharding.mesh_shape) < place.world_size:
            # Another mesh, such as another stage of a pipeline, may use the same keys.
            paths = [(f"mesh-{sharding.first_rank}", *path) for path in paths]
        key = _key(paths[0]) if paths and (sharding or info.is_replicated) else None
        if key and sharding:
            is_ours = sharding.is_first_copy and bool(info.nbytes or not math.prod(sharding.shape))
        else:
            is_ours = not key or zlib.crc32(key.encode()) % place.world_size == place.rank
        if not is_ours:
            return SavedTensor(info, key=key)
        tensor = tensor.detach().cpu().contiguous()
        is_view = tensor.untyped_storage().nbytes() > info.nbytes
        offset = sharding.offset if sharding else (0,) * len(info.shape)
        record = replace(
            self._save(tensor.clone() if is_view else tensor), shape=info.shape, offset=offset
        )
        if key or place.rank == 0:
            self._entries += [Entry(_key(path), codec.dumps(path), record, info) for path in paths]
        return SavedTensor(info, None if key else record, key)

    def _save(self, value: Any) -> Record:
        import torch

        start = self._file.tell()
        torch.save(value, self._file)
        return Record(self._name, start, self._file.tell() - start)


class _Window:
    """One record of a file, as a file of its own, with as much as `torch.load` uses."""

    def __init__(self, file: io.BufferedReader, record: Record) -> None:
        self._file, self._start, self._end = file, record.start, record.start + record.length
        self.read, self.readinto = file.read, file.readinto
        file.seek(record.start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: self._start, io.SEEK_END: self._end}.get(whence, self._file.tell())
        return self._file.seek(origin + offset) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start


def _leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """The values of a state, flattened as PyTorch does it. Rankwise's own are left out."""
    import torch

    if isinstance(value, Mapping):
        for name, item in value.items():
            if path or not str(name).startswith("rankwise."):
                yield from _leaves(item, (*path, str(name)))
    elif isinstance(value, list) and any(isinstance(one, Mapping | torch.Tensor) for one in value):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        yield path, value


def _key(path: _Path) -> str:
    return ".".join(map(str, path))


def _metadata(by_key: Mapping[str, list[Entry]]) -> Any:
    import torch
    from torch.distributed.checkpoint import filesystem, metadata

    described: dict[str, Any] = {}
    storage = {}
    for key, entries in by_key.items():
        info, records = entries[0].info, [entry.record for entry in entries]
        described[key] = metadata.BytesStorageMetadata()
        if info:
            described[key] = metadata.TensorStorageMetadata(
                metadata.TensorProperties(info.torch_dtype),
                torch.Size(info.sharding.shape if info.sharding else info.shape),
                [
                    metadata.ChunkStorageMetadata(torch.Size(one.offset), torch.Size(one.shape))
                    for one in records
                ],
            )
        for record in records:
            index = metadata.MetadataIndex(key, record.offset if info else None)
            storage[index] = filesystem._StorageInfo(record.file, record.start, record.length)
    paths = {key: tuple(codec.parse(entries[0].path)) for key, entries in by_key.items()}
    return metadata.Metadata(described, paths, storage)


def _rank_file(folder: Path, rank: int) -> RankFile:
    return codec.loads(RankFile, (folder / f"rank-{rank}.json").read_bytes())


def _read_bytes(folder: Path, record: Record) -> bytes:
    with (folder / record.file).open("rb") as file:
        file.seek(record.start)
        return file.read(record.length)


def _load(folder: Path, record: Record) -> Tensor:
    """Reads straight from the file, so that a large tensor is in memory only once."""
    import torch

    with (folder / record.file).open("rb") as file:
        tensor: Tensor = torch.load(_Window(file, record), weights_only=True)  # type: ignore[arg-type]
    return tensor


def _read_box(folder: Path, records: Sequence[Record], box: Box, info: TensorInfo) -> Tensor:
    """Puts one part of a tensor together from the records that overlap it."""
    import torch

    if same := next((one for one in records if (one.shape, one.offset) == box), None):
        return _load(folder, same)
    result, filled = torch.empty(box[0], dtype=info.torch_dtype, device="cpu"), 0
    for record in records:
        if common := overlap(box, (record.shape, record.offset)):
            inside, of_record = common
            result[inside] = _load(folder, record)[of_record]
            filled += result[inside].numel()
    if filled != result.numel():
        raise StateMismatchError(f"{folder} lacks a part of a tensor that this rank needs")
    return result
