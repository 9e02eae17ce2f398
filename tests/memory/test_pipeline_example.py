import subprocess
import sys

import pytest
from device_tasks import require
from support import ROOT


@pytest.mark.thorough
def test_the_pipeline_example_runs_on_a_device():
    require("opencl")
    command = [sys.executable, ROOT / "examples" / "device_pipeline.py", "--opencl", "1"]
    done = subprocess.run(command, check=True, timeout=100, capture_output=True, text=True)
    assert "'opencl': 24" in done.stdout
