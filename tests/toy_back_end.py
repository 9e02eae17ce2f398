"""A back end as an outside author would write it: NumPy, on memory of its own."""

import numpy as np

import starloom as sl


class ToyDevice(sl.devices.Device):
    name = "Toy"
    is_cpu = True

    def open(self):
        return 1 << 30

    def allocate(self, nbytes):
        return np.full(nbytes, 0xAB, np.uint8)  # so that a missing upload shows

    def array(self, buffer, shape, dtype):
        return np.ndarray(shape, dtype, buffer)

    def read(self, array):
        return array.copy()

    def write(self, array, values):
        array[...] = values

    def contiguous(self, array):
        return array if array.flags.c_contiguous else array.copy()

    assign = write


class ToyArray:
    """The array type of the toy's library. It lives on the first device."""

    def __init__(self, memory):
        self.memory = memory

    def __getitem__(self, index):
        return ToyArray(self.memory[index])

    def __iadd__(self, number):
        self.memory += number
        return self

    def get(self):
        return self.memory.copy()


@sl.devices.register
class Toy(sl.devices.BackEnd):
    kind = "toy"
    array_types = ("toy_back_end.ToyArray",)

    def devices(self):
        return [ToyDevice(), ToyDevice()]

    def adopt(self, array):
        return sl.devices.Adopted(sl.devices.find("toy")[0], array.memory, array.memory.ctypes.data)
