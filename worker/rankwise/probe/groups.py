"""The process groups that this rank belongs to, from PyTorch's private registry."""

import collections
import contextlib
import sys
from dataclasses import dataclass
from typing import Any

C10D = "torch.distributed.distributed_c10d"
MAX_GROUPS = 32


@dataclass(frozen=True)
class JoinedGroup:
    """One process group as this rank sees it. The last two fields are for one that uses NCCL."""

    key: str  # the same in every member, and in no other group
    size: int
    nccl_id: int | None = None  # under which the flight recorder keeps its counters
    nccl_calls: int = 0  # collectives entered, also one that the recorder does not have yet


class JoinedGroups:
    """This rank's process groups. They are kept after being destroyed, as peers may still wait.

    The probe's thread and the script's both refresh them, so `by_name` is replaced, never edited.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, JoinedGroup] = {}
        self.reused_names: set[str] = set()  # of destroyed groups, which a new one may take
        # How many times this rank has called init_process_group in this attempt, as counted in the
        # job's store. Earlier programs of the same rank count too.
        self.world_number = 0
        self._earlier_worlds: collections.Counter[int] = collections.Counter()  # by size

    @property
    def uses_nccl(self) -> bool:
        return any(member.nccl_id is not None for member in self.by_name.values())

    def refresh(self) -> None:
        """Reads the groups from PyTorch again. Without a process group, the last ones are kept."""
        if not (rank_and_size := world()):
            return
        registry, generation = sys.modules[C10D]._world, self._earlier_worlds[rank_and_size[1]]
        ranks = dict(registry.pg_group_ranks)
        current = {}
        for group, name in list(registry.pg_names.items())[:MAX_GROUPS]:
            members = tuple(ranks.get(group, ()))
            # Disjoint groups can share a name, and so do those of one world and the next.
            key = f"{name[:16]}/{hash((generation, self.world_number, members)):x}"
            current[name] = JoinedGroup(key, len(members), *_nccl_counters(group))
        if world():  # or the script has destroyed them meanwhile, and some were missed
            self.by_name = current

    def begin_new_world(self) -> None:
        """Forgets the groups when the script calls `init_process_group` again."""
        if self.by_name:
            self._earlier_worlds[max(member.size for member in self.by_name.values())] += 1
        self.by_name, self.reused_names, self.world_number = {}, set(), 0


def world() -> tuple[int, int] | None:
    """This process's rank and the world's size, while it has a process group."""
    group = getattr(getattr(sys.modules.get(C10D), "_world", None), "default_pg", None)
    return None if group is None else (group.rank(), group.size())


def _nccl_counters(group: Any) -> tuple[int | None, int]:
    """The group's id in the flight recorder and its count of collectives, if it uses NCCL.

    PyTorch counts a collective before it sets up the communicator, and records it only after.
    """
    with contextlib.suppress(Exception):
        for device in group._device_types:
            if type(backend := group._get_backend(device)).__name__ == "ProcessGroupNCCL":
                return backend.uid, backend._get_sequence_number_for_group()
    return None, 0
