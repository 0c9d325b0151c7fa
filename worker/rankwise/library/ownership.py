"""The one rule for which devices a process owns, and whether it needs a coordinator.

It holds for every framework and has nothing to do with any SPMD mode. Each framework is told
through its own list of devices: hiding GPUs would cost NCCL its peer-to-peer paths.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ownership:
    """Which devices a process owns: all of its node's if it is alone there, or else one."""

    local_rank: int
    local_world_size: int
    world_size: int

    @property
    def is_restricted(self) -> bool:
        """Whether other processes on this node own the other devices."""
        return self.local_world_size > 1

    @property
    def has_peers(self) -> bool:
        """If so, it needs the framework's store or coordination service."""
        return self.world_size > 1

    def devices(self, visible: int) -> range:
        """The logical indices of its devices. The caller must refuse one at or past `visible`."""
        return range(self.local_rank, self.local_rank + 1) if self.is_restricted else range(visible)

    def pjrt_variables(self, coordinator_port: int | None = None) -> dict[str, str]:
        """The variables for torch_xla, whose CUDA client would put every rank on device 0."""
        variables = {}
        # Not for a lone process: what it spawns through torch_xla would keep these values.
        if self.is_restricted:
            variables["PJRT_LOCAL_PROCESS_RANK"] = str(self.local_rank)
            variables["PJRT_LOCAL_PROCESS_COUNT"] = str(self.local_world_size)
        if self.has_peers and coordinator_port:
            variables["XLA_COORDINATOR_PORT"] = str(coordinator_port)
        return variables
