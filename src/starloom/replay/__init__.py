"""Runs a recorded program again in the simulator, for `starloom simulate`."""
