"""Wraps the places in PyTorch where a rank waits. The wrappers are there only in a timed step."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rankwise.splits.step import LOADER, PEERS, TimedStep

# Methods of ProcessGroup, not all of which are in each version. On NCCL, a call that is not
# asynchronous holds up the stream by itself, with no `wait`.
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "monitored_barrier"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced", "gather", "gather_single", "scatter"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single", "_end_coalescing"),
)
_POINT_TO_POINT = ("send", "recv", "recv_anysource")

# It is given the step and the call's arguments, and returns whether it has begun a wait.
_Before = Callable[[TimedStep, tuple[Any, ...]], bool]


class Hooks:
    """Passes PyTorch's waits on to `step`, from `install` until `remove`."""

    def __init__(self) -> None:
        self.step: TimedStep | None = None
        self._installed: list[tuple[Any, str, Any, Any]] = []  # owner, name, original and wrapper
        self._wrappers: dict[tuple[Any, str], tuple[Any, Any]] = {}  # the last two, for reuse
        self._begin, self._end = _uncompiled(self._call_before), _uncompiled(self._end_wait)

    def install(self, step: TimedStep) -> None:
        self.step = step
        for owner, name, before in self._places():
            if (original := vars(owner).get(name)) is None:
                continue
            known, wrapper = self._wrappers.get((owner, name), (None, None))
            if known is not original:
                wrapper = self._wrap(getattr(owner, name), before)
                self._wrappers[owner, name] = original, wrapper
            self._installed.append((owner, name, original, wrapper))
            setattr(owner, name, wrapper)

    def remove(self) -> None:
        self.step, installed, self._installed = None, self._installed, []
        for owner, name, original, wrapper in installed:
            if vars(owner).get(name) is wrapper:  # or the script has put its own there since
                setattr(owner, name, original)

    def _places(self) -> Iterator[tuple[Any, str, _Before]]:
        torch = sys.modules["torch"]
        distributed = torch.distributed
        yield torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _before_batch
        yield torch.autograd, "_engine_run_backward", self._before_backward
        yield torch.cuda.Stream, "wait_event", _before_stream_wait
        yield distributed.Work, "wait", _before_wait
        yield distributed.Reducer, "prepare_for_backward", _note_ddp
        yield distributed, "_broadcast_coalesced", _before_collective  # DDP's buffers
        for name in _COLLECTIVES:
            yield distributed.ProcessGroup, name, _before_collective
        for name in _POINT_TO_POINT:
            yield distributed.ProcessGroup, name, _before_point_to_point

    def _wrap(self, real: Callable[..., Any], before: _Before) -> Callable[..., Any]:
        is_compiling = sys.modules["torch.compiler"].is_dynamo_compiling
        begin, end = self._begin, self._end

        def timed(*args: Any, **options: Any) -> Any:
            if is_compiling():
                return real(*args, **options)
            step = begin(before, args)
            try:
                return real(*args, **options)
            except BaseException as error:
                # Leaves this frame out of the traceback.
                BaseException.with_traceback(
                    error, error.__traceback__ and error.__traceback__.tb_next
                )
                raise
            finally:
                if step:
                    end(step)

        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.eval_frame.skip_code(timed.__code__)
        return functools.wraps(real)(timed)

    def _call_before(self, before: _Before, args: tuple[Any, ...]) -> TimedStep | None:
        """Returns the step, if a wait has begun in it."""
        if not (step := self.step):
            return None
        with _voiding_on_error(step):
            if step.is_void:
                self.remove()  # the step may never end, as after the last one of a training
            elif before(step, args):
                return step
        return None

    def _end_wait(self, step: TimedStep) -> None:
        with _voiding_on_error(step):
            step.end()

    def _before_backward(self, step: TimedStep, args: tuple[Any, ...]) -> bool:
        """DDP and FSDP wait for the gradients in callbacks that autograd runs after the graph.

        This puts one callback of ours before theirs, and one after.
        """
        torch = sys.modules["torch"]
        compiled = sys.modules.get("torch._dynamo.compiled_autograd")
        step.is_void |= bool(compiled and compiled.compiled_autograd_enabled)
        roots = (getattr(output, "grad_fn", None) for output in args[0])
        if step.is_void or torch.compiler.is_compiling() or not (root := next(roots, None)):
            return False
        queue = torch.autograd.Variable._execution_engine.queue_callback

        def after_graph() -> None:
            if current := self._begin(_before_wait, ()):
                queue(functools.partial(self._end, current))

        def at_root(_: object) -> None:
            queue(after_graph)

        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.eval_frame.skip_code(after_graph.__code__)
            dynamo.eval_frame.skip_code(at_root.__code__)
        if "rankwise" not in root.metadata:  # a graph that is retained has the hook already
            root.metadata["rankwise"] = True
            root.register_prehook(at_root)
        return False


def _before_batch(step: TimedStep, args: tuple[Any, ...]) -> bool:
    return step.begin(LOADER)


def _before_wait(step: TimedStep, args: tuple[Any, ...]) -> bool:
    return step.begin(PEERS)


def _before_collective(step: TimedStep, args: tuple[Any, ...]) -> bool:
    step.seen_groups.add(args[0].group_name)
    stream, cuda = step.clock.stream, sys.modules["torch.cuda"]
    if stream is not None and step.is_own_thread and cuda.current_stream(stream.device) != stream:
        step.has_side_collective = True  # the wait comes when the two streams are joined
        return False
    return step.begin(PEERS)


def _before_point_to_point(step: TimedStep, args: tuple[Any, ...]) -> bool:
    step.stages.add(args[0].rank())
    return _before_collective(step, args)


def _before_stream_wait(step: TimedStep, args: tuple[Any, ...]) -> bool:
    """FSDP communicates on streams of its own. A script's other streams copy or compute."""
    if args[0] != step.clock.stream or not _caller().f_globals["__name__"].startswith(
        "torch.distributed."
    ):
        return False
    step.has_joined_side_stream = True
    return step.begin(PEERS)


def _note_ddp(step: TimedStep, args: tuple[Any, ...]) -> bool:
    """DDP calls its collectives from C++, and only the module knows on which group."""
    step.seen_groups.add(_caller().f_locals["self"].process_group.group_name)
    return False


def _caller() -> Any:
    """The frame that has called the wrapper, other than through `Stream.wait_stream`."""
    frame: Any = sys._getframe()
    while frame.f_globals["__name__"].startswith((__name__, "torch._dynamo", "torch.cuda.")):
        frame = frame.f_back
    return frame


def _uncompiled(function: Callable[..., Any]) -> Any:
    """Keeps torch.compile out of a function that is called from within a compiled one."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo.disable(function) if dynamo else function


@contextlib.contextmanager
def _voiding_on_error(step: TimedStep) -> Iterator[None]:
    try:
        yield
    except Exception:
        step.is_void = True
