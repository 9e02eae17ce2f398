"""The native extension. `native.pyi` is its typed interface."""

from starloom._core.native import *  # noqa: F403
