"""What an action of these modules moves. Each field is a key of the JSON report's plan."""

from dataclasses import dataclass

# The arrays that each kernel goes through. It reads a and b, and writes c.
STREAM_KERNELS = {
    "read": "a",
    "write": "c",
    "copy": "ac",
    "mul": "bc",
    "add": "abc",
    "triad": "abc",
    "dot": "ab",
}
MEMORY_TESTS = (  # in the order in which RVS numbers them
    "Walking 1 bit",
    "Own address test",
    "Moving inversions, ones&zeros",
    "Moving inversions, 8 bit pat",
    "Moving inversions, random pattern",
    "Block move, 64 moves",
    "Moving inversions, 32 bit pat",
    "Random number sequence",
    "Modulo 20, random pattern",
    "Bit fade test",
    "Memory stress test",
)
BIT_FADE = 9


@dataclass(frozen=True)
class Stream:
    """babel: simple kernels over large arrays."""

    elements: int
    dtype: str
    kernels: tuple[str, ...] = tuple(STREAM_KERNELS)
    passes: int = 100  # unless the action has a duration
    data_init: str = "default"
    sustained: bool = False  # each kernel has a turn of its own, with no wait between its calls
    mibibytes: bool = False  # these two are for RVS's lines
    csv: bool = False

    @property
    def arrays(self) -> list[str]:
        return sorted({name for kernel in self.kernels for name in STREAM_KERNELS[kernel]})

    @property
    def array_bytes(self) -> int:
        return self.elements * {"float32": 4, "float64": 8}[self.dtype]


@dataclass(frozen=True)
class Patterns:
    """mem: patterns that are written and read back."""

    mebibytes: int  # 0 is all that is free
    tests: tuple[int, ...]
    walks: int = 1
    stress_passes: int = 1
    mapped_memory: bool = False


@dataclass(frozen=True)
class Copies:
    """pebb and pbqt. A copy goes out from the host or the device, and back from the other end."""

    block_sizes: tuple[int, ...]
    out: bool = True
    back: bool = False
    passes: int = 1  # unless the action has a duration
    back_to_back: bool = False
    timed: bool = True
    link_type: int | None = None
    full_turns: int = 1  # more turns than these share as many durations

    peer_ids: tuple[int, ...] = ()  # empty: all
    peer_pci_device: int = 0
    first_devices: int = 0  # 0: all
    only_direct: bool = False
    to_itself: str = "never"  # or "also", or "if alone"


Traffic = Stream | Patterns | Copies
