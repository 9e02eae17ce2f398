"""`sl.Checkpoint`: saves a program's state, and brings it back after a restart."""

from starloom.checkpoint.api import Checkpoint

__all__ = ["Checkpoint"]
