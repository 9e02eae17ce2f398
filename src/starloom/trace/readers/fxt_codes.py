"""StarPU's event codes, and where each release puts their parameters."""

from dataclasses import dataclass

from starloom.trace.readers.fxt_events import COUNT, Scan, Wanted
from starloom.trace.source import Source

WORKER = 0x5100
WORKER_READY = 0x5101
TASK_START = 0x5102
TASK_END = 0x5103
PUSHED = 0x5104
POPPED = 0x5105
DEPENDENCY = 0x5113
SUBMITTED = 0x511A
TASK_BUFFER = 0x511B
MODEL_NAME = 0x511C
DATA_NAME = 0x511D
MEMORY = 0x5122
TASK_NAME = 0x512B
TASK_LINE = 0x512F
COPY_START = 0x5133
COPY_END = 0x5134
EVENT = 0x513C
TASK_DETAILS = 0x513E
REGISTERED = 0x517C
FETCH_START = 0x517E
MPI_START = 0x5201
BARRIER = 0x5203
SEND = 0x5205
RECEIVE = 0x521B

_DEVICES = ("cpu", "cuda", "opencl")


@dataclass(frozen=True)
class Layout:
    name: str
    worker_kinds: dict[int, str]
    copy_kinds: tuple[str, ...]
    start_name: int | None  # 1.3 names a task in its start, and later releases in TASK_NAME
    no_codelet: int | None  # master also starts and ends internal jobs, and flags them here
    send: int  # the first of destination, tag, bytes and job
    receive_job: int
    home: int


_KINDS = dict(enumerate((*_DEVICES, "mic", "fpga", "mpi", "tcpip", "hip", "sycl"), 0x100))
_COPIES = ("fetch", "task prefetch", "prefetch", "idle fetch")

V13 = Layout(
    "1.3",
    dict(enumerate((*_DEVICES, "mic", "scc", "mpi"), 0x101)),
    ("fetch", "prefetch", "idle fetch"),
    start_name=5,
    no_codelet=None,
    send=0,
    receive_job=2,
    home=2,
)
V14 = Layout("1.4", _KINDS, _COPIES, None, no_codelet=None, send=1, receive_job=2, home=3)
MASTER = Layout("master", _KINDS, _COPIES, None, no_codelet=5, send=1, receive_job=3, home=3)


def detect(source: Source) -> Layout:
    """The file holds no version, so the shape of the first task start has to tell."""
    shapes: Wanted = {
        TASK_START: {"count": COUNT, "fifth": 4},
        BARRIER: {"count": COUNT},
        RECEIVE: {"count": COUNT},
    }
    layout = V14
    for batch in Scan(source, shapes).batches():
        start = batch[TASK_START]
        if len(start["count"]):
            return V14 if start["count"][0] <= 4 else V13 if start["fifth"][0] <= 1 else MASTER
        # A rank may run no task and still have messages.
        if (batch[BARRIER]["count"] == 4).any():
            layout = V13
        elif (batch[RECEIVE]["count"] == 6).any():
            layout = MASTER
    return layout
