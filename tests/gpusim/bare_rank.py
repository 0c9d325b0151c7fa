"""A rank that calls the stand-in directly, so that it starts at once and adds no waits of its own.

It evaluates each line of its input, and answers with a line of JSON. NCCL's calls give its result.
"""

import ctypes
import json
import os
import sys
import time
from ctypes import byref, c_size_t, c_void_p

INT32, SUM = 2, 0
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class UniqueId(ctypes.Structure):
    _fields_ = [("text", ctypes.c_char * 128)]


library = ctypes.CDLL(None)
library.ncclGetLastError.restype = ctypes.c_char_p
comm = c_void_p()
data = (ctypes.c_int32 * 2**18)(RANK + 1)


def init(gpu=RANK):
    library.cudaSetDevice(gpu)
    return library.ncclCommInitRank(byref(comm), WORLD_SIZE, UniqueId(b"test"), RANK)


def split(color):
    return library.ncclCommSplit(comm, color, RANK, byref(c_void_p()), None)


def new_stream():
    stream = c_void_p()
    library.cudaStreamCreate(byref(stream))
    return stream


def all_reduce(count=1, stream=None):
    return library.ncclAllReduce(data, data, c_size_t(count), INT32, SUM, comm, stream)


def send(peer):
    return library.ncclSend(data, c_size_t(1), INT32, peer, comm, None)


def receive(peer):
    return library.ncclRecv(data, c_size_t(1), INT32, peer, comm, None)


def multiply():
    handle = c_void_p()
    library.cublasCreate_v2(byref(handle))
    return library.cublasSgemm_v2(handle)


def synchronize():
    return library.cudaDeviceSynchronize()


def milliseconds(call):
    """How long it takes until the GPU has done what `call` asks."""
    start = time.monotonic()
    call()
    synchronize()
    return (time.monotonic() - start) * 1000


def finalize():
    return library.ncclCommFinalize(comm)


def destroy():
    return library.ncclCommDestroy(comm)


def abort():
    return library.ncclCommAbort(comm)


def async_error():
    error = ctypes.c_int()
    library.ncclCommGetAsyncError(comm, byref(error))
    return error.value


def last_error():
    return library.ncclGetLastError(None).decode()


for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
