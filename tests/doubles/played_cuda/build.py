"""Compiles the played driver and its kernels, once for each version of their sources."""

import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
# Each has CuPy's module that links to it. Pathfinder loads the last three along with those.
LIBRARIES = {
    "libcuda.so.1": None,
    "libcublas.so.13": "cublas",
    "libcusolver.so.12": "cusolver",
    "libcublasLt.so.13": None,
    "libcusparse.so.12": None,
    "libnvJitLink.so.13": None,
}
# Without the last, kernels of one name would share their parameters' sizes.
KERNEL_FLAGS = ("-std=c++17", "-w", "-pipe", "-fno-gnu-unique")


def package_folder(name):
    return Path(next(iter(find_spec(name).submodule_search_locations)))


def run(*command, source=None):
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    done = subprocess.run(command, input=source, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def symbols(path, *options):
    """Each has its address if it is defined, its kind, and its name."""
    return [line.split() for line in run("nm", *options, path).splitlines()]


def compile_cpp(*arguments, source=None):
    folders = (Path(f, "cu13", "include") for f in find_spec("nvidia").submodule_search_locations)
    cuda = next(folder for folder in folders if (folder / "cuda.h").exists())
    headers = [f"-I{SOURCES / 'include'}", f"-I{cuda}"]
    return run("g++", "-O1", "-fPIC", *headers, *arguments, source=source)


def driver():
    """The folder of the libraries, and of the kernels' cache."""
    files = sorted(path for path in SOURCES.rglob("*.*") if path.suffix != ".pyc")
    files.append(package_folder("cupy") / "_version.py")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    folder = SOURCES.parents[2] / "build" / "played-cuda" / digest[:16]
    if not (folder / "complete").exists():
        folder.mkdir(parents=True, exist_ok=True)
        _build_driver(folder)
        (folder / "complete").touch()
    return folder


def _build_driver(folder):
    def compile_one(source):
        compile_cpp("-std=c++20", "-c", source, "-o", made := folder / f"{source.stem}.o")
        return made

    played, header = folder / "libplayed.so", SOURCES / "include" / "kernel.hpp"
    with ThreadPoolExecutor() as pool:
        # Reading this header would be most of the time for each kernel.
        precompiled = pool.submit(
            compile_cpp, *KERNEL_FLAGS, "-xc++-header", header, "-o", folder / "kernel.hpp.gch"
        )
        objects = list(pool.map(compile_one, SOURCES.glob("*.cpp")))
    precompiled.result()
    compile_cpp("-shared", "-Wl,-Bsymbolic-functions", *objects, "-o", played)
    known = {name for *_, name in symbols(played, "-D", "--defined-only")}
    for soname, module in LIBRARIES.items():
        refused = _linked_names(module) - known if module else ()
        source = "".join(f'extern "C" int {name}() {{ return 15; }}\n' for name in refused)
        (versions := folder / "versions").write_text(f"{soname} {{ global: *; }};")
        linking = f"-Wl,-soname,{soname},--version-script={versions},--no-as-needed"
        compile_cpp("-shared", linking, played, "-xc++", "-", "-o", folder / soname, source=source)


def _linked_names(module):
    """All that CuPy's module needs in order to load. What we don't play gives NOT_SUPPORTED."""
    (path,) = (package_folder("cupy_backends") / "cuda" / "libs").glob(f"{module}.*.so")
    names = (name.partition("@")[0] for *_, name in symbols(path, "-D", "--undefined-only"))
    return {name for name in names if name.startswith(module)}


def kernels(folder, source, options, expressions):
    """The path of a library with these kernels. `expressions` has each one's C++ by its symbol."""
    has_barriers = int("__syncthreads" in source)
    source += "".join(
        f'\nextern "C" const Kernel played_{symbol} = Describe<{text}>::kernel({has_barriers});'
        for symbol, text in expressions.items()
    )
    flags = [option for option in options if option.startswith(("-I", "-D"))]
    flags += [*KERNEL_FLAGS, "-shared", "-Wl,-Bsymbolic", "-iquote", folder]
    flags += ["-include", "kernel.hpp"]
    descriptor, path = tempfile.mkstemp(".so", "kernels-", folder)
    os.close(descriptor)
    played = folder / "libplayed.so"
    compile_cpp(*flags, "-xc++", "-", "-xnone", played, "-o", path, source=source)
    return path
