"""Remembers the lists, objects and variables that tasks write, to notice the caller's changes.

They never have a copy elsewhere, so any wait is taken to hand them all back.
"""

from typing import Any

from starloom.checking import findings
from starloom.checking.findings import Site
from starloom.checking.nodes import Node
from starloom.data.arguments.kinds import Kind
from starloom.errors import CheckError
from starloom.signals import RLock

_MOST_HELD = 1024  # older ones get a last look, so that their memory can be freed


class Objects:
    def __init__(self) -> None:
        self._lock = RLock()
        self._held: dict[object, tuple[Site, Node, tuple[Any, ...]]] = {}

    def hold(self, site: Site, nodes: list[Node]) -> list[CheckError]:
        with self._lock:
            for node in nodes:
                if node.holder and node.is_written and not node.reduction:
                    self._held[node.key] = site, node, node.holder.read()
            surplus = len(self._held) - _MOST_HELD
            return self._release(list(self._held)[:surplus]) if surplus > _MOST_HELD else []

    def release(self, nodes: list[Node] | None = None) -> list[CheckError]:
        """What a body is about to be able to change, or all."""
        with self._lock:
            if nodes is None or any(node.kind == Kind.OPAQUE for node in nodes):
                return self._release(list(self._held))
            return self._release([node.key for node in nodes if node.holder])

    def _release(self, keys: list[object]) -> list[CheckError]:
        released = [self._held.pop(key) for key in keys if key in self._held]
        changed = {
            site: node
            for site, node, before in reversed(released)
            if node.holder and not node.holder.holds(before)
        }
        return [findings.changed_object(site, node.name) for site, node in changed.items()]
