"""Turns the values of a babel, mem, pebb or pbqt action into what it moves."""

from collections.abc import Callable
from typing import Any

from starloom.validate.errors import BadInput
from starloom.validate.traffic.plans import (
    MEMORY_TESTS,
    STREAM_KERNELS,
    Copies,
    Patterns,
    Stream,
    Traffic,
)

Values = dict[str, Any]

_USUAL_BLOCKS = tuple(1 << power for power in range(10, 30))  # 1 KiB to 512 MiB
_PROBE_BYTES = 1 << 20


def traffic_of(module: str, values: Values, where: str) -> Traffic:
    try:
        return _READERS[module](values)
    except ValueError as error:
        raise BadInput(f"{where}: {error}") from None


def is_all_to_all(values: Values) -> bool:
    return _uses_transferbench(values) and values.get("transferbench_test") == "alltoall"


def _uses_transferbench(values: Values) -> bool:
    return values.get("transfer_method") == "transferbench"


def _stream(values: Values) -> Stream:
    get = values.get
    test_type = get("test_type", 1)
    kernels = [name for name in STREAM_KERNELS if get(name)]
    # RVS would run nothing, and pass.
    kernels = kernels or [name for name in STREAM_KERNELS if name not in values]
    if test_type > 2:
        kernels = ["triad"]
    if not kernels:
        raise ValueError(f"{', '.join(STREAM_KERNELS)} are all false: no load")
    return Stream(
        get("array_size", 1 << 25),
        "float32" if test_type % 2 else "float64",
        tuple(kernels),
        get("num_iter", 100),
        get("data_init", "default"),
        get("sustained", False),
        get("mibibytes", False),
        get("o/p_csv", False),
    )


def _patterns(values: Values) -> Patterns:
    get = values.get
    tests = tuple(test for test in range(len(MEMORY_TESTS)) if test not in get("exclude", ()))
    if not tests:
        raise ValueError("`exclude` leaves no test")
    walks, stress_passes = (max(get(key, 1), 1) for key in ("num_passes", "num_iter"))
    return Patterns(
        get("mem_blocks", 256), tests, walks, stress_passes, get("mapped_memory", False)
    )


def _block_sizes(values: Values) -> tuple[int, ...]:
    sizes = values.get("block_size") or ()
    if _uses_transferbench(values):
        if not sizes:
            raise ValueError("`transfer_method: transferbench` needs a `block_size`")
        sizes = sizes[:1]
    return _in_words(sizes or _USUAL_BLOCKS)


def _in_words(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(size + -size % 4 for size in sizes))


def _host_copies(values: Values) -> Copies:
    get = values.get
    out, back = get("host_to_device", True), get("device_to_host", True)
    if not (out or back):
        raise ValueError("`host_to_device` and `device_to_host` are both false: no load")
    one_size = get("parallel") and get("b2b_block_size")
    return Copies(
        _in_words((one_size,)) if one_size else _block_sizes(values),
        out,
        back,
        passes=get("hot_calls") or 1,
        back_to_back=bool(one_size or get("b2b")),
        link_type=get("link_type"),
    )


def _peer_copies(values: Values) -> Copies:
    get = values.get
    timed, all_to_all = get("test_bandwidth", True), is_all_to_all(values)
    return Copies(
        _block_sizes(values) if timed else (_PROBE_BYTES,),
        back=get("bidirectional", False) and not all_to_all,
        passes=(timed and get("hot_calls")) or 1,
        back_to_back=get("b2b", False),
        timed=timed,
        peer_ids=get("peers", ()),
        peer_pci_device=get("peer_deviceid", 0),
        first_devices=get("a2a_num_gpus", 0) if all_to_all else 0,
        only_direct=all_to_all and get("a2a_direct", True),
        to_itself="also" if all_to_all and get("a2a_local") else "never",
    )


_READERS: dict[str, Callable[[Values], Traffic]] = {
    "babel": _stream,
    "mem": _patterns,
    "pebb": _host_copies,
    "pbqt": _peer_copies,
}
