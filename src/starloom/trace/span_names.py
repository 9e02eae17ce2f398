"""What a span's name or category says that a program was doing."""

import re
from collections.abc import Iterable

OPERATORS = ("cpu_op", "Operator", "xla_op")  # the categories of a framework's own computing
PYTHON = "python_function"
LAUNCHES = r"\w+_(runtime|driver)|Runtime"  # the categories of calls to a device
FILLS = "(gpu_)?memset"

_COLLECTIVES = (
    r"all[-_ ]?(reduce|gather)|reduce[-_ ]?scatter|all[-_ ]?(to|2)[-_ ]?all|collective[-_]permute"
    r"|send[-_]?recv"
)
_MPI_CALLS = (
    rf"i?(neighbor_)?({_COLLECTIVES}|barrier|bcast|reduce|gather|scatter|(ex)?scan)(v|w|_block)?"
    r"|i?[brs]?send|i?m?(recv|probe)|sendrecv_replace|(wait|test)(all|any|some)?|start(all)?"
    r"|r?(put|get|(get_)?accumulate)|(win|comm|cart|file)_\w+|init(_thread)?|finalize"
)
# Fortran's tracers write lower case, and SimGrid's replays `action_`. So may any program, though.
_MPI = (
    rf"(?-i:P?MPI_[A-Z]\w*)(\(.*\))?|p?mpi_({_MPI_CALLS})(_f08)?_{{0,2}}"
    rf"|action_({_COLLECTIVES}|i?send|i?recv|wait(all)?|barrier|bcast|reduce|gather|scatter)v?"
    r"|smpi_replay_run_(init|finalize)"
)
_COLLECTIVE_KERNEL = re.compile(
    rf"(?i:(?<![a-z])({_COLLECTIVES}|([nrh]|ms|one|x)ccl|(nv|roc)_?shmem|deep_ep::))"
    r"|All(Reduce|Gather|[Tt]oAll)|ReduceScatter|cross_device_reduce|userbuffers_"
)
_LOCKS = r"_?(thread\.)?r?lock|(_multiprocessing\.)?SemLock"
# A Python function is followed by " @" and its module. A pattern that ends in $ allows none.
_ACTIVITIES = {
    "data_loader": (
        r"enumerate\(Data(Loader|Pipe)\).*|(\w+\.)?(__next__|__iter__|_next_data) @dataloader"
        r"|IteratorGetNext.*|\W*(\[.*\]\.?)?(data[-_ ]?load(er|ing)?|\w*dataloader_next"
        r"|(load|get|next|fetch|read)[-_ ]?(next[-_ ])?(data|batch))\W*"
    ),
    "communication": (
        rf"(?!P?MPI_File)({_MPI})$|(gloo|mpi|ucc|ccl):\w+.*|oneccl_bindings\w*::.*"
        r"|(mpi4py\.MPI\.)?((Intra|Inter|Cart)?comm\.\w+|Request\.wait\w*)$"
        rf"|(({_COLLECTIVES})v?(-start|-done)?(\.\d+)?|barrier|bcast|send|recv|receive)$"
    ),
    "synchronisation": (
        r"(cuda|cu|hip|ze|ur|mtia)\w*Synchronize\w*|synchronize(Stream|Device|Event)?"
        r"|aten::(item|_local_scalar_dense|is_nonzero|nonzero)|[\w.]*block_?until_?ready"
    ),
    "copy": r"(cuda|cu|hip)Memcpy\w*",
    "allocation": (
        r"(cuda|hip)(Malloc|Free|Host(Alloc|Malloc|Free|Register|Unregister))\w*"
        r"|cuMem(Alloc|Free|Create|Map|Unmap|Release|SetAccess|HostAlloc)\w*|empty_cache"
    ),
    "compilation": (
        r".*\(dynamo_timed\)|_compile\.\S+|(entire_frame|backend|inductor)_compile"
        r"|(backend_compile\w*|compile_or_get_cached|lower_sharding_computation|_cached_compilation)"
        r"|(trace_to_jaxpr\w*|cache_miss @pjit)|\w*(Xla|PjRt|Cpu|Gpu)\w*::Compile\w*"
        r"|(cu|hip)(Module|Library)Load\w*|nvrtcCompile\w*|(jit[-_ ])?compil(e|ation|ing)$"
    ),
    "io": (
        r"P?MPI_File\w+|torch\.(save|load)|(save|load) @(serialization|_?npyio\w*)"
        r"|(_?io|posix)\.(\w+\.)?(open|p?read\w*|p?write\w*|flush|fsync|close)"
        r"|\W*((save|write|load)[-_ ]?(checkpoint|ckpt|model)|checkpoint[-_ ](save|write))\W*"
        r"|\W*checkpoint\W*$"
    ),
    "garbage_collection": r"Python GC|gc\.collect|garbage[-_ ]collect(ion|or)?",
    "sleep": r"(time\.)?u?sleep(ing)?$|action_sleep",
    "blocked": (
        rf"({_LOCKS})\.(acquire\w*|__enter__)|acquire$|posix\.wait\w*|(select\.)?(e?poll\.poll|select)$"
        r"|(\w+\.)?(wait|join|get|result) @(threading|queues?|_base|pool|process|connection)"
        r"|(\w+\.)?(_?recv\w*) @connection|_queue\.SimpleQueue\.get|(\S*Work\.)?wait$"
        r"|(waiting|idle|blocked|suspend(ed)?)$"
    ),
}
_PATTERNS = {kind: re.compile(rf"(?is)({text})( @.*)?") for kind, text in _ACTIVITIES.items()}
_SPELLINGS = [
    re.compile(pattern)
    for pattern in (
        r"(?P<call>\S+) \((.*[/\\])?(?P<module>[^/\\]*)\.py:\d+\)",  # VizTracer
        r"(.*[/\\])?(?P<module>[^/\\]*)\.py\(\d+\): (?P<call>\S+)",  # PyTorch
        r"<built-in (function|method) (?P<call>\w+)( of (?P<owner>[\w.]+) object.*)?>",
        r"\$(?P<module>\S*)\.py:\d+ (?P<call>\S+)",  # JAX
        r"\$(<unknown>|(?P<owner>\S+)) (?P<call>\S+)",
    )
]
_LONGEST = 400


def activity(name: str) -> str | None:
    """The cause of waiting that a span of this name on the host stands for, if any."""
    name = name[:_LONGEST]
    if found := next(filter(None, (spelling.fullmatch(name) for spelling in _SPELLINGS)), None):
        parts = found.groupdict()
        name = ".".join(filter(None, (parts.get("owner"), parts["call"])))
        name += f" @{parts['module']}" if "module" in parts else ""
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.fullmatch(name)), None)


def any_is_mpi(names: Iterable[str]) -> bool:
    return any(re.fullmatch(_MPI, name, re.IGNORECASE) for name in names)


def is_collective_kernel(name: str) -> bool:
    """Only the function's own name counts. Fused kernels are named after their neighbours too."""
    function = re.split(r"<|\((?!anonymous)", name[:_LONGEST], maxsplit=1)[0]
    return not function.startswith("triton_") and bool(_COLLECTIVE_KERNEL.search(function))


def is_rooted(name: str) -> bool:
    """Whether the ranks of this call may leave it at different times."""
    return bool(
        re.search(r"(?i)b(road)?cast|scan|(?<!all)(?<!all[-_])(reduce|gather)|scatter", name)
    )


def is_exchange(name: str) -> bool:
    """Whether all sides make this same call, unlike a send and its receive."""
    return bool(re.search(r"(?i)send_?recv", name))


def is_point_to_point(name: str) -> bool:
    return bool(re.search(r"(?i)send|recv|receive|wait|probe|test", name))
