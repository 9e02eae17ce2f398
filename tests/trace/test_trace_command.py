import json

import pytest
from outside import shared_data
from trace_samples import AWKWARD_NAMES, kernel, kineto_file, starloom


@pytest.fixture
def file(tmp_path):
    events = [kernel("gemm", 0, 30), kernel("gemm", 40, 10), kernel("axpy", 45, 15, stream=8)]
    return kineto_file(tmp_path / "a.json", events, distributedInfo={"rank": 1, "world_size": 2})


def test_summary_prints_one_object_and_its_notes_apart(file):
    result = starloom("trace", "summary", file, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ranks"], report["makespan_s"]) == (0, 1, 60e-6)
    assert report["tasks"] == {
        "gemm": {"count": 2, "total_s": 40e-6},
        "axpy": {"count": 1, "total_s": 15e-6},
    }
    assert [report["messages"][k] for k in ("count", "bytes", "unmatched", "non_causal")] == [0] * 4
    assert result.stderr == "Note: Missing rank 0 of 2.\n"


def test_summary_for_people(file):
    lines = [line.split() for line in starloom("trace", "summary", file).stdout.splitlines()]
    assert lines[0][-3:] == ["makespan", "60.000", "µs"]
    assert ["gemm", "2", "40.000", "µs", "20.000", "µs"] in lines


def test_summary_reports_the_repair():
    folder = shared_data("starpu/fxt/mpi11_cholesky")
    for flags, left, size in (((), 0, 0.0063), (("--no-repair",), 2, 0)):
        report = json.loads(starloom("trace", "summary", folder, "--json", *flags).stdout)
        assert (report["ranks"], report["messages"]["non_causal"]) == (11, left)
        assert report["repair_s"] == pytest.approx(size, abs=1e-6)


def test_summary_lists_routes_and_unmatched_messages():
    files = [shared_data(f"starpu/fxt/mpi4_same_tag/prof_file_user_{at}.gz") for at in (0, 1, 3)]
    lines = [line.split() for line in starloom("trace", "summary", *files).stdout.splitlines()]
    assert ["1", "->", "0", "5", "83.9", "MB"] in lines
    assert sum(line[:3] == ["2", "->", "0"] and "never" in line for line in lines) == 5


def test_names_cannot_act_on_the_terminal(tmp_path):
    header = {"distributedInfo": {"rank": 0}}
    file = kineto_file(tmp_path / "\x1b[2J.json", [*map(kernel, AWKWARD_NAMES), None], **header)
    result = starloom("trace", "summary", file)
    assert result.output.replace("\n", "").isprintable()
    assert len(result.stdout.splitlines()) == 3 + len(AWKWARD_NAMES)
    assert "[bold]" in result.stdout
    assert set(json.loads(starloom("trace", "summary", file, "--json").stdout)["tasks"]) == set(
        AWKWARD_NAMES
    )


@pytest.mark.parametrize(
    ("to", "count"), [("perfetto", 1), ("paje", 5), ("parquet", 19), ("dot", 1)]
)
def test_convert_names_what_it_wrote(file, tmp_path, to, count):
    result = starloom(
        "trace", "convert", file, "--to", to, "-o", tmp_path / "new" / "out", "--json"
    )
    written = sorted(str(path) for path in (tmp_path / "new").rglob("*") if path.is_file())
    assert sorted(json.loads(result.stdout)["files"]) == written
    assert len(written) == count


def test_bad_input_exits_with_2_and_a_cause(file, tmp_path):
    for arguments, cause in (
        (("summary", tmp_path / "absent", "--json"), "No such file"),
        (("summary", __file__), "not a trace"),
        (("convert", file, "--to", "pdf", "-o", tmp_path / "a"), "perfetto"),
        (("convert", file, "--to", "dot", "-o", tmp_path), "is a folder"),
        (("convert", file, "--to", "dot", "-o", file / "a"), "Can't write"),
    ):
        result = starloom("trace", *arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert cause in result.stderr


@pytest.mark.parametrize("command", [(), ("summary",), ("convert",)])
def test_help_has_an_example(command):
    assert "Example: starloom trace" in starloom("trace", *command, "--help").stdout
