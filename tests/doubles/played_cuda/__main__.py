import argparse
import os

from build import SOURCES, driver

parser = argparse.ArgumentParser(description="Run a command with played GPUs.")
parser.add_argument("--gpus", type=int, default=1)
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
folder = driver()
os.environ.update(
    PLAYED_GPUS=str(arguments.gpus),
    PLAYED_CUDA=str(folder),
    PYTHONPATH=os.pathsep.join(filter(None, [str(SOURCES / "site"), os.getenv("PYTHONPATH")])),
    CUPY_CACHE_DIR=str(folder / "cache"),  # these kernels must never reach a real GPU
    CUPY_ACCELERATORS="",
    CUDA_CACHE_DISABLE="1",  # NVRTC keeps its cache in the driver
    STARLOOM_TEST_DEVICES="cuda",
)
if arguments.command:
    os.execvp(arguments.command[0], arguments.command)
