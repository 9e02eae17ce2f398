"""Traces whose checksums are right and whose content is not."""

import re

import pytest
import targets
from targets import fxt, paje, recording
from trace_samples import starloom

import starloom as sl


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    return targets.seeds(recording, tmp_path_factory.mktemp("seeds"))[1].decode()


@pytest.fixture
def edited(simulated, tmp_path):
    def edit(pattern, new):
        text, count = re.subn(pattern, new, simulated, count=1)
        assert count
        (tmp_path / "run").write_bytes(recording.encode(text.encode()))
        return tmp_path / "run"

    return edit


def refusal(*arguments):
    result = starloom(*arguments)
    assert result.exit_code == 2, result.output
    return result.stderr


@pytest.mark.parametrize(
    ("pattern", "new", "cause"),
    [
        ('"ranks":1', '"ranks":1e9', "header has 1000000000.0 as its `ranks`"),
        ('"ranks":1', '"ranks":4294967296', "`ranks`"),
        ('"rank":0', '"rank":1', "rank 1 of 1"),
        ('"switch_interval_s":[^,]*', '"switch_interval_s":[]', "`switch_interval_s`"),
        ('"kind":"cpu","memory":0', '"kind":"cpu"', "worker has no `memory`"),
        ("DECL {", "DECL {{", "not valid JSON"),
        (r"TASK 2( \d+){5}", f"TASK 2 1 1 1 1 {2**62}", "over 73 years"),
        (r"TASK 1 \d+", f"TASK 1 {-(2**63)}", "its clock reads"),
        (r"REGN 1 0 \d+", f"REGN 1 0 {2**63 - 1}", "over 4 EiB"),
        (r"TASK 2 ", f"TASK {2**64 - 1} ", "a task has the id"),
    ],
)
def test_an_impossible_value_is_named(edited, tmp_path, pattern, new, cause):
    path = edited(pattern, new)
    assert cause in refusal("trace", "convert", path, "--to", "parquet", "-o", tmp_path / "out")


def test_values_that_can_be_left_out_are(edited):
    tasks = sl.trace.load(edited(r"TASK 2( \d+){5}", "TASK 2 1 1 1 51 1")).tasks
    assert (tasks["start"][1].as_py(), tasks["end"][1].as_py()) == (50, 50)
    tasks = sl.trace.load(edited('"flops":[^}]*', '"flops":1e308')).tasks
    assert tasks["flops"].to_pylist()[:2] == [None, 1e6]
    assert sl.trace.load(edited(r"REGN 1 0 \d+", "REGN 1 0 -5")).data["bytes"][0].as_py() is None


def test_millions_of_missing_ranks_are_not_counted_out(edited):
    (note,) = sl.trace.load(edited('"rank":0,"ranks":1', '"rank":2,"ranks":16777216')).notes
    assert note.message == "Missing ranks 0-1, 3-16777215 of 16777216."


@pytest.mark.parametrize(
    ("pattern", "new", "cause"),
    [
        (',"terms":..', "", "has no `terms`"),
        ('"<f8"', '"<fWAIT8"', "`arrays`"),
        ('"window":[^,]*', '"window":"8"', "`window`"),
        ("TASK 2 ", "TASK 1 ", "two tasks have one id"),
        (r"TASK 2( \d+){5}", f"TASK 2 1 1 1 1 {-(2**62)}", "impossible time"),
        (r"REGN 1 0 \d+", "REGN 1 0 -800", "impossible size"),
        (r"RQST (\d+) \d+", r"RQST \1 31", "no known kind"),
        (r"ACCS \d+", "ACCS 15", "no known mode"),
    ],
)
def test_a_replay_names_what_it_cannot_use(edited, pattern, new, cause):
    assert cause in refusal("simulate", edited(pattern, new))


@pytest.mark.parametrize("edit", [(r"ACCS 60 \d+", "ACCS 60 99"), ("RQST .*", "RQST 5 132 99")])
def test_a_replay_may_reduce_into_a_region_that_was_never_declared(edited, edit):
    assert starloom("simulate", edited(*edit)).exit_code == 0


def test_messages_of_unknown_size_are_explained(tmp_path):
    (tmp_path / "trace").write_bytes(next(paje.seeds(tmp_path)).replace(b" 64 ", b" data "))
    result = sl.trace.explain(tmp_path / "trace")
    assert "2 messages of unknown size." in str(result)
    assert "1 messages, unknown size" in result.html()


def test_a_file_of_blank_lines_is_refused(tmp_path):
    (tmp_path / "trace").write_text("\n" * 70_000)
    assert "not a trace" in refusal("trace", "summary", tmp_path / "trace")


def test_a_barrier_at_an_impossible_time(tmp_path):
    for rank, text in enumerate(list(fxt.seeds(tmp_path))[1].split(fxt.NEXT_FILE)):
        (tmp_path / f"{rank}").write_bytes(fxt.encode(text.replace(b"99 3000", b"99 %d" % 2**62)))
    assert "over 73 years" in refusal("trace", "summary", tmp_path)


@pytest.mark.parametrize(
    ("pattern", "new"),
    [(r"(SYNC \d \d+) ", r"\1 400000000000000"), ("SEND ", "SEND 100000000000000")],
)
def test_ranks_whose_clocks_are_years_apart(tmp_path, pattern, new):
    _, path = recording.ranks(tmp_path)
    text = re.sub(pattern, new, recording.decode(path).decode())
    path.write_bytes(recording.encode(text.encode()))
    assert "over a year from the others" in refusal("trace", "summary", tmp_path)


@pytest.mark.parametrize(("reading", "tiny"), [(" 2.5", " 1e-315"), (" 40.0 ", " 1e-310 ")])
def test_energy_that_is_all_but_zero_gives_no_efficiency(tmp_path, reading, tiny):
    for path in recording.ranks(tmp_path):
        text = recording.decode(path).decode().replace(reading, tiny)
        text = re.sub("METR .* 2.5\n", "", text)  # which would stand in place of the power curve
        path.write_bytes(recording.encode(text.encode()))
    explanation = sl.trace.explain(sl.trace.load(tmp_path))
    explanation.save(tmp_path / "report.html")
    (on_cpu,) = (row for row in explanation.to_dict()["tasks"] if row["device"] == "cpu")
    assert 0 < on_cpu["mean_joules"] < 1e-300
    assert on_cpu["gflop_per_joule"] is None
