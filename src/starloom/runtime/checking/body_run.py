"""The run of a body that counts, and the checks that need no other."""

from collections.abc import Callable, Sequence

import numpy as np

from starloom.devices.base import Device
from starloom.runtime.checking import fills, findings
from starloom.runtime.checking.bindings import Binding
from starloom.runtime.checking.byte_sets import Array
from starloom.runtime.checking.findings import Name
from starloom.runtime.checking.ports import Port
from starloom.runtime.checking.reruns import Reruns
from starloom.runtime.errors import CheckError


def run_checked(
    binding: Binding,
    devices: Sequence[Device],
    is_alone: Callable[[], bool],
    unsure: Callable[[Name], None],
) -> object:
    """`is_alone` says whether nothing else has run since the body was about to start."""
    call = binding.call
    watch = binding.watch(everything=is_alone())
    reruns = Reruns.if_possible(binding, devices, is_alone)
    rebound = [
        p for p in binding.ports if p.is_written and not p.is_out and binding.rebinds(p.name)
    ]
    checksums = [port.checksum() for port in rebound]
    originals = {port: port.read() for port in binding.outs}
    poisons = {port: binding.fill(port, "poison") for port in binding.outs}
    for port, poison in poisons.items():
        port.write(poison)

    def check(result: object, error: Exception | None) -> None:
        finding = watch.finding(call.site)  # first, since `is_alone` covers the time until it
        if finding and is_alone():
            raise finding from error
        if finding and (name := watch.changed_input()):
            raise findings.changed_meanwhile(call.site, name) from error
        if finding and (name := watch.changed_reachable()):
            unsure(name)
        if reruns and is_alone() and call.pin_caller():
            reruns.check(result, error, watch)
        if error is None:
            binding.require_written(poisons, {port: port.read() for port in poisons})
            for port, checksum in zip(rebound, checksums, strict=True):
                binding.require_no_rebinding(port.name, port.checksum() == checksum)

    try:
        try:
            result = binding.run()
        except CheckError:
            raise
        except Exception as error:
            check(None, error)
            raise
        check(result, None)
    except BaseException:
        for port, poison in poisons.items():
            _take_out(poison, port, originals[port])
        raise
    return result


def _take_out(poison: Array, port: Port, original: Array) -> None:
    """After a failure, what the body did not write is as it was."""
    values = port.read()
    masks = fills.still_filled(values, poison)
    for part, mask, old in zip(
        fills.parts_of(values), masks, fills.parts_of(original), strict=True
    ):
        np.copyto(part, old, where=mask)
    port.write(values)
