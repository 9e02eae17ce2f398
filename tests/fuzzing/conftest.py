import importlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "fuzz"))
importlib.import_module("targets")
sys.path.pop()  # the scripts beside it have common names
