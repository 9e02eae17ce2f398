"""Whether a process is a rank, and what its launcher has left it."""

import os
import shutil
import subprocess
import sys

import pytest
from mpi.ranks import launcher, run_job

REPORT = """
import os, starloom as sl
comm = sl.mpi.world()
os.write(1, f"{comm and comm.size} ".encode())
"""
OPEN_TWICE = """
import starloom as sl, warnings
warnings.simplefilter("always")
for _ in range(2):
    sl.Runtime(WORKERS, 0, 0).open().close()
"""
CORES = os.sched_getaffinity(0)
several_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


def run(*command, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize(
    "change",
    [
        "[os.environ.pop(name, 0) for name in ('PMI_SIZE', 'OMPI_COMM_WORLD_SIZE')]",
        "os.environ.update(MV2_COMM_WORLD_SIZE='7', SLURM_STEP_NUM_TASKS='1')",
        "[os.environ.setdefault(name, '1') for name in ('PMI_SIZE', 'OMPI_COMM_WORLD_SIZE')]",
    ],
    ids=["missing", "wrong", "of another launcher"],
)
def test_ranks_find_each_other_whatever_the_variables_say(change):
    if "pop" in change and "MPI4PY_LIBMPI" not in os.environ:
        # MPICH's own client reads PMI_SIZE, unless it is given a port.
        done = run(*launcher(2), "-pmi-port", sys.executable, "-c", REPORT)
    else:
        done = run_job(2, "-c", f"import os; {change}\n{REPORT}")
    assert (done.returncode, done.stdout) == (0, "2 2 "), done.stderr


@pytest.mark.parametrize(
    "left",
    [{"PMI_SIZE": "4"}, {"PMI_SIZE": "4", "PMI_RANK": "2", "PMI_FD": "9"}],
    ids=["size", "all"],
)
def test_variables_left_by_an_earlier_job_change_nothing(left):
    launcher(1)
    done = run(sys.executable, "-c", REPORT, **left)
    assert (done.returncode, done.stdout) == (0, "None "), done.stderr


def test_a_process_with_no_sign_of_a_launcher_does_not_load_mpi():
    code = f"{REPORT}\nimport sys; assert 'mpi4py' not in sys.modules"
    assert run(sys.executable, "-c", code, SLURM_STEP_NUM_TASKS="1").returncode == 0


@pytest.fixture
def open_mpi():
    if not (path := shutil.which("mpiexec.openmpi")):
        pytest.skip("Open MPI is not installed")
    return path, "--allow-run-as-root"


@pytest.mark.thorough
def test_a_launcher_that_mpi_cannot_hear_is_refused(open_mpi):
    launcher(1)
    if "MPI4PY_LIBMPI" in os.environ:
        pytest.skip("mpi4py must load MPICH")
    # Recent MPICH aborts when it sees PMIx. Older ones start alone, as it does without these.
    hidden = "[n for n in os.environ if n.startswith('PMIX') and 'TMPDIR' not in n]"
    code = f"import os\nfor name in {hidden}: del os.environ[name]\n{REPORT}"
    done = run(*open_mpi, "--oversubscribe", "-n", "2", sys.executable, "-c", code)
    assert "started 2 processes, but MPI sees only this one" in done.stderr


@several_cores
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "workers", "warnings"),
    [([], None, 1), ([], 8, 1), ([], 1, 0), (["--bind-to", "none"], None, 0)],
)
def test_open_mpis_default_binding_is_reported_once(open_mpi, flags, workers, warnings):
    code = OPEN_TWICE.replace("WORKERS", str(workers))
    through_a_shell = "sh", "-c", '"$@"; exit', "sh"
    done = run(*open_mpi, *flags, "-n", "1", *through_a_shell, sys.executable, "-c", code)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("`mpiexec --bind-to none`") == warnings
    assert done.stderr.count("<string>:5: RuntimeWarning") == warnings


@several_cores
@pytest.mark.thorough
def test_validate_says_that_it_tests_only_the_bound_cores(open_mpi):
    code = "import sys; sys.modules['mpi4py'] = None; from starloom.cli import main; main()"
    command = sys.executable, "-c", code, "validate", "--dry-run", "--device", "cpu"
    done = run(*open_mpi, "-n", "1", *command)
    assert (done.returncode, done.stderr.count("Warning: the launcher has bound")) == (0, 1)


@several_cores
@pytest.mark.parametrize(
    ("rank", "ranks", "allocated", "warns"),
    [(0, "1(x4),2", 2, True), (1, "1(x4),2", 2, False), (0, "2", 2, False), (0, "1", 1, False)],
)
def test_slurms_binding_is_reported_where_the_job_has_cores_to_spare(rank, ranks, allocated, warns):
    code = f"import os; os.sched_setaffinity(0, [{min(CORES)}])\n" + OPEN_TWICE
    done = run(
        *(sys.executable, "-c", code.replace("WORKERS", "None")),
        SLURM_PROCID=str(rank),
        SLURM_STEP_TASKS_PER_NODE=ranks,
        SLURM_CPUS_ON_NODE=str(allocated),
    )
    assert (done.returncode, done.stderr.count("`srun --cpus-per-task=2`")) == (0, warns)
