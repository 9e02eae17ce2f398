"""The run of a body that counts, and the checks that need no other."""

from collections.abc import Callable, Sequence

import numpy as np

from starloom.checking import fills, findings
from starloom.checking.bindings import Binding
from starloom.checking.byte_sets import Array
from starloom.checking.findings import Name
from starloom.checking.nodes import Reach
from starloom.checking.ports import Port
from starloom.checking.reruns import Reruns
from starloom.devices.base import Device
from starloom.errors import CheckError


def run_checked(
    binding: Binding,
    devices: Sequence[Device],
    is_alone: Callable[[], bool],
    unsure: Callable[[Name], None],
) -> object:
    """`is_alone` says whether nothing else has run since the body was about to start."""
    call = binding.call
    watch = binding.watch(everything=is_alone())
    ports, reruns = binding.ports, Reruns.if_possible(binding, devices, is_alone)
    checksums = {
        node: ports[node].checksum()
        for node in binding.written
        if node.has(Reach.DIRECT)
        and not (node.is_out or node.may_move)
        and binding.rebinds(node.name)
    }
    originals = {node: ports[node].read() for node in binding.outs}
    poisons = {node: binding.fill(node, "poison", old) for node, old in originals.items()}
    for node, poison in poisons.items():
        ports[node].write(poison)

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
            binding.require_written(poisons)
            for node, checksum in checksums.items():
                binding.require_no_rebinding(node.name, ports[node].checksum() == checksum)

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
        for node, poison in poisons.items():
            _take_out(poison, ports[node], originals[node])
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
