"""Turns an RVS configuration file into actions."""

from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from starloom.validate import document
from starloom.validate.document import Entries, place
from starloom.validate.errors import BadInput
from starloom.validate.gemm import Gemm
from starloom.validate.keys import DEFAULTS, KEYS, LISTS
from starloom.validate.plan import RVS_MODULES, TRAFFIC_MODULES, UNSUPPORTED_RVS_MODULES, Action
from starloom.validate.traffic.config import is_all_to_all, traffic_of

Values = dict[str, Any]

_DEFAULT_SIZE = 5760
_MEMORY_LOAD_BYTES = 256 << 20
_MAX_WARNINGS = 1000  # finding the nearest key takes a millisecond
_OPS_TYPES = {"sgemm": "float32", "dgemm": "float64", "hgemm": "float16"}
_DATA_TYPES = {
    "fp64_r": "float64",
    "fp32_r": "float32",
    "fp16_r": "float16",
    "bf16_r": "bfloat16",
    "i8_r": "int8",
    "fp8_r": "float8_e4m3fn",
    "fp8_e4m3_r": "float8_e4m3fn",
    "fp8_e5m2_r": "float8_e5m2",
}
_NAMES = {
    "ops_type": _OPS_TYPES,
    "data_type": _DATA_TYPES,
    "out_data_type": _DATA_TYPES | {"i32_r": "int32"},
    "compute_type": {
        "fp64_r": "float64",
        "fp32_r": "float32",
        "fp16_r": "float16",
        "xf32_r": "tf32",
        "i32_r": "int32",
    },
}
_ONLY_INPUT = {"float64": "float64", "float16": "float16", "tf32": "float32", "int32": "int8"}


def load(path: Path) -> tuple[list[Action], list[str]]:
    """The actions, and warnings."""
    root = document.read(path)
    top = document.entries(root) if isinstance(root, yaml.MappingNode) else {}
    if "actions" not in top:
        raise BadInput(f"{place(root)}: the file needs a list of `actions`")
    if len(top["actions"]) > 1:
        raise BadInput(f"{place(top['actions'][1][0])}: `actions` is given twice")
    [(key, listed)] = top["actions"]
    if not (isinstance(listed, yaml.SequenceNode) and listed.value):
        raise BadInput(f"{place(key)}: `actions` must be a list of one or more")
    warnings: list[str] = []
    return [_read_action(node, i, warnings) for i, node in enumerate(listed.value)], warnings


def _nearest(word: str, choices: Iterable[str]) -> str:
    return get_close_matches(word.lower()[:64], list(choices), n=1, cutoff=0)[0]


def _read_action(node: yaml.Node, position: int, warnings: list[str]) -> Action:
    where = place(node)
    entries = document.entries(node)
    if "module" not in entries:
        raise BadInput(f"{where}: the action has no `module`")
    module = _value(entries, "module", str.lower)
    name = _value(entries, "name", str) if "name" in entries else f"action_{position + 1}"
    if module not in (known := RVS_MODULES + UNSUPPORTED_RVS_MODULES):
        where = place(entries["module"][0][0])
        nearest = _nearest(module, known)
        raise BadInput(f"{where}: RVS has no module {module[:60]!r}. The nearest is {nearest!r}")
    if module not in RVS_MODULES:
        why = f"the module {module} is not supported; only {', '.join(RVS_MODULES)} are"
        return Action(name, module, where, why)

    keys = KEYS[module]
    unknown = tuple(key for key in entries if key not in keys)
    for key in unknown:
        at = place(entries[key][0][0])
        if len(warnings) == _MAX_WARNINGS:
            raise BadInput(f"{at}: the file has more than {_MAX_WARNINGS} unknown keys")
        hint = f"The nearest is {_nearest(key, keys)!r}"
        warnings.append(f"{at}: {module} has no key {key!r}, so it is ignored. {hint}")
    values = {key: _value(entries, key, keys[key]) for key in entries if key in keys}
    action = _common(Action(name, module, where, None, unknown), DEFAULTS[module] | values)
    if module in TRAFFIC_MODULES:
        return _with_traffic(action, values)
    target = "target_power" if module == "iet" else "target_stress"
    if target not in values:
        alike = get_close_matches(target, unknown, n=1)
        hint = f"; it has {alike[0]!r}" if alike else ""
        raise BadInput(f"{where}: the {module} action {name!r} needs `{target}`{hint}")
    if not (values.get("cp_workload", True) or values.get("bw_workload")):
        raise BadInput(f"{where}: `cp_workload` and `bw_workload` are both false: no load")
    types = {_NAMES[key].get(values[key]) for key in ("ops_type", "data_type") if key in values}
    if len(types) > 1:
        raise BadInput(f"{where}: `ops_type` and `data_type` name different types")
    return _with_gemm(action, values[target], DEFAULTS[module] | values)


def _value(entries: Entries, key: str, parse: Any) -> Any:
    values = []
    for name, node in entries[key]:
        where = place(name)
        is_list = isinstance(node, yaml.SequenceNode) and key in LISTS
        parts = node.value if is_list else [node]
        if not all(isinstance(part, yaml.ScalarNode) for part in parts):
            raise BadInput(f"{where}: `{key}` must be a single value")
        if not (text := " ".join(part.value for part in parts).strip()):
            raise BadInput(f"{where}: `{key}` has no value")
        try:
            values.append(parse(text))
        except ValueError as error:
            raise BadInput(f"{where}: `{key}` {error}, but is {text[:60]!r}") from None
        if values[-1] != values[0]:
            raise BadInput(f"{where}: `{key}` is given twice, with different values")
    return values[0]


def _common(action: Action, values: Values) -> Action:
    get = values.get
    injects = get("error_inject", False)
    return replace(
        action,
        tolerance=values["tolerance"],
        duration_ms=values["duration"],
        interval_ms=get("sample_interval" if action.module == "iet" else "log_interval", 1000),
        wait_ms=get("wait", 500),
        warm_calls=get("warm_calls", 1),
        count=get("count", 1),
        parallel=get("parallel", False),
        check_every_batch=get("self_check", False) or get("accuracy_check", False),
        inject_every=injects and max(get("error_freq", 0), 1),
        inject_count=injects and max(get("error_count", 0), 1),
        ids=get("device", ()),
        indexes=get("device_index", ()),
        pci_device=get("deviceid", 0),
    )


def _with_traffic(action: Action, values: Values) -> Action:
    if is_all_to_all(values):  # all pairs at once, and one pass whatever the duration
        action = replace(action, parallel=True, duration_ms=0)
    traffic = traffic_of(action.module, values, action.where)
    return replace(action, traffic=traffic, target=values.get("target_bandwidth", 0.0))


def _with_gemm(action: Action, target: float, values: Values) -> Action:
    get = values.get
    gemm = _gemm(action.module, values) if get("cp_workload", True) else None
    return replace(
        action,
        unsupported=_unsupported(gemm, values) if gemm else None,
        type=get("ops_type", get("data_type", "sgemm")) if gemm else None,
        gemm=gemm,
        copy_bytes=_MEMORY_LOAD_BYTES if get("bw_workload") else 0,
        target=target,
        max_violations=get("max_violations", 0),
        ramp_ms=values["ramp_interval"],
        hot_calls=values["hot_calls"],
        copy_matrix=get("copy_matrix", action.module != "iet"),
    )


def _gemm(module: str, values: Values) -> Gemm:
    get = values.get
    square = get("matrix_size", _DEFAULT_SIZE)
    sizes = [get(f"matrix_size_{letter}", 0) for letter in "abc"]
    m, n, k = [square] * 3 if module == "iet" and not all(sizes) else [s or square for s in sizes]

    named = {key: names.get(get(key, "")) for key, names in _NAMES.items()}
    input = named["ops_type"] or named["data_type"] or "float32"
    output, compute = named["out_data_type"] or input, named["compute_type"] or "float32"
    if compute == "float32":  # RVS's default, which files also give beside these types
        compute = {"float64": "float64", "int8": "int32"}.get(input, compute)
    if input == output == "int8":  # sums saturate it, and nothing would be left to verify
        output = "int32"

    def of_a_b_c(prefix: str) -> tuple[int, int, int]:
        a, b, c, d = (get(prefix + letter, 0) for letter in "abcd")
        return a, b, max(c, d)  # C is updated in place

    return Gemm(
        m,
        n,
        k,
        input,
        output,
        compute,
        transa=get("transa", False),
        transb=get("transb", True),
        alpha=get("alpha", 1.0),
        beta=get("beta", 1.0),
        batch=max(get("batch_size", 0), 1) if "gemm_mode" in values else 1,
        leading=of_a_b_c("ld"),
        strides=of_a_b_c("stride_"),
        init=get("matrix_init", "default"),
        rotating_bytes=get("rotating", 0) << 20,
    )


def _unsupported(gemm: Gemm, values: Values) -> str | None:
    for key, names in _NAMES.items():
        if key in values and values[key] not in names:
            return f"the {key} {values[key]} is not supported; only {', '.join(names)} are"
    if "scale_a" in values or "scale_b" in values:
        return "block scaling (scale_a, scale_b) is not supported"
    is_integer = {name.startswith("int") for name in (gemm.input, gemm.output, gemm.compute)}
    if len(is_integer) > 1 or _ONLY_INPUT.get(gemm.compute, gemm.input) != gemm.input:
        return f"{gemm.input} to {gemm.output} cannot be computed in {gemm.compute}"
    if gemm.input == "int8" and not (gemm.alpha.is_integer() and gemm.beta.is_integer()):
        return "int8 needs whole numbers for alpha and beta"
    return None
