"""Runs a program as `python` does, with its own imports of NumPy redirected."""
