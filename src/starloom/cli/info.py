"""`starloom info`."""

import platform
from importlib import metadata
from typing import Any

import typer
from threadpoolctl import threadpool_info

from starloom.cli.output import JsonOption, print_json
from starloom.devices import cpu, discovery, registry
from starloom.devices.base import Unavailable
from starloom.runtime.options import SCHEDULERS


def info(as_json: JsonOption = False) -> None:
    """Show what Starloom can use on this machine."""
    report = _report()
    if as_json:
        print_json(report)
        return
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    rows = [("versions", versions)]
    for device in report["devices"]:
        use = f"{device['workers']} worker(s)"
        if "memory_bytes" in device:
            use = f"{device['memory_bytes'] / 2**30:.1f} GiB"
        if not device["workers"]:
            use += f"; used only with Runtime(devices={{{device['kind']!r}: N}})"
        rows.append((device["kind"], f"{device['name']}, {use}"))
    for library in report["blas"]:
        rows.append(("blas", " ".join(str(part) for part in library.values() if part)))
    rows.append(("schedulers", ", ".join(report["schedulers"])))
    for meter in report["meters"]:
        apart = "" if meter["in_total"] else ", not in totals"
        rows.append(("meter", f"{meter['name']} through {meter['source']}{apart}"))
    rows += [(family["name"], family["description"]) for family in report["counters"]]
    for missing in report["missing"]:
        rows.append((missing["what"], ". ".join(filter(None, [missing["why"], missing["remedy"]]))))
    for label, text in rows:
        typer.echo(f"{label:<18} {text}")


def _report() -> dict[str, Any]:
    from starloom import counters, energy

    versions = {name: metadata.version(name) for name in ("starloom", "numpy", "scipy")}
    processor: dict[str, Any] = {
        "kind": "cpu",
        "name": cpu.model_name() or platform.machine(),
        "workers": cpu.usable_cores(),
        "affinity_cores": cpu.affinity_cores(),
        "quota_cores": cpu.cgroup_quota(),
    }
    devices, missing = [processor], list[dict[str, Any]]()
    for kind in registry.installed():
        try:
            registry.back_end_of(kind)
        except ValueError as error:
            missing.append({"what": kind, "why": str(error), "remedy": "Reinstall its package"})
    default = discovery.select({})
    for kind in registry.back_ends():
        try:
            devices += [
                {
                    "kind": kind,
                    "name": device.name,
                    "workers": int(device in default),
                    **device.details,
                }
                for device in discovery.find(kind)
            ]
        except Unavailable as absent:
            missing.append({"what": kind, "why": absent.why, "remedy": absent.remedy})
    meters, countable = energy.inventory(), counters.inventory()
    return {
        "versions": {**versions, "python": platform.python_version()},
        "devices": devices,
        "meters": meters["meters"],
        "counters": countable["counters"],
        "missing": missing + meters["missing"] + countable["missing"],
        "blas": [
            {
                "name": pool["internal_api"],
                "version": pool["version"],
                "kernel": pool.get("architecture"),
            }
            for pool in threadpool_info()
            if pool["user_api"] == "blas"
        ],
        "schedulers": list(SCHEDULERS),
    }
