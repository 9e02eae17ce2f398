"""What tasks cost: measured entries, predictions from them, and the store that keeps them."""

from typing import TYPE_CHECKING

from starloom.models.database import StoreError, StoreWarning
from starloom.models.identity import cpu_hardware
from starloom.models.identity import device_hardware as device_hardware
from starloom.models.model import Model
from starloom.models.records import Estimate, Footprint, Key, Link, Prediction, Summary
from starloom.models.store import Store

__all__ = [
    "Estimate",
    "Footprint",
    "Key",
    "Link",
    "Model",
    "Prediction",
    "Store",
    "StoreError",
    "StoreWarning",
    "Summary",
    "code_hash",
    "cpu_hardware",
]

# Hashing loads OpenSSL, which opening a runtime need not wait for.
if TYPE_CHECKING:
    from starloom.models.hashing import code_hash
else:

    def __getattr__(name: str) -> object:
        if name != "code_hash":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from starloom.models.hashing import code_hash

        return code_hash
