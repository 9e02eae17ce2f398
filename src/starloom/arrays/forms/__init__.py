"""Tiled forms: NumPy's functions, built from operations that are recorded.

A form returns NotImplemented for whatever it does not cover, and for bad arguments. NumPy's own
code then runs, so errors have its words.
"""
