"""Builds the two extensions that decode files with Clang's sanitizers and coverage counters."""

import os
import subprocess
import sys
import sysconfig
from importlib import util
from pathlib import Path

_NATIVE = Path(__file__).resolve().parents[1] / "native"
_MODULES = {
    "starloom.trace.readers._fxt": _NATIVE / "trace/fxt.cpp",
    "starloom.trace.recording._native": _NATIVE / "analysis/module.cpp",
}
_FOLDER = "STARLOOM_FUZZ_EXTENSIONS"
_CHECKS = ["-fsanitize=address,undefined,fuzzer-no-link", "-fno-sanitize-recover=all"]
# Atheris's runtime lacks the C++ part of UBSan.
_CHECKS += ["-fno-sanitize=vptr,function", "-D_GLIBCXX_ASSERTIONS", "-O1", "-g"]


def build(folder: Path) -> dict[str, str]:
    """Returns the environment in which `install` finds them."""
    import atheris
    import nanobind

    folder.mkdir(parents=True, exist_ok=True)
    library = Path(nanobind.source_dir())
    headers = (sysconfig.get_path("include"), nanobind.include_dir())
    headers += (library.parent / "ext/robin_map/include",)
    clang = ["clang++", "-std=c++20", "-fPIC", *(f"-isystem{path}" for path in headers)]
    if not (support := folder / "nanobind.o").exists():
        subprocess.run([*clang, "-c", library / "nb_combined.cpp", "-o", support], check=True)
    for name, source in _MODULES.items():
        output = folder / f"{name}.so"
        changed = max(path.stat().st_mtime for path in source.parent.iterdir())
        if not output.exists() or output.stat().st_mtime < changed:
            subprocess.run([*clang, *_CHECKS, "-shared", source, support, "-o", output], check=True)
    return {
        _FOLDER: str(folder),
        "LD_PRELOAD": f"{atheris.path()}/asan_with_fuzzer.so",
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=32",
        "PYTHONMALLOC": "malloc",  # so that ASan knows where each `bytes` ends
    }


def install() -> bool:
    """Puts them in place of the installed ones, if this process is meant to."""
    if not (folder := os.environ.get(_FOLDER)):
        return False
    for name in _MODULES:
        spec = util.spec_from_file_location(name, f"{folder}/{name}.so")
        sys.modules[name] = module = util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return True
