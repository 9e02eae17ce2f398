"""Stores, machines and configurations that are well formed and absurd."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
import targets
from targets import machine, starpu_bus, store_bytes, store_rows
from trace_samples import starloom

import starloom as sl
from starloom.models import Footprint, Key, Store, StoreWarning, Summary, cpu_hardware
from starloom.models.regression import SizeCurve
from starloom.models.starpu.model_file import read_model


@pytest.fixture
def edited(tmp_path):
    def edit(statement):
        store = store_rows.fill(tmp_path)
        with closing(sqlite3.connect(store.path)) as db, db:
            assert db.execute(statement).rowcount
        return store

    return edit


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE entries SET mean = 1e308",
        "UPDATE entries SET footprint = replace(footprint, '[[[[', '[[[[-')",
        "UPDATE entries SET footprint = replace(footprint, '<f8', '(9,)f8,a')",
        "UPDATE links SET bytes_per_s = 0",
        "UPDATE links SET source = NULL",
    ],
)
def test_a_store_with_an_impossible_row_is_set_aside(edited, statement):
    store = edited(statement)
    with pytest.warns(StoreWarning, match="set aside"):
        (store.links(), [store.load(key) for key, *_ in store.models()])


def test_a_store_whose_schema_claims_gigabytes_gives_a_warning(tmp_path):
    sound = next(store_bytes.seeds(tmp_path))
    # A row's length and header. Some builds of SQLite leave stale copies of it too.
    content = re.sub(b"(?s).{9}ta(?=blemodelsmodels)", b"\xff" * 11, sound)
    store = Store()
    store.path.write_bytes(content)
    with pytest.warns(StoreWarning, match="damaged|corrupt"):  # by the version of SQLite
        assert store.models() == []
    assert content in [file.read_bytes() for file in store.path.parent.glob("models.sqlite*")]


def test_a_store_does_not_write_what_it_would_not_read():
    store, key = Store(), Key("task", "body", "code", "hardware", "cpu")
    odd = [(Footprint.of_size(-1), Summary(1, 1.0)), (Footprint.of_size(1), Summary(1, 1e200))]
    store.add((key, *entry, False) for entry in [*odd, (Footprint.of_size(2), Summary(1, 1.0))])
    assert list(store.entries(key)) == [Footprint.of_size(2)]


def test_odd_dates_quantities_hashes_and_rates_do_no_harm(edited, tmp_path):
    store = edited("UPDATE models SET updated = 9e15")
    with closing(sqlite3.connect(store.path)) as db, db:
        db.execute("UPDATE models SET quantity = 'heat' WHERE task = 'scale'")
        db.execute("""UPDATE entries SET footprint = replace(footprint, 'print",', 'print",-')""")
        db.execute("UPDATE rates SET value = -5")
    listed = json.loads(starloom("models", "list", "--json").stdout)["models"]
    assert {(model["name"], model["updated"][:4]) for model in listed} == {("axpy", "9999")}
    assert starloom("models", "export", "axpy", "-o", tmp_path / "out").exit_code == 0
    assert read_model(tmp_path / "out").architectures
    assert store.rates(cpu_hardware(), "flops/float64") == [0.0]


@pytest.mark.thorough
def test_a_plot_leaves_out_a_cost_that_is_all_but_zero(edited, tmp_path):
    edited("UPDATE entries SET mean = 1e-310 WHERE footprint LIKE '%[[8]%'")
    result = starloom("models", "plot", "scale", "-o", tmp_path / "plot.svg")
    assert (result.exit_code, result.stderr) == (0, "")


@pytest.mark.thorough
def test_a_plot_of_costs_that_differ_only_by_rounding(edited, tmp_path):
    edited("UPDATE entries SET mean = 1.4049999563781057e-07, m2 = 5e-324")
    result = starloom("models", "plot", "scale", "-o", tmp_path / "plot.svg")
    assert (result.exit_code, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"= 4e9", b"= 1e-300", "a bandwidth must be 1 or more"),
        (b"seed = 7", b"a" + b'."b" . c' * 20_000 + b" = 7", "line 9: its values are nested"),
        (b"float64[10,10]", b"a8[1]", "expected a dtype"),
        (b"float64[10,10]", b"float64[0,%d]" % 10**30, "expected a dtype"),
    ],
    ids=["bandwidth", "dotted key", "old dtype", "length"],
)
def test_machine_files(tmp_path, old, new, cause):
    (tmp_path / "machine").write_bytes(next(machine.seeds(tmp_path)).replace(old, new))
    with pytest.raises(ValueError, match=cause):
        sl.Machine.load(tmp_path / "machine")


def test_a_cluster_has_a_million_cpus_at_most():
    with pytest.raises(ValueError, match="nodes times cpus"):
        sl.Machine(4096, nodes=4096, network=sl.Link(0, 1e9))


def test_a_machine_says_what_its_devices_must_be():
    with pytest.raises(TypeError, match=r"sl\.MachineDevice, not 'cuda'"):
        sl.Machine(4, ["cuda"])


def test_a_bandwidth_that_no_machine_file_could_hold(tmp_path):
    seed = next(starpu_bus.seeds(tmp_path))
    assert not targets.check(starpu_bus, seed.replace(b"6000", b"9e99"), tmp_path / "host")


def test_an_entry_larger_than_any_array_is_left_out_of_a_machine(tmp_path):
    *bus, model = next(starpu_bus.seeds(tmp_path)).split(starpu_bus.NEXT_FILE)
    model, count = re.subn(rb"(?m)^([0-9a-f]{8}\s+)\d+", rb"\g<1>%d" % 2**63, model, count=1)
    assert count
    assert targets.check(starpu_bus, starpu_bus.NEXT_FILE.join([*bus, model]), tmp_path / "host")


def test_aliases_of_a_long_text_count_by_its_length(tmp_path):
    text = f"a: &a {'1 ' * 100_000}\nactions:\n- module: gst\n  device: [{'*a, ' * 100_000}]"
    (tmp_path / "conf").write_text(text)
    result = starloom("validate", tmp_path / "conf", "--dry-run")
    assert result.exit_code == 2
    assert "aliases expand to" in result.stderr


def test_a_cost_that_is_all_but_zero_with_a_huge_deviation_predicts_zero():
    curve = SizeCurve({8: Summary(count=2, mean=1e-306, m2=1e6)})
    assert curve.predict(16).mean == 0
