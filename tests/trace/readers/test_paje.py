import gzip
from collections import Counter

import pytest
from outside import shared_data
from trace_samples import FXT_CASES, PAJE_CASES, expected, kinds, rows

import starloom as sl

HEADER = """\
# Fields are in an order of this file's own.
%EventDef PajeDefineContainerType a
%  Name string
%  ContainerType string
%EndEventDef
%EventDef PajeDefineStateType b
%  Name string
%  ContainerType string
%EndEventDef
%EventDef PajeCreateContainer c
%  Name string
%  Time date
%  Type string
%  Container string
%EndEventDef
%EventDef PajeSetState d
%  Value string
%  Container string
%  Type string
%  Time date
%EndEventDef
a Core 0
b Work Core
c "core one" 0 Core 0
"""
BODY = """\
d "second # é" "core one" Work 2.5e-1 # out of order
d first "core one" Work 0.1
d "" "core one" Work 1.25
"""
TASKS = [("first", 10**8, 25 * 10**7), ("second # é", 25 * 10**7, 125 * 10**7)]


def sample(case):
    return sl.trace.load(shared_data("starpu", "paje", case))


def dumped(case, kind):
    text = gzip.decompress(shared_data("starpu/paje", f"{case}.pj_dump.csv.gz").read_bytes())
    return [line.split(", ") for line in text.decode().splitlines() if line.startswith(kind)]


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "a.paje").write_bytes(content.encode() if isinstance(content, str) else content)
        return sl.trace.load(tmp_path / "a.paje")

    return load


@pytest.mark.parametrize("case", PAJE_CASES)
def test_a_sample_matches_its_answers(case):
    found, answers = sample(case).metadata.extra, expected("starpu", "paje")[case]
    assert found["event_definitions"] == answers["event_definitions"]
    if answers["pj_dump_accepts"]:
        assert found["entities"] == answers["pj_dump_rows"]


def test_states_links_and_variables_have_pj_dumps_values():
    def ns(text):
        return round(float(text) * 1e9)

    trace = sample("states.trace")
    spans = rows(trace.tasks, "name", "start", "end") + rows(trace.marks, "name", "start", "end")
    assert spans == [(r[7], ns(r[3]), ns(r[4])) for r in dumped("states.trace", "State")]

    trace = sample("links.trace")
    names = trace.workers["name"].to_pylist()
    links = rows(trace.messages, "from_rank", "to_rank", "sent", "received")
    assert [(names[a], names[b], *times) for a, b, *times in links] == [
        (r[7], r[8], ns(r[3]), ns(r[4])) for r in dumped("links.trace", "Link")
    ]

    for case in ("variables.trace", "ms.trace"):
        theirs = {(f"{r[1]} {r[2]}", ns(r[3])): float(r[6]) for r in dumped(case, "Variable")}
        ours = {(name, at): v for name, at, v in rows(sample(case).tracks, "name", "time", "value")}
        assert ours == pytest.approx(theirs, rel=1e-6, abs=16)  # pj_dump adds in single precision


@pytest.mark.thorough
@pytest.mark.parametrize("case", [case for case in FXT_CASES if case != "starvz_lu"])
def test_starpus_own_paje_gives_the_same_run_as_its_fxt(case):
    folder = shared_data("starpu", "fxt", case)
    paje, fxt = (sl.trace.load(path, repair=False) for path in (folder / "reference", folder))
    assert "truncated" not in kinds(paje)
    if dumped_rows := expected("starpu", "fxt", case)["starpu_fxt_tool"].get("pj_dump_rows"):
        assert paje.metadata.extra["entities"] == dumped_rows
    columns = "rank", "id", "name", "worker", "bytes", "footprint", "start", "end"
    assert sorted(rows(paje.tasks, *columns)) == [
        (*facts, pytest.approx(start, abs=2), pytest.approx(end, abs=2))
        for *facts, start, end in sorted(rows(fxt.tasks, *columns))
    ]
    for name, columns in (
        ("workers", ("rank", "worker", "name", "kind", "memory")),
        ("messages", ("from_rank", "to_rank", "tag", "bytes")),
        ("transfers", ("from_memory", "to_memory", "bytes", "kind", "start", "end")),
    ):
        assert Counter(rows(paje.table(name), *columns)) == Counter(rows(fxt.table(name), *columns))


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "  \n\n\t").encode("utf-16"),
        lambda text: text.rstrip().encode(),
        lambda text: gzip.compress(text.encode()),
    ],
    ids=["plain", "windows", "mac", "spaced", "unterminated", "gzip"],
)
def test_the_header_defines_the_lines(load, save):
    trace = load(save(HEADER + BODY))
    assert rows(trace.tasks, "name", "start", "end")[:2] == TASKS
    assert rows(trace.workers, "name") == [("core one",)]
    assert kinds(trace) == ["unit"]


@pytest.mark.parametrize("last", ["d", 'd third "core', 'd third "core one" Work'])
def test_a_truncated_file_gives_what_it_holds(load, last):
    trace = load(HEADER + BODY + last)
    assert rows(trace.tasks, "name", "start", "end")[:2] == TASKS
    assert "truncated" in kinds(trace)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("z 1 2", "event 'z' is not defined"),
        ("d x", "SetState needs 4 fields, and has 1"),
        ("d x elsewhere Work 1", "the container 'elsewhere' was never created"),
        ('d x "core one" Work 1,5', ".*'1,5'"),
        ('d x "core one" Work nan', "nan is out of range"),
        ('d x "core one" Work 1e999999999', ".* is out of range"),
    ],
)
def test_a_bad_line_is_named(load, line, cause):
    with pytest.raises(sl.trace.TraceError, match=rf"a\.paje, line 25: {cause}"):
        load(f"{HEADER}{line}\n{BODY}")


@pytest.mark.parametrize("ours", [False, True])
def test_a_file_cut_inside_a_task_does_not_invent_its_end(load, tmp_path, ours):
    file = shared_data("starpu/paje/mpi4_same_tag.sorted.trace")
    if ours:
        file = sl.trace.write(sl.trace.load(file), tmp_path, "paje")[0]
    text = file.read_text()
    trace = load(text[: text.index("\n", text.rindex("\n20\t") + 1) + 1])
    assert (len(trace.tasks), kinds(trace)) == (29, ["truncated"])


def switched(*lines):
    """A whole trace of StarPU's with these lines in place of its own after the containers."""
    header = "".join(
        f"%EventDef Paje{kind} {number}\n"
        + "".join(f"% {f} string\n" for f in fields)
        + "%EndEventDef\n"
        for number, (kind, *fields) in enumerate(
            [
                ("DefineStateType", "Alias", "Name"),
                ("DefineEntityValue", "Type", "Name"),
                ("CreateContainer", "Time", "Name", "Type", "Container"),
                ("SetState", "Time", "Container", "Type", "Value"),
                ("NewEvent", "Time", "Container", "Type", "Value"),
            ]
        )
    )
    made = [
        '0 WS "Worker State"',
        "2 0 p Program 0",
        "2 0 t Thread p",
        "2 0 CPU0 Worker t",
    ]
    events = [
        f"4 {time} p prog_event {name}_profiling"
        if name in ("start", "stop")
        else f"3 {time} CPU0 WS {name}"
        for time, name in map(str.split, lines)
    ]
    return header + "\n".join([*made, *events])


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_trace_that_was_stopped_on_purpose_is_whole(load, ending):
    lines = ["1 start", "2 solve", "7 Idle", "8 stop"]
    trace = load(switched(*lines) + ending)
    assert (rows(trace.tasks, "start", "end"), kinds(trace)) == ([(2e6, 7e6)], [])
    assert kinds(load(switched(*lines, "9 start", "10 solve") + ending)) == ["truncated"]


def test_a_pause_in_profiling_is_not_idle_time_and_no_task_lasts_through_it(load):
    trace = load(switched("2 solve", "7 stop", "900 start", "901 solve", "904 Idle", "905 stop"))
    result = sl.trace.explain(trace)
    assert result.makespan_s == result.tasks[0]["total_s"] == pytest.approx(0.008)
    assert sl.trace.summary(trace)["makespan_s"] == 0.008
