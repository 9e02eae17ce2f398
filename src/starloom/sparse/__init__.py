"""Sparse matrices whose products run on all cores."""

from starloom.sparse.csr import csr_array

__all__ = ["csr_array"]
