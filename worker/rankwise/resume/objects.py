"""How to take and to load the state of each kind of object that `keep` accepts."""

import random
import sys
from collections.abc import Mapping, Set
from typing import Any

from rankwise.errors import StateMismatchError
from rankwise.resume import generators
from rankwise.resume.shards import shard_like

# Their `state_dict` needs the other ranks, but each rank takes its snapshots by itself.
_REFUSED = {
    "FullyShardedDataParallel": "use FSDP2's fully_shard",
    "ZeroRedundancyOptimizer": "use FSDP2's fully_shard",
    "DeepSpeedEngine": "use DeepSpeed's own checkpoints",
}


def check(name: str, kept: Any) -> None:
    """Raises TypeError if `keep` cannot keep this object."""
    import torch

    for part in kept.modules() if isinstance(kept, torch.nn.Module) else [kept]:
        if remedy := _REFUSED.get(kind := type(part).__name__):
            raise TypeError(f"keep() cannot keep {name}, since it has a {kind}; {remedy}")
    if _is_stateful(kept) or isinstance(kept, torch.Tensor) or is_generator(kept):
        return
    if (inner := _find_live_object(kept, set())) is not None:
        raise TypeError(
            f"keep() cannot keep {name}, since the {type(inner).__name__} in it would be replaced "
            "by a copy, and not restored; give each such object as an argument of its own"
        )
    if isinstance(kept, dict):
        if kept.keys() == {"state", "param_groups"}:
            raise TypeError(
                f"keep() cannot keep {name}, since it is an optimizer's state_dict; give the "
                "optimizer itself"
            )
        return
    remedy = "put it in a dict, and keep that"
    if isinstance(kept, torch.utils.data.DataLoader):
        remedy = "use torchdata's StatefulDataLoader, or choose each batch by state.step"
    raise TypeError(
        f"keep() cannot keep {name}: a {type(kept).__name__} has no state_dict and "
        f"load_state_dict; {remedy}"
    )


def state_of(kept: Any) -> Any:
    """Its tensors are the object's own, and not copies."""
    import torch

    if hasattr(kept, "state_dict"):
        return unwrap(kept).state_dict()
    if isinstance(kept, torch.Generator):
        return kept.get_state()
    if isinstance(kept, random.Random):
        return kept.getstate()
    if hasattr(kept, "bit_generator"):
        return kept.bit_generator.state
    return kept


def load(name: str, kept: Any, state: Any, origin: str) -> None:
    """`origin` says in an error where the state came from."""
    import torch

    try:
        if isinstance(kept, torch.nn.Module):
            check_shapes(live := state_of(kept), state)
            state.update({key: shard_like(value, live[key]) for key, value in state.items()})
            unwrap(kept).load_state_dict(state)
        elif isinstance(kept, torch.Tensor):
            check_shapes({"it": kept}, {"it": state})
            with torch.no_grad():
                kept.copy_(shard_like(state, kept))
        elif hasattr(kept, "load_state_dict"):
            kept.load_state_dict(state)
            _hide_next_iterator(kept)
            _shard_whole_moments(kept)
            match_strides(kept)
        elif isinstance(kept, torch.Generator):
            kept.set_state(state)
        elif isinstance(kept, random.Random):
            kept.setstate(state)
        elif hasattr(kept, "bit_generator"):
            kept.bit_generator.state = state
        elif hasattr(kept, "_metadata"):  # a model's `state_dict`, whose tensors may be its own
            check_shapes(kept, state)
            for key, value in state.items():
                if isinstance(kept[key], torch.Tensor):
                    kept[key].detach().copy_(value)
                else:
                    kept[key] = value
        else:
            kept.update(state)
    except ValueError as error:  # which is also what an optimizer raises for other parameters
        raise StateMismatchError(f"{origin} does not fit {name}: {error}") from None


def unwrap(kept: Any) -> Any:
    """A model without DDP and torch.compile around it, so that its keys do not depend on them."""
    import torch

    wrappers = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
    while isinstance(kept, torch.nn.Module):
        if isinstance(kept, wrappers):
            kept = kept.module
        elif "_orig_mod" in kept._modules:
            kept = kept._modules["_orig_mod"]
        else:
            break
    return kept


def _is_stateful(kept: Any) -> bool:
    return hasattr(kept, "state_dict") and hasattr(kept, "load_state_dict")


def _find_live_object(value: Any, seen: set[int]) -> Any:
    """Something in a container that must be restored in place, since others refer to it."""
    import torch

    if not isinstance(value, dict | list | tuple) or id(value) in seen:
        return None
    seen.add(id(value))
    for item in value.values() if isinstance(value, dict) else value:
        if _is_stateful(item) or isinstance(item, torch.nn.Parameter) or is_generator(item):
            return item
        if (inner := _find_live_object(item, seen)) is not None:
            return inner
    return None


def is_generator(kept: Any) -> bool:
    import torch

    numpy = sys.modules.get("numpy.random")
    return isinstance(kept, (torch.Generator, random.Random, numpy.Generator if numpy else ()))


def check_names(named: Mapping[str, Any], saved: Set[str], origin: str) -> None:
    """A script may add or drop an object. But a renamed model would go on with fresh weights."""
    import torch

    new, dropped = sorted(named.keys() - saved), sorted(saved - named.keys())
    has_new_model = any(isinstance(named[name], torch.nn.Module) for name in new)
    if new and dropped and (has_new_model or len(new) == len(named)):
        raise StateMismatchError(
            f"{origin} has {', '.join(dropped)}, where this script keeps {', '.join(new)}; give "
            "keep() the names that the state was saved under"
        )


def check_shapes(live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    import torch

    if key := min(live.keys() ^ saved.keys(), default=None):
        raise ValueError(f"{key} is {'new' if key in live else 'missing'} in this script")
    for key, tensor in live.items():
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor):
            now, then = list(tensor.shape), list(getattr(saved[key], "shape", ()))
            if now != then:
                raise ValueError(f"{key} had the shape {then}, and now has {now}")


def match_strides(optimizer: Any) -> None:
    """Saved tensors are contiguous, but a fused optimizer needs the layout of its parameters."""
    import torch

    if not isinstance(optimizer, torch.optim.Optimizer):
        return
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, torch.Tensor) and not parameter.is_contiguous():
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                    like = torch.empty_like(parameter, dtype=value.dtype, device=value.device)
                    state[key] = like.copy_(value)


def _shard_whole_moments(optimizer: Any) -> None:
    import torch

    if isinstance(optimizer, torch.optim.Optimizer):
        for parameter, state in optimizer.state.items():
            if getattr(parameter, "ndim", 0) and isinstance(state, dict):
                state.update({key: shard_like(value, parameter) for key, value in state.items()})


def _hide_next_iterator(loader: Any) -> None:
    """A StatefulDataLoader draws a seed when it rebuilds its iterator. That must not show."""
    if not hasattr(loader, "_get_iterator"):
        return

    def get_iterator() -> Any:
        del loader._get_iterator
        with generators.unchanged():
            return loader._get_iterator()

    loader._get_iterator = get_iterator
