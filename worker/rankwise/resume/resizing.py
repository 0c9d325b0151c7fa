"""What `keep` does with each rank's own state, when the number of ranks has changed."""

import copy
from collections.abc import Mapping
from typing import Any

from rankwise.probe.work import WORK
from rankwise.protocol.work import Reason
from rankwise.resume import objects, positions, seeds
from rankwise.resume.call import TrainingCall
from rankwise.resume.contents import Packer


class Resizing:
    """Loads the objects of one call of `keep` from a state of another size."""

    def __init__(self, named: Mapping[str, Any], call: TrainingCall) -> None:
        self._named, self._call = named, call
        self._moved: list[str] = []
        lengths = {name: positions.lengths_of(kept) for name, kept in named.items()}
        # What a later attempt of another size needs to know about this one. It is in each state.
        self.facts: dict[str, Any] = {"lengths": lengths, "seeds": seeds.fingerprints(named)}

    def load(self, name: str, state: Any, former_facts: Mapping[str, Any]) -> None:
        import torch

        kept, call = self._named[name], self._call
        if lengths := former_facts.get("lengths", {}).get(name):
            world_sizes = call.former_world_size, call.place.world_size
            moved = positions.at_same_share(kept, state, lengths, world_sizes)
        else:
            moved = positions.stretched(kept, state)
        if moved is not state:
            self._moved.append(name)
        is_trained = isinstance(kept, torch.nn.Module | torch.optim.Optimizer)
        if is_trained or not hasattr(kept, "load_state_dict") or _has_weights(state):
            objects.load(name, kept, moved, call.origin)
        else:
            self._load_or_start_afresh(name, kept, moved)

    def finish(self, step: int, former_facts: Mapping[str, Any]) -> None:
        """Call it once the global generators have been restored."""
        call = self._call
        if call.former_rank != call.place.rank:
            own, former = self.facts["seeds"], former_facts.get("seeds", {})
            seeds.reseed(self._named, own, former, f"{call.place.rank} {step}")
        call.warn_of_resize("; ".join(self._differences()))

    def _load_or_start_afresh(self, name: str, kept: Any, state: Any) -> None:
        """A sampler or a loader may refuse the state of another rank, or of another size."""
        is_lazy = hasattr(kept, "next_iter_state")  # it loads the state when it is iterated
        fresh = {} if is_lazy else copy.deepcopy(kept.state_dict())
        try:
            objects.load(name, kept, state, self._call.origin)
        except Exception as error:
            kept.load_state_dict(fresh)
            self._warn_of_refusal(name, error)
        if is_lazy and (begin := vars(kept).get("_get_iterator")):

            def begin_or_start_afresh() -> Any:
                try:
                    return begin()
                except Exception as error:
                    self._warn_of_refusal(name, error)
                    kept.next_iter_state = None
                    return kept._get_iterator()

            kept._get_iterator = begin_or_start_afresh

    def _warn_of_refusal(self, name: str, error: Exception) -> None:
        WORK.warn(
            Reason.NOT_RESUMABLE,
            f"{name} starts afresh on rank {self._call.place.rank}, since it refuses a state from "
            f"another number of ranks ({type(error).__name__}: {error})",
        )

    def _differences(self) -> list[str]:
        import torch

        exact = torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
        own = [
            name
            for name, kept in self._named.items()
            if not (isinstance(kept, exact) or hasattr(kept, "device_mesh") or name in self._moved)
        ]
        texts = [
            "replicated and sharded tensors are exact, and the global batch is up to the script"
        ]
        if self._moved:
            texts.append(f"{', '.join(self._moved)} went to the same share of the new length")
        texts.append(
            f"each rank has one former rank's {', '.join(['generators', *own])} and buffers"
        )
        if self._call.place.world_size > self._call.former_world_size:
            texts.append("added ranks get new seeds where the script seeds each rank differently")
        return texts


def _has_weights(state: Any) -> bool:
    """Such a state is never given up, whatever object it belongs to."""
    tensors = Packer((), ()).pack(state).tensors
    return any(tensor.is_floating_point() and tensor.dim() for tensor in tensors)
