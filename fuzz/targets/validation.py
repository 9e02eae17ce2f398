"""`starloom validate`'s configuration, which is RVS's, up to the point where loads would start."""

import json
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from starloom.cli import validate_run
from starloom.validate import junit, rvs_output
from starloom.validate.cluster import Cluster
from starloom.validate.measure import Stop
from starloom.validate.run import Choices, prepare
from targets.case import Case, attempt, shared_files

MUTATE_AS_TEXT = True
_OURS = b"""\
actions:
- &base
  name: "stress"
  module: gst
  device: all
  device_index: [0]
  duration: 1000
  target_stress: 10
  tolerance: 0.1
  matrix_size_a: 64
  matrix_size_b: 32
  matrix_size_c: 16
  data_type: fp32_r
  out_data_type: fp32_r
  compute_type: fp32_r
  gemm_mode: strided_batched
  batch_size: 2
  lda: 64
  stride_a: 4096
  rotating: 1
  alpha: 1.5
  beta: 0
  transa: 0
- <<: *base
  module: perf
  hot_calls: 3
- {name: "power", module: iet, target_power: 50, matrix_size: 8, ops_type: dgemm, bw_workload: true}
- {module: babel, array_size: 1000, test_type: 2, copy: true, data_init: zero_init, num_iter: 2}
- {module: mem, mem_blocks: 1, exclude: 9 10, num_passes: 2, mapped_memory: true}
- {module: pebb, block_size: 1024 4096, parallel: true, b2b_block_size: 512, link_type: 2}
- {module: pbqt, peers: all, transfer_method: transferbench, transferbench_test: alltoall,
   block_size: [64], a2a_local: 1, a2a_num_gpus: 2}
"""


def check(case: Case) -> bool:
    kinds = ["cpu"] if case.one_in(2, "devices") else []
    choices = Choices(case.write("input.conf"), kinds, dry_run=True)
    outputs = validate_run.Outputs(
        not case.one_in(4, "table"), False, None, None, False, None, None
    )
    if not attempt(validate_run.run, choices, 1, outputs):
        return False
    if case.one_in(4, "outputs"):
        _, report = prepare(choices, Cluster(), Stop())
        ElementTree.fromstring(junit.as_xml(report))
        json.dumps(rvs_output.as_json(report, best=False), allow_nan=False)
        rvs_output.Log(rvs_output.TRACE, [str.encode], best=False).summary(report)
    return True


def seeds(folder: Path) -> Iterator[bytes]:
    yield _OURS
    for name in ("perf_hgemm", "MI355X_iet_stress", "rvs_mixed_modules", "gst_selfcheck"):
        for file in shared_files(f"rvs/{name}.conf"):
            yield b"\n".join(line for line in file.split(b"\n") if not line.startswith(b"#"))
