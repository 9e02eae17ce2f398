"""mem: eleven tests that write patterns to a device's memory and read them back.

Each test is a generator that yields after a round which is whole in itself, so that a time limit
can end it there.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

from starloom.energy import Sensors
from starloom.validate.engines.kernels import MODULUS, ROW, WORD_BYTES, Arrays, Pattern, Words
from starloom.validate.loads import SLICE_S
from starloom.validate.measure import Measurement
from starloom.validate.memory import tested_bytes
from starloom.validate.operands import Check
from starloom.validate.results import Part
from starloom.validate.traffic.areas import Area
from starloom.validate.traffic.plans import MEMORY_TESTS, Patterns

Rounds = Iterator[None]

FADE_S = 10.0
_LARGEST_PIECE = 1 << 30
_MOVES, _MOVES_PER_ROUND = 64, 4


class _Ended(Exception):
    """A test has found a fault, or the run was interrupted."""


class MemoryTests(Measurement):
    def set_up(self, owned: ExitStack) -> None:
        plan, engine = self._action.traffic, self._engine
        assert isinstance(plan, Patterns)
        self._start, self._plan = self._clock(), plan
        owned.enter_context(engine.in_use())
        self._kernels = owned.enter_context(engine.kernels())
        self._generator = np.random.default_rng(self._result.repeat)
        nbytes = tested_bytes(plan, engine, self._company.sharers)
        # An even number of equal pieces, between which blocks can move.
        pieces = 2 * -(-nbytes // (2 * min(_LARGEST_PIECE, engine.largest_buffer)))
        words = nbytes // pieces // WORD_BYTES
        allocate = engine.allocate_mapped if plan.mapped_memory else engine.allocate
        self._pieces = [
            Words(allocate(words * WORD_BYTES), 0, words, piece * -(-words // ROW))
            for piece in range(pieces)
        ]
        self._all = self._area(self._pieces)
        self._result.tested_bytes = self._all.words * WORD_BYTES
        self._sensors = Sensors(engine.device)

    def run(self) -> None:
        result, numbers = self._result, self._plan.tests
        end = self._clock() + (self._action.duration_ms / 1000 or math.inf)
        for position, number in enumerate(numbers):
            self._part = part = Part(MEMORY_TESTS[number])
            start = self._clock()
            self._deadline = start + (end - start) / (len(numbers) - position)
            with suppress(_Ended):
                for _ in self._tests()[number]():
                    part.calls += 1
                    if self._clock() >= self._deadline:
                        break
            if self._stop.requested:
                return
            part.seconds = self._clock() - start
            result.parts.append(part)
            result.progress = (position + 1) / len(numbers)
            self._read_sensors()
        result.run_s = self._clock() - self._start
        result.completed = True

    def _tests(self) -> list[Callable[[], Rounds]]:
        return [
            self._walk_address_bits,
            self._own_address,
            partial(self._both_ways, 0),
            partial(self._both_ways, 0x80808080),
            self._random_word,
            self._move_blocks,
            self._shift_one_bit,
            self._random_sequence,
            self._modulo,
            self._fade,
            self._stress,
        ]

    def _area(self, parts: list[Words]) -> Area:
        return Area(self._kernels, parts, "memory")

    def _check(self, area: Area, pattern: Pattern, then: Pattern | None = None) -> None:
        def check(corrupt: int) -> Check:
            found = area.check(pattern, corrupt, then)
            return found._replace(wrong=found.wrong and f"{self._part.name}: {found.wrong}")

        if not self._verify(check):
            self._part.wrong_checks += 1
            raise _Ended
        if self._stop.requested:
            raise _Ended

    def _invert(self, area: Area, pattern: Pattern) -> None:
        """Every bit holds its value, takes the opposite one, and holds that."""
        area.write(pattern)
        self._check(area, pattern, then=pattern.inverse)
        self._check(area, pattern.inverse)

    def _word(self) -> int:
        return int(self._generator.integers(1 << 32))

    def _walk_address_bits(self) -> Rounds:
        """A stuck or crossed address line makes two of these words one."""
        words = self._pieces[0].stop
        offsets = [0, *(1 << bit for bit in range((words - 1).bit_length()))]
        pattern = _addresses()
        for walk in range(self._plan.walks):
            piece = self._pieces[walk % len(self._pieces)]
            area = self._area([piece._replace(start=at, stop=at + 1) for at in offsets])
            area.write(pattern)
            self._check(area, pattern)
            yield

    def _own_address(self) -> Rounds:
        self._invert(self._all, _addresses())
        yield

    def _both_ways(self, word: int) -> Rounds:
        pattern = Pattern.repeating(word)
        for each in (pattern, pattern.inverse):
            self._invert(self._all, each)
            yield

    def _random_word(self) -> Rounds:
        self._invert(self._all, Pattern.repeating(self._word()))
        yield

    def _move_blocks(self) -> Rounds:
        pairs = list(zip(self._pieces[::2], self._pieces[1::2], strict=True))
        here = self._area([one for one, _ in pairs])
        there = self._area([other._replace(first_row=one.first_row) for one, other in pairs])
        moves = [
            self._kernels.streamer("copy", Arrays("float32", a.stop, a.buffer, a.buffer, b.buffer))
            for pair in pairs
            for a, b in (pair, pair[::-1])
        ]
        for _ in range(_MOVES // _MOVES_PER_ROUND):
            pattern = Pattern.random(self._generator)
            here.write(pattern)
            there.write(pattern.inverse)
            for move in moves * (_MOVES_PER_ROUND // 2):
                move()
            self._kernels.finish()
            self._check(there, pattern)
            self._check(here, pattern)
            yield

    def _shift_one_bit(self) -> Rounds:
        for shift in range(32):
            pattern = Pattern.repeating(*(1 << (shift + word) % 32 for word in range(32)))
            for each in (pattern, pattern.inverse):
                self._invert(self._all, each)
                yield

    def _random_sequence(self) -> Rounds:
        self._invert(self._all, Pattern.random(self._generator))
        yield

    def _modulo(self) -> Rounds:
        """Every twentieth word must keep its value while all the others get the opposite one."""
        word = self._word()
        pattern = Pattern.repeating(word)
        for offset in range(MODULUS):
            self._all.write(pattern)
            self._all.write(pattern.inverse, spare=offset)
            left = (word if at == offset else word ^ 0xFFFFFFFF for at in range(MODULUS))
            self._check(self._all, Pattern.repeating(*left))
            yield

    def _fade(self) -> Rounds:
        pause_s = min(FADE_S, (self._deadline - self._clock()) / 2)
        zeros = Pattern.repeating(0)
        self._all.write(zeros)
        for pattern, then in ((zeros, zeros.inverse), (zeros.inverse, None)):
            end = time.monotonic() + pause_s
            while (left := end - time.monotonic()) > 0 and not self._stop.requested:
                time.sleep(min(left, SLICE_S))
            self._check(self._all, pattern, then)
        yield

    def _stress(self) -> Rounds:
        now = Pattern.repeating(self._word(), self._word())
        then = now.inverse
        self._all.write(now)
        for _ in range(self._plan.stress_passes):
            self._check(self._all, now, then)
            now, then = then, now
            yield


def _addresses() -> Pattern:
    """Each word holds its own number."""
    return Pattern(np.arange(ROW, dtype=np.uint32), ROW)
