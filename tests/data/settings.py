"""Another module of the program, for test_variables.py."""

import numpy as np

scale = 1
table = np.arange(3)


def weigh():
    return scale * table.sum()
