"""This process's place in the job, read from whichever launcher started it."""

from collections.abc import Mapping
from dataclasses import dataclass


class SetupError(RuntimeError):
    """The job is set up in a way that cannot work, so trying again will not help."""


@dataclass(frozen=True)
class Topology:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


def whole_number(env: Mapping[str, str], name: str) -> int | None:
    text = env.get(name, "").strip()
    if not text:
        return None
    if not text.isdecimal():
        raise SetupError(f"{name} is {text!r}, but must be a whole number from 0")
    return int(text)


def read_topology(env: Mapping[str, str]) -> Topology:
    rank, world_size = whole_number(env, "RANK"), whole_number(env, "WORLD_SIZE")
    if rank is None and (world_size or 1) > 1:
        raise SetupError(f"WORLD_SIZE is {world_size} but RANK is not set; set both or neither")
    rank, world_size = rank or 0, world_size or 1
    if rank >= world_size:
        raise SetupError(f"RANK is {rank}, but must be below WORLD_SIZE, which is {world_size}")
    local_rank = whole_number(env, "LOCAL_RANK")
    local_world_size = whole_number(env, "LOCAL_WORLD_SIZE") or world_size
    return Topology(rank, world_size, rank if local_rank is None else local_rank, local_world_size)
