"""The words for a slow rank and for a metric that is not finite, in logs, events and commands."""

from rankwise.protocol.progress import NotFinite
from rankwise.protocol.timings import SlowRank, SlowReason

_REASONS: dict[str, str] = {
    SlowReason.DATA_LOADER: "in its data loader",
    SlowReason.CPU_THROTTLING: "with its pod at its CPU limit",
    SlowReason.GPU_THROTTLING: "with its GPU throttled",
    SlowReason.GPU_HEAT: "with its GPU slowed by heat",
}


def describe_slow_rank(slow: SlowRank, speed: float | None = None, is_past: bool = False) -> str:
    """With `speed`, the share of its speed that the job has left, it also says what that costs."""
    who = f"rank {slow.rank} on {slow.node_name}" if slow.node_name else f"rank {slow.rank}"
    text = f"{who} {'was' if is_past else 'is'} {slow.factor:.1f} times slower than its peers"
    if slow.reason:
        text += f", {_REASONS.get(slow.reason, f'because of {slow.reason}')}"
    if speed is not None:
        text += f"; the job {'ran' if is_past else 'runs'} at {speed:.0%} of its speed"
    return text


def describe_not_finite(metric: NotFinite) -> str:
    when = "" if metric.step is None else f" at step {metric.step}"
    return f"{metric.name} became NaN or infinite on rank {metric.rank}{when}"
