"""Random generators for a rank that a change of size has added.

Such a rank takes the state of a former one. Where the script seeds all ranks alike, that keeps it
in step with them. Where each rank has its own seed, the two would draw the same numbers for ever,
and perhaps train on the same batches, so the new rank gets a new seed.
"""

import pickle
import random
import sys
import zlib
from collections.abc import Mapping
from typing import Any

from rankwise.resume import generators, objects


def fingerprints(named: Mapping[str, Any]) -> dict[str, int]:
    """A checksum of each global and each kept generator. Take them before anything is restored."""
    states = {f"rankwise.{name}": state for name, state in generators.get_states().items()}
    states.pop("rankwise.other_gpus", None)
    states |= {
        name: objects.state_of(one) for name, one in named.items() if objects.is_generator(one)
    }
    return {
        name: zlib.crc32(pickle.dumps(state.tolist() if hasattr(state, "tolist") else state))
        for name, state in states.items()
    }


def reseed(
    named: Mapping[str, Any], own: Mapping[str, int], former: Mapping[str, int], salt: str
) -> None:
    """Seeds the generators whose fingerprints differ between this rank and the former one."""
    import torch

    for name, fingerprint in own.items():
        if former.get(name, fingerprint) == fingerprint:
            continue
        seed, kept = zlib.crc32(f"{name} {fingerprint} {salt}".encode()), named.get(name)
        if name == "rankwise.python":
            random.seed(seed)
        elif name == "rankwise.numpy":
            sys.modules["numpy.random"].seed(seed)
        elif name == "rankwise.torch":
            torch.default_generator.manual_seed(seed)
        elif name == "rankwise.cuda":
            torch.cuda.manual_seed(seed)
        elif isinstance(kept, torch.Generator):
            kept.manual_seed(seed)
        elif isinstance(kept, random.Random):
            kept.seed(seed)
        elif kept is not None:
            kept.bit_generator.state = type(kept.bit_generator)(seed).state
