"""The keys of RVS's actions, and how their values are read. A bad value raises ValueError."""

import math
from collections.abc import Callable
from typing import Any

from starloom.validate.traffic.plans import MEMORY_TESTS, STREAM_KERNELS

LISTS = ("device", "device_index", "peers", "block_size", "exclude")
MAX_SIZE = 2**31 - 1  # the most that every BLAS takes
_MAX_COUNT = 2**53
_MAX_BLOCK_SIZES = 256

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _real(text: str) -> float:
    try:
        value = float(int(text, 16) if text.lower().startswith("0x") else text)
    except (ValueError, OverflowError):
        raise ValueError("must be a number") from None
    if not math.isfinite(value):
        raise ValueError("must be a finite number")
    return value


def _amount(text: str) -> float:
    if (value := _real(text)) < 0:
        raise ValueError("must not be negative")
    return value


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        value = _amount(text)
        if not (value.is_integer() and low <= value <= high):
            raise ValueError(f"must be a whole number from {low} to {high}")
        return int(value)

    return parse


_count = _whole(0, _MAX_COUNT)
_size = _whole(1, MAX_SIZE)
_size_or_0 = _whole(0, MAX_SIZE)


def _fraction(text: str) -> float:
    if (value := _amount(text)) > 1:
        raise ValueError("must be a fraction from 0 to 1, such as 0.05")
    return value


def _alpha(text: str) -> float:
    if not 1e-6 <= abs(value := _real(text)) <= 1e6:  # at 0 a BLAS skips the product
        raise ValueError("must have a magnitude from 1e-6 to 1e6")
    return value


def _beta(text: str) -> float:
    if abs(value := _real(text)) > 1e6:
        raise ValueError("must have a magnitude of at most 1e6")
    return value


def flag(text: str) -> bool:
    if text.lower() not in _FLAGS and text not in ("0", "1"):
        raise ValueError("must be true or false")
    return _FLAGS.get(text.lower(), text == "1")


def _transposed(text: str) -> bool:
    return flag(text) if text.lower() in _FLAGS else _real(text) != 0


def numbers(text: str) -> tuple[int, ...]:
    """A list of device numbers, which is empty for `all`."""
    words = text.replace(",", " ").split()
    if [word.lower() for word in words] == ["all"]:
        return ()
    if not words or not all(word.isascii() and word.isdigit() and len(word) < 19 for word in words):
        raise ValueError("must be `all` or a list of numbers")
    return tuple(map(int, words))


def _block_sizes(text: str) -> tuple[int, ...]:
    sizes = numbers(text)
    if not all(0 < size <= _MAX_COUNT for size in sizes) or len(sizes) > _MAX_BLOCK_SIZES:
        raise ValueError(f"must be `all`, or up to {_MAX_BLOCK_SIZES} numbers of bytes above 0")
    return sizes


def _tests(text: str) -> tuple[int, ...]:
    if text.lower() == "all" or max(tests := numbers(text)) >= len(MEMORY_TESTS):
        raise ValueError(f"must be a list of tests from 0 to {len(MEMORY_TESTS) - 1}")
    return tests


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return text.lower()

    return parse


_COMMON: dict[str, Callable[[str], Any]] = {
    "name": str,
    "module": str.lower,
    "device": numbers,
    "device_index": numbers,
    "deviceid": _count,
    "parallel": flag,
    **dict.fromkeys(("count", "wait", "duration", "log_interval"), _count),
    "error_inject": flag,
    **dict.fromkeys(("error_freq", "error_count"), _count),
}
_GEMM: dict[str, Callable[[str], Any]] = {
    **_COMMON,
    "tolerance": _fraction,
    **dict.fromkeys(("max_violations", "hot_calls", "rotating", "ramp_interval"), _count),
    "matrix_size": _size,
    **dict.fromkeys(("matrix_size_a", "matrix_size_b", "matrix_size_c"), _size),
    **dict.fromkeys(("ops_type", "data_type", "out_data_type", "compute_type"), str.lower),
    **dict.fromkeys(("blas_source", "scale_a", "scale_b"), str.lower),
    **dict.fromkeys(("transa", "transb"), _transposed),
    "alpha": _alpha,
    "beta": _beta,
    **dict.fromkeys(("lda", "ldb", "ldc", "ldd", "batch_size"), _size_or_0),
    **dict.fromkeys(("stride_a", "stride_b", "stride_c", "stride_d"), _count),
    "matrix_init": _one_of("default", "trig", "rand", "hiprand"),
    "gemm_mode": _one_of("strided_batched", "batched"),
    **dict.fromkeys(("self_check", "accuracy_check"), flag),
}
_STRESS = {**_GEMM, "target_stress": _amount, "copy_matrix": flag, "warm_calls": _count}
_BANDWIDTH = {**_COMMON, "target_bandwidth": _amount, "tolerance": _fraction, "self_check": flag}
_COPIES: dict[str, Callable[[str], Any]] = {
    **_BANDWIDTH,
    "block_size": _block_sizes,
    "b2b": flag,
    "transfer_method": _one_of("native", "transferbench"),
    "executor": _one_of("gfx", "dma"),
    **dict.fromkeys(("b2b_block_size", "link_type", "hot_calls", "warm_calls"), _count),
    **dict.fromkeys(("subexecutor", "gfx_unroll"), _count),
}

KEYS: dict[str, dict[str, Callable[[str], Any]]] = {
    "perf": _STRESS,
    "gst": _STRESS,
    "iet": {
        **_GEMM,
        "target_power": _amount,
        **dict.fromkeys(("matrix_size_a", "matrix_size_b", "matrix_size_c"), _size_or_0),
        **dict.fromkeys(("sample_interval", "wg_count"), _count),
        **dict.fromkeys(("cp_workload", "bw_workload", "nt_loads", "targetpower_met"), flag),
    },
    "babel": {
        **_BANDWIDTH,
        **dict.fromkeys(("array_size", "num_iter"), _whole(1, _MAX_COUNT)),
        "test_type": _whole(1, 4),
        **dict.fromkeys((*STREAM_KERNELS, "sustained", "mibibytes", "o/p_csv"), flag),
        "data_init": _one_of("default", "gpu_norm_dist", "cpu_norm_dist", "zero_init"),
        "nontemporal": _one_of("none", "all", "read", "write"),
        **dict.fromkeys(("dwords_per_lane", "chunks_per_block", "tb_size"), _count),
    },
    "mem": {
        **_COMMON,
        **dict.fromkeys(("mem_blocks", "num_passes", "num_iter", "thrds_per_blk"), _count),
        **dict.fromkeys(("mapped_memory", "stress"), flag),
        "exclude": _tests,
    },
    "pebb": {
        **_COPIES,
        **dict.fromkeys(("host_to_device", "device_to_host"), flag),
        **dict.fromkeys(("source_memory", "destination_memory"), _one_of("cpu", "gpu", "null")),
    },
    "pbqt": {
        **_COPIES,
        "peers": numbers,
        **dict.fromkeys(("peer_deviceid", "a2a_num_gpus"), _count),
        **dict.fromkeys(("test_bandwidth", "bidirectional"), flag),
        "transferbench_test": _one_of("p2p", "alltoall"),
        "a2a_mode": _whole(0, 2),
        **dict.fromkeys(("a2a_direct", "a2a_local", "use_remote_read"), flag),
    },
}

DEFAULTS: dict[str, dict[str, Any]] = {
    "perf": {"hot_calls": 0, "tolerance": 0.1, "duration": 0, "ramp_interval": 0},
    "gst": {"hot_calls": 1, "tolerance": 0.05, "duration": 0, "ramp_interval": 0},
    "iet": {"hot_calls": 1, "tolerance": 0.0, "duration": 10000, "ramp_interval": 5000},
    **{module: {"tolerance": 0.05, "duration": 0} for module in ("babel", "mem")},
    **{module: {"tolerance": 0.05, "duration": 10000} for module in ("pebb", "pbqt")},
}
