"""The time and memory of any function's passes. Keywords that a function here does not know go to `fn`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.utils.benchmark import Measurement, Timer

    Timing = tuple[Timer, Measurement]

_WARM_UP_CALLS = 30
_GIGABYTE = 1000 << 20


@dataclass
class _Work:
    fn: Callable[..., Any]
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    amp: bool
    amp_dtype: torch.dtype
    grad: Tensor | None = None

    def forward(self) -> Any:
        """The first result, if there are several."""
        with torch.autocast("cuda" if torch.cuda.is_available() else "cpu", self.amp_dtype, self.amp):
            result = self.fn(*self.inputs, **self.keywords)
        return result[0] if isinstance(result, tuple) else result

    def backward(self, out: Any) -> None:
        if self.grad is None:
            self.grad = torch.randn_like(out)
        if self.grad.shape != out.shape:
            raise RuntimeError(f"grad has shape {list(self.grad.shape)}, expected {list(out.shape)} like fn's result")
        for value in (*self.inputs, *self.keywords.values()):
            if isinstance(value, Tensor):
                value.grad = None  # Adding to an earlier gradient is not part of the pass.
        out.backward(self.grad, retain_graph=True)

    def both(self) -> None:
        self.backward(self.forward())

    def time_forward(self, repeats: int, desc: str, verbose: bool) -> Timing:
        return _time(self.forward, repeats, f"{desc} forward", verbose)

    def time_backward(self, repeats: int, desc: str, verbose: bool) -> Timing:
        out = self.forward()
        return _time(lambda: self.backward(out), repeats, f"{desc} backward", verbose)

    def time_both(self, repeats: int, desc: str, verbose: bool) -> Timing:
        return _time(self.both, repeats, f"{desc} forward and backward", verbose)


def _time(call: Callable[[], object], repeats: int, label: str, verbose: bool) -> Timing:
    from torch.utils.benchmark import Timer  # slow to import

    timer = Timer("call()", globals={"call": call}, label=label.strip(), num_threads=torch.get_num_threads())
    measurement = timer.timeit(repeats)
    if verbose:
        print(measurement)
    return timer, measurement


def benchmark_forward(
    fn: Callable[..., Any],
    *inputs: Any,
    repeats: int = 10,
    desc: str = "",
    verbose: bool = True,
    amp: bool = False,
    amp_dtype: torch.dtype = torch.float16,
    **kwinputs: Any,
) -> Timing:
    """The timer and its measurement, whose `mean` is in seconds. `amp` runs `fn` under autocast."""
    return _Work(fn, inputs, kwinputs, amp, amp_dtype).time_forward(repeats, desc, verbose)


def benchmark_backward(
    fn: Callable[..., Any],
    *inputs: Any,
    grad: Tensor | None = None,
    repeats: int = 10,
    desc: str = "",
    verbose: bool = True,
    amp: bool = False,
    amp_dtype: torch.dtype = torch.float16,
    **kwinputs: Any,
) -> Timing:
    """The backward pass alone. `grad` is the gradient of the first result, and is random by default."""
    return _Work(fn, inputs, kwinputs, amp, amp_dtype, grad).time_backward(repeats, desc, verbose)


def benchmark_combined(
    fn: Callable[..., Any],
    *inputs: Any,
    grad: Tensor | None = None,
    repeats: int = 10,
    desc: str = "",
    verbose: bool = True,
    amp: bool = False,
    amp_dtype: torch.dtype = torch.float16,
    **kwinputs: Any,
) -> Timing:
    """Both passes together."""
    return _Work(fn, inputs, kwinputs, amp, amp_dtype, grad).time_both(repeats, desc, verbose)


def benchmark_fwd_bwd(
    fn: Callable[..., Any],
    *inputs: Any,
    grad: Tensor | None = None,
    repeats: int = 10,
    desc: str = "",
    verbose: bool = True,
    amp: bool = False,
    amp_dtype: torch.dtype = torch.float16,
    **kwinputs: Any,
) -> tuple[Timing, Timing]:
    """Each pass alone."""
    work = _Work(fn, inputs, kwinputs, amp, amp_dtype, grad)
    return work.time_forward(repeats, desc, verbose), work.time_backward(repeats, desc, verbose)


def benchmark_all(
    fn: Callable[..., Any],
    *inputs: Any,
    grad: Tensor | None = None,
    repeats: int = 10,
    desc: str = "",
    verbose: bool = True,
    amp: bool = False,
    amp_dtype: torch.dtype = torch.float16,
    **kwinputs: Any,
) -> tuple[Timing, Timing, Timing]:
    """Each pass alone, then both together."""
    work, options = _Work(fn, inputs, kwinputs, amp, amp_dtype, grad), (repeats, desc, verbose)
    return work.time_forward(*options), work.time_backward(*options), work.time_both(*options)


def pytorch_profiler(
    fn: Callable[..., Any],
    *inputs: Any,
    trace_filename: str | None = None,
    backward: bool = False,
    amp: bool = False,
    amp_dtype: torch.dtype = torch.float16,
    cpu: bool = False,
    verbose: bool = True,
    **kwinputs: Any,
) -> None:
    """Profiles one warm call on the GPU, and on the host too with `cpu` or with no GPU. The trace is for Chrome."""
    work = _Work(fn, inputs, kwinputs, amp, amp_dtype)
    call = work.both if backward else work.forward
    has_gpu, activity = torch.cuda.is_available(), torch.profiler.ProfilerActivity
    activities = [kind for kind, is_on in ((activity.CPU, cpu or not has_gpu), (activity.CUDA, has_gpu)) if is_on]
    for _ in range(_WARM_UP_CALLS):
        call()
    with torch.profiler.profile(activities=activities, record_shapes=True, with_stack=True) as profile:
        call()
    if verbose:
        print(profile.key_averages().table())
    if trace_filename is not None:
        profile.export_chrome_trace(str(trace_filename))


def benchmark_memory(
    fn: Callable[..., Any], *inputs: Any, desc: str = "", verbose: bool = True, **kwinputs: Any
) -> float:
    """The most GPU memory that torch holds during a call, in units of 1000 MiB."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    fn(*inputs, **kwinputs)
    torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() / _GIGABYTE
    if verbose:
        print(f"{desc} peak memory: {peak:.3f} GB".strip())
    return peak
