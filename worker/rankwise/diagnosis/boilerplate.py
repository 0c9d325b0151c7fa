"""Drops the stock phrases from CUDA's and NCCL's errors, whose reason comes last."""

import re

_STOCK_PHRASES = re.compile(
    "|".join(
        [
            r"(?<=NCCL error) in: \S+(?=,)",  # the place in PyTorch's source
            r" \(run with NCCL_DEBUG=\w+ for details\)",
            r", NCCL version [\d.]+",
            r"(?<=ncclInternalError:) Internal check failed\.",
            r"(?<=ncclInvalidArgument:) Invalid value for an argument\.",
            r"(?<=ncclInvalidUsage:) This usually reflects invalid usage of NCCL library\.",
            r"(?<=ncclRemoteError:) A call failed possibly due to [^\n]*prematurely\.",
            r"(?<=ncclSystemError:) System call [^\n]*or device error\. ?",
            r"(?<=ncclUnhandledCudaError:) Call to CUDA function failed\.",
            r"\nLast error:",
            r"\[PG (ID )?\d+ [^\]\n]*\] Process group watchdog thread terminated with exception: ",
            r"\nSearch for `cudaError\w+' in [^\n]*",
            r"\nCUDA kernel errors might be asynchronously reported[^\n]*",
            r"\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\.?",
            r"\nCompile with `TORCH_USE_CUDA_DSA`[^\n]*",
            r"\nException raised from \S+ at (?s:.*)",  # a C++ stack
        ]
    )
)


def condense(error: str) -> str:
    """Drops the stock phrases, so that the reason survives being cut to a verdict's length."""
    return _STOCK_PHRASES.sub("", error)
