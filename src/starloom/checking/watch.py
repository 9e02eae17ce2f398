"""Notices a body's writes to memory that it did not declare as written."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from starloom.checking import findings
from starloom.checking.byte_sets import (
    ByteSet,
    bytes_of,
    is_mapped,
    owner_of,
    surroundings,
    union,
)
from starloom.checking.findings import Name, Site
from starloom.checking.ports import Port
from starloom.errors import CheckError

_SMALL_ARRAY_BYTES = 128 << 10  # all of such an array is watched when a task gets a part of it


class _Watched(NamedTuple):
    port: Port
    measure: Callable[[], object]
    before: object


class Watch:
    """Looks at the memory now. The ports keep the memory alive."""

    def __init__(
        self,
        ports: list[Port],
        reachable: Iterable[Port] = (),
        in_scope: Iterable[Port] = (),
        beside: bool = True,
    ) -> None:
        written = [port for port in ports if port.is_written]
        self._declared = union(port.bytes for port in written if port.device is None)
        self._declared_on_device = {id(port.array) for port in written}
        self._inputs = self._whole(port for port in ports if not port.is_written)
        self._reachable, self._in_scope = self._whole(reachable), self._whole(in_scope)
        self._near: list[_Watched] = []
        self._far: list[_Watched] = []
        owners = set()
        for port in sorted(ports, key=lambda port: not port.is_written) if beside else ():
            if port.device is not None or not port.bytes or is_mapped(port.array):
                continue
            owner = owner_of(port.array)
            if owner is port.array:
                continue
            self._near += self._part(port, surroundings(port.array, port.bytes))
            if owner.nbytes <= _SMALL_ARRAY_BYTES and id(owner) not in owners:
                owners.add(id(owner))
                self._far += self._part(port, bytes_of(owner))

    def changed_input(self) -> Name | None:
        return next((port.name for port in _changed(self._inputs)), None)

    def changed_reachable(self) -> Name | None:
        return next((port.name for port in _changed(self._reachable)), None)

    def finding(self, site: Site) -> CheckError | None:
        """For a body that has had the process to itself."""
        if name := self.changed_input():
            return findings.wrote_input(site, name)
        if name := self.changed_reachable():
            return findings.undeclared_write(site, name)
        if suspects := _changed(self._near) or _changed(self._far):
            suspects = [port for port in suspects if port.is_written] or suspects
            return findings.overrun(site, [port.name for port in suspects[:3]])
        if others := _changed(self._in_scope):
            return findings.undeclared_write(site, others[0].name)
        return None

    def _whole(self, ports: Iterable[Port]) -> list[_Watched]:
        watched = []
        for port in ports:
            if port.device is None:
                watched += self._part(port, port.bytes)
            elif id(port.array) not in self._declared_on_device:
                watched.append(_Watched(port, port.checksum, port.checksum()))
        return watched

    def _part(self, port: Port, addresses: ByteSet) -> list[_Watched]:
        undeclared = addresses.minus(self._declared)
        return (
            [_Watched(port, undeclared.fingerprint, undeclared.fingerprint())] if undeclared else []
        )


def _changed(watched: list[_Watched]) -> list[Port]:
    return [port for port, measure, before in watched if measure() != before]
