"""Writes the source of a kernel. Nothing of the user's program gets into it but its structure.

Values are kept as bits, since one array may be read under several types, and the compiler drops the
conversions. The words of a launch are a header, five for each axis, and then what the steps name.
"""

from collections.abc import Iterator

from starloom.devices.kernels import operations
from starloom.devices.kernels.description import (
    GROUP,
    Code,
    Description,
    Step,
    Target,
    Unsupported,
)
from starloom.devices.kernels.operations import C_TYPES, Operation

NAME = "fused"

_FIRST_ALARM, _BOXES, _BOX_SIZE, _TEAM_BITS, _GAP_BITS, _AXES = range(6)
_LENGTH, _ALONG, _SIDE = 0, 1, 3  # each of the last two is followed by its reciprocal
_SHARED_BYTES = 32 << 10  # the least that OpenCL promises
_BITS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "u128"}
# If one of these inputs is infinite or NaN, then so is the result.
_SPREADING = {"add": 2, "subtract": 2, "multiply": 2, "divide": 1, "square": 1, "sqrt": 1}

_LANGUAGES = {
    "cuda": """
typedef long long i64;
typedef unsigned long long u64;
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__
#define GROUP blockIdx.x
#define THREAD threadIdx.x
#define as_float __uint_as_float
#define as_uint __float_as_uint
#define as_double(x) __longlong_as_double((i64)(x))
#define as_ulong(x) (u64)__double_as_longlong(x)
""",
    "opencl": """
#pragma OPENCL FP_CONTRACT OFF
typedef long i64;
typedef unsigned long u64;
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED __local
#define GROUP get_group_id(0)
#define THREAD (u32)get_local_id(0)
""",
}
_BARRIERS = {"cuda": "__syncthreads();", "opencl": "barrier(CLK_LOCAL_MEM_FENCE);"}
_COMMON = """
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef float f32;
typedef struct { u64 low, high; } u128;
typedef struct { f32 re, im; } c64;
FUNCTION u128 make_u128(u64 low, u64 high) { u128 r = {low, high}; return r; }
FUNCTION c64 make_c64(f32 re, f32 im) { c64 r = {re, im}; return r; }
FUNCTION c64 as_c64(u64 x) { return make_c64(as_float((u32)x), as_float((u32)(x >> 32))); }
FUNCTION u64 of_c64(c64 x) { return as_uint(x.re) | (u64)as_uint(x.im) << 32; }
FUNCTION u32 quotient(u32 n, u64 reciprocal) {
    return (n + (u32)((u64)n * (u32)reciprocal >> 32)) >> (u32)(reciprocal >> 32);
}
FUNCTION void set_flags(GLOBAL char* flags, u32 errors) {
    if (errors & 1) flags[0] = 1;
    if (errors & 2) flags[1] = 1;
    if (errors & 8) flags[3] = 1;
}
"""
_DOUBLES = """
typedef double f64;
typedef struct { f64 re, im; } c128;
FUNCTION c128 make_c128(f64 re, f64 im) { c128 r = {re, im}; return r; }
FUNCTION c128 as_c128(u128 x) { return make_c128(as_double(x.low), as_double(x.high)); }
FUNCTION u128 of_c128(c128 x) { return make_u128(as_ulong(x.re), as_ulong(x.im)); }
"""
_FROM_BITS = {"?": "({} != 0)", "f": "as_float({})", "d": "as_double({})"}
_FROM_BITS |= {"F": "as_c64({})", "D": "as_c128({})"}
_TO_BITS = {"f": "as_uint({})", "d": "as_ulong({})", "F": "of_c64({})", "D": "of_c128({})"}
_ODD_FLOAT32, _ODD_FLOAT64 = "!(~(u32)({}) & 0x7f800000)", "!(~(u32)({} >> 32) & 0x7ff00000)"
_IS_ODD = {  # infinite or NaN
    "f": _ODD_FLOAT32.format("{0}"),
    "d": _ODD_FLOAT64.format("{0}"),
    "F": f"{_ODD_FLOAT32.format('{0}')} | {_ODD_FLOAT32.format('{0} >> 32')}",
    "D": f"{_ODD_FLOAT64.format('{0}.low')} | {_ODD_FLOAT64.format('{0}.high')}",
}


def generate(description: Description, target: Target) -> str:
    """Raises Unsupported."""
    return _Writer(description, target).source()


class _Writer:
    def __init__(self, description: Description, target: Target) -> None:
        self._description, self._target = description, target
        self._steps = dict(enumerate(description.steps))
        self._axes = range(description.ndim)
        self._is_cuda = target.language == "cuda"
        self._barrier = _BARRIERS[target.language]
        self._functions: dict[Operation, str] = {}
        warning = (number for number, step in self._steps.items() if step.warns)
        self._alarms = {number: alarm for alarm, number in enumerate(warning)}
        words = description.pointers + 1 + (description.words if self._is_cuda else 1)
        if 8 * words > target.parameter_bytes:
            raise Unsupported("a kernel with so many arrays and scalars")
        if any(step.size not in _BITS for step in description.steps):
            raise Unsupported("such large elements")

    def source(self) -> str:
        description = self._description
        body = [*self._constants(), *(self._in_teams() if description.has_teams else self._flat())]
        parts = [_LANGUAGES[self._target.language], _COMMON]
        if self._target.has_float64:
            parts += ["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] * (not self._is_cuda)
            parts.append(_DOUBLES)
        parts.append(f"typedef {'u64' if description.is_wide else 'u32'} position;")
        for operation, name in self._functions.items():
            parts += _definitions(operation, name)
        return "\n".join([*parts, self._heading(), *_indented(body), "}", ""])

    def _heading(self) -> str:
        pointers, words = self._description.pointers + 1, self._description.words
        if self._is_cuda:
            return (
                f"struct Launch {{ char* p[{pointers}]; i64 w[{words}]; }};\n"
                f'extern "C" __global__ void __launch_bounds__({GROUP}) {NAME}(const Launch l) {{'
            )
        buffers = "".join(f"GLOBAL char* p{i}, " for i in range(pointers))
        return (
            f"__kernel __attribute__((reqd_work_group_size({GROUP}, 1, 1)))\n"
            f"void {NAME}({buffers}GLOBAL const i64* restrict w) {{"
        )

    def _word(self, index: int) -> str:
        return f"l.w[{index}]" if self._is_cuda else f"w[{self._description.pointers + 1 + index}]"

    def _axis(self, axis: int, field: int) -> str:
        return self._word(_AXES + 5 * axis + field)

    def _pointer(self, index: int) -> str:
        return f"l.p[{index}]" if self._is_cuda else f"p{index} + w[{index}]"

    def _at(self, step: Step, offset: str, qualifier: str = "") -> str:
        """The element at that many bytes from the step's pointer."""
        bits = "u64" if qualifier and step.size == 16 else _BITS[step.size]
        start = f"((GLOBAL {qualifier}{bits}*)({self._pointer(step.pointer)} + {offset}))"
        return f"*{start}" if bits == _BITS[step.size] else f"make_u128({start}[0], {start}[1])"

    def _offset(self, step: Step, indices: str = "i") -> str:
        terms = []
        for d in self._axes if step.word >= 0 else ():
            index = f"{indices}{d}"
            if step.code == Code.LOAD and step.extra >= 0:
                shift = f"(position){self._word(step.extra + d)}"
                length = f"(position){self._axis(d, _LENGTH)}"
                index = f"({index} - {shift} + ({index} < {shift} ? {length} : 0))"
            terms.append(f"(i64){index} * {self._word(step.word + d)}")
        return f"({' + '.join(terms) or 0})"

    def _split(self, number: str, field: int, into: str) -> Iterator[str]:
        """A position in C's order as one index for each axis."""
        yield f"position {into}0 = {number};"
        for d in self._axes[:0:-1]:
            length = f"(position){self._axis(d, field)}"
            quotient = f"quotient({into}0, {self._axis(d, field + 1)})"
            yield f"position {into}{d} = {into}0;"
            yield f"{into}0 = {f'{into}0 / {length}' if self._description.is_wide else quotient};"
            yield f"{into}{d} -= {into}0 * {length};"

    def _having(self, *codes: Code) -> dict[int, Step]:
        return {number: step for number, step in self._steps.items() if step.code in codes}

    def _constants(self) -> Iterator[str]:
        for number, step in self._having(Code.CONSTANT).items():
            value = self._word(step.word)
            if step.size == 16:
                value = f"make_u128({value}, {self._word(step.word + 1)})"
            yield f"const {_BITS[step.size]} v{number} = {value};"

    def _flat(self) -> Iterator[str]:
        yield f"const position box = (position)GROUP * {GROUP} + THREAD;"
        yield f"if (box >= (position){self._word(_BOXES)}) return;"
        yield from self._split("box", _ALONG, "i")
        yield from self._element()

    def _in_teams(self) -> Iterator[str]:
        reductions = self._having(Code.REDUCE)
        masks = {step.inputs[-1] for step in self._having(Code.EXPAND, Code.COMPRESS).values()}
        if any(self._steps[mask].code != Code.LOAD for mask in masks):
            raise Unsupported("a mask that the same kernel makes")
        # Each has the size of an item, and the number of items for each thread.
        shared = {f"tree{number}": (step.size, 1) for number, step in reductions.items()}
        shared |= {f"ranks{mask}": (2, 16) for mask in sorted(masks)}
        shared |= {"counts": (4, 1)} if masks else {}
        if GROUP * sum(size * count for size, count in shared.values()) > _SHARED_BYTES:
            raise Unsupported("so many reductions and masks at once")
        for name, (size, count) in shared.items():
            yield f"SHARED {_BITS[size]} {name}[{GROUP * count}];"
        yield f"const u32 team_bits = {self._word(_TEAM_BITS)}, gap = {self._word(_GAP_BITS)};"
        yield "const u32 members = 1 << team_bits, member = THREAD >> gap & (members - 1);"
        yield "const u32 team = THREAD >> (gap + team_bits) << gap | (THREAD & ((1 << gap) - 1));"
        yield f"const position box = (position)GROUP * ({GROUP} >> team_bits) + team;"
        yield f"const position size = box < (position){self._word(_BOXES)}"
        yield f"    ? {self._word(_BOX_SIZE)} : 0;"
        yield from self._split("box", _ALONG, "b")
        for mask in sorted(masks):
            yield from self._rank(mask)
        for number, step in reductions.items():
            yield f"{_BITS[step.size]} v{number} = v{step.inputs[1]};"
        yield "for (position e = member; e < size; e += members) {"
        yield from self._find_element()
        yield from self._element()
        yield "}"
        if reductions:
            yield from self._combine(reductions)

    def _find_element(self) -> Iterator[str]:
        yield from self._split("e", _SIDE, "i")
        for d in self._axes:
            yield f"i{d} += b{d} * (position){self._axis(d, _SIDE)};"
            yield f"if (i{d} >= (position){self._axis(d, _LENGTH)}) continue;"

    def _rank(self, mask: int) -> Iterator[str]:
        """For each element, how many before it in its box are chosen."""
        step, rank = self._steps[mask], f"ranks{mask}[16 * team * members + e]"
        own = "for (position e = member * share; e < size && e < (member + 1) * share; ++e) {"
        yield "{"
        yield "const u32 share = (size + members - 1) >> team_bits;"
        yield "u32 count = 0;"
        yield from (own, f"{rank} = count;", *self._find_element())
        yield from (f"count += {self._at(step, self._offset(step))} != 0;", "}")
        yield from ("counts[THREAD] = count;", self._barrier)
        yield "for (u32 step = 1; step < members; step *= 2) {"
        yield from ("const u32 more = member >= step ? counts[THREAD - step] : 0;", self._barrier)
        yield from ("counts[THREAD] += more;", self._barrier, "}")
        yield from (own, f"{rank} += counts[THREAD] - count;", "}", self._barrier, "}")

    def _combine(self, reductions: dict[int, Step]) -> Iterator[str]:
        """All in one loop: PoCL's time to compile doubles with each loop that has a barrier."""
        yield from (f"tree{number}[THREAD] = v{number};" for number in reductions)
        yield self._barrier
        yield "for (u32 step = members / 2; step; step /= 2) {"
        yield "if (member < step) {"
        for number in reductions:
            yield from self._accumulate(number, f"tree{number}[THREAD + (step << gap)]")
            yield f"tree{number}[THREAD] = v{number};"
        yield from ("}", self._barrier, "}")
        for number, step in reductions.items():
            yield f"if (size && !member) {self._at(step, self._offset(step, 'b'))} = v{number};"

    def _accumulate(self, number: int, value: str) -> Iterator[str]:
        step = self._steps[number]
        if step.name == "count_nonzero":
            yield f"v{number} += {value};"
            return
        inputs, total = [f"v{number}", value], f"t{number}"
        yield f"const {_BITS[step.size]} {total} = {self._call(step, inputs)};"
        if errors := self._errors(step, inputs, total):
            yield f"if ({self._is_odd(step, inputs, total)}) {self._set_flags(number, errors)}"
        yield f"v{number} = {total};"

    def _element(self) -> Iterator[str]:
        making = self._having(Code.LOAD, Code.CALL, Code.TAKE, Code.EXPAND)
        for number, step in making.items():
            yield f"const {_BITS[step.size]} v{number} = {self._value(step, 'v')};"
        yield from self._find_errors(making)
        for number, step in self._having(Code.REDUCE, Code.COMPRESS, Code.STORE).items():
            value = f"v{step.inputs[0]}"
            if step.code == Code.REDUCE:
                counts = step.name == "count_nonzero"
                yield from self._accumulate(number, f"{value} != 0" if counts else value)
            elif step.code == Code.COMPRESS:
                is_chosen, offset = self._among_chosen(step, f"v{step.inputs[1]}")
                yield f"if ({is_chosen}) {self._at(step, offset)} = {value};"
            else:
                yield f"{self._at(step, self._offset(step))} = {value};"

    def _find_errors(self, making: dict[int, Step]) -> Iterator[str]:
        """The usual path only looks for a sign of trouble. Nothing has been stored yet, so the rare
        one can start again, with loads that the compiler can't merge with the first ones.
        """
        errors, signs, shown_later = {}, [], set()
        for number, step in reversed(making.items()):
            if not (found := self._errors(step, self._inputs(step, "s"), f"s{number}")):
                continue
            errors[number] = found
            if number not in shown_later:
                signs.append(self._is_odd(step, self._inputs(step, "v"), f"v{number}"))
            if step.types[0] in "fd":
                inputs = step.inputs[: _SPREADING.get(step.name, 0)]
                shown_later |= {i for i in inputs if self._steps[i].types[-1:] == step.types[0]}
        if errors:
            yield f"if ({' | '.join(f'({sign})' for sign in signs)}) {{"
            for number, step in making.items():
                yield f"const {_BITS[step.size]} s{number} = {self._value(step, 's')};"
                if number in errors:
                    yield self._set_flags(number, errors[number])
            yield "}"

    def _set_flags(self, number: int, errors: str) -> str:
        alarm = f"({self._word(_FIRST_ALARM)} + {self._alarms[number]})"
        return f"set_flags({self._pointer(self._description.pointers)} + 4 * {alarm}, {errors});"

    def _inputs(self, step: Step, prefix: str) -> list[str]:
        return [
            f"{'v' if self._steps[i].code == Code.CONSTANT else prefix}{i}" for i in step.inputs
        ]

    def _value(self, step: Step, prefix: str) -> str:
        inputs, qualifier = self._inputs(step, prefix), "volatile " * (prefix == "s")
        if step.code == Code.LOAD:
            return self._at(step, self._offset(step), qualifier)
        if step.code == Code.CALL:
            is_choice = step.name == "where"
            return "{} ? {} : {}".format(*inputs) if is_choice else self._call(step, inputs)
        # The host has checked indices and counted masks, but the bytes of `empty` differ there.
        if step.code == Code.TAKE:
            length = self._word(step.word + 1)
            index = f"({inputs[0]} + ((i64){inputs[0]} < 0 ? {length} : 0))"
            is_there = f"{index} < (u64){length}"
            offset = f"(i64){index} * {self._word(step.word)}"
        else:
            is_there, offset = self._among_chosen(step, inputs[0])
        zero = "make_u128(0, 0)" if step.size == 16 else "0"
        return f"{is_there} ? {self._at(step, offset, qualifier)} : {zero}"

    def _among_chosen(self, step: Step, mask: str) -> tuple[str, str]:
        offsets = f"((GLOBAL const i64*)({self._pointer(step.extra)}))"
        place = f"({offsets}[box] + ranks{step.inputs[-1]}[16 * team * members + e])"
        return f"{mask} && {place} < {offsets}[box + 1]", f"{place} * {step.size}"

    def _is_scalar(self, number: int) -> bool:
        step = self._steps[number]
        if step.name == "cast":
            return self._is_scalar(step.inputs[0])
        return step.code == Code.CONSTANT or (step.code == Code.LOAD and step.word < 0)

    def _operation(self, step: Step) -> tuple[Operation, str]:
        has_scalars = step.code == Code.CALL and all(map(self._is_scalar, step.inputs[1:]))
        operation = operations.find(step.name, step.types, step.wanted, has_scalars, self._target)
        name = f"{step.name}_{len(self._functions)}"
        return operation, self._functions.setdefault(operation, name)

    def _call(self, step: Step, inputs: list[str]) -> str:
        operation, name = self._operation(step)
        call = f"{name}({_typed(inputs, operation.inputs)})"
        return _TO_BITS.get(operation.output, "{}").format(call)

    def _errors(self, step: Step, inputs: list[str], result: str) -> str:
        """Empty if the step is not to warn."""
        if not step.warns:
            return ""
        operation, name = self._operation(step)
        values = _typed([*inputs, result], operation.inputs + operation.output)
        return operation.errors and f"errors_of_{name}({values})"

    def _is_odd(self, step: Step, inputs: list[str], result: str) -> str:
        test = _IS_ODD.get(self._operation(step)[0].output)
        return test.format(result) if test else self._errors(step, inputs, result)


def _typed(values: list[str], codes: str) -> str:
    pairs = zip(values, codes, strict=True)
    return ", ".join(_FROM_BITS.get(code, "{}").format(value) for value, code in pairs)


def _definitions(operation: Operation, name: str) -> Iterator[str]:
    inputs = zip(operation.inputs, "abc", strict=False)
    parameters = ", ".join(f"{C_TYPES[code]} {each}" for code, each in inputs)
    result, text = C_TYPES[operation.output], operation.text
    body = text if "return" in text else f"return {text};"
    yield f"FUNCTION {result} {name}({parameters}) {{ {body} }}"
    if errors := operation.errors:
        yield f"FUNCTION u32 errors_of_{name}({parameters}, {result} r) {{ return {errors}; }}"


def _indented(lines: list[str]) -> Iterator[str]:
    depth = 1
    for line in lines:
        depth -= line == "}"
        yield "    " * depth + line
        depth += line.endswith("{")
