"""pandas' frames and series."""

import numpy as np
import pytest
from data.sequential import are_ordered, each, sequential, step
from outside import module

import starloom as sl

pytestmark = pytest.mark.thorough


@pytest.fixture
def pd():
    return module("pandas")


COLUMNS = each(
    numbers=lambda pd: [1.5, 2.5, 4.0],
    strings=lambda pd: ["a", "b", None],
    objects=lambda pd: pd.array([(1,), "b", 3], object),
    categories=lambda pd: pd.Categorical(["a", "b", "c"]),
    nullable=lambda pd: pd.array([1, None, 3], "Int64"),
    booleans=lambda pd: pd.array([True, None, False], "boolean"),
    dates=lambda pd: pd.date_range("2020", periods=3).array,
    zoned=lambda pd: pd.date_range("2020", periods=3, tz="UTC").array,
    periods=lambda pd: pd.period_range("2020", periods=3, freq="D").array,
    intervals=lambda pd: pd.interval_range(0, 3).array,
)
SHAPES = each(
    series=lambda pd, column: pd.Series(column, name="x", index=[*"abc"], copy=True),
    frame=lambda pd, column: pd.DataFrame({"x": column, "n": [1, 2, 3], "y": [0.5, 1, 2]}),
)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("column", COLUMNS)
@sequential
def test_a_table_is_ordered(run, pd, shape, column):
    @run.task
    def move(table: sl.InOut, i):
        table.iloc[i] = table.iloc[i + 1]

    table = shape(pd, column(pd))
    return [(run.task(repr)(table), move(table, i)) for i in range(2)], table


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("column", COLUMNS)
@sequential
def test_a_reader_may_do_all_that_changes_no_value(run, pd, shape, column):
    def changes_a_copy(table):
        table = table.copy(deep=False)
        table.iloc[0] = table.iloc[1]
        return table

    def changes_a_slice(table):
        rows = table.iloc[:2]
        rows.iloc[0] = rows.iloc[1]
        return rows

    reads = [
        lambda t: (t.describe(), t.isna(), t.T, str(t.to_numpy()), t.value_counts(), t.shift()),
        lambda t: (t.groupby([0, 0, 1]).first(), t.drop_duplicates(), pd.concat([t, t])),
        lambda t: t,
        lambda t: t.iloc[1:],
    ]
    if int(pd.__version__.split(".")[0]) >= 3:
        reads += [changes_a_copy, changes_a_slice]
    table = shape(pd, column(pd))
    return [run.task(read)(table) for read in reads], table


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("column", COLUMNS)
@sequential(or_refuses="victim")
def test_an_undeclared_change(run, pd, shape, column):
    def move(victim, i):
        victim.iloc[i] = victim.iloc[i + 1]

    table = shape(pd, column(pd))
    for i in range(2):
        run.task(move)(table, i)
    return table


@sequential
def test_tasks_add_and_replace_columns(run, pd):
    @run.task
    def derive(table: sl.InOut, name):
        table[name] = table.sum(axis=1)
        table["x"] *= 2
        table.loc[len(table)] = 1

    table = pd.DataFrame({"x": [1, 2, 3]})
    return [(derive(table, name), run.task(repr)(table)) for name in "abc"], table


@sequential(or_refuses="victim")
def test_an_undeclared_column(run, pd):
    table = pd.DataFrame({"x": [1, 2, 3]})
    run.task(lambda victim: victim.insert(1, "y", 2))(table)
    return table


@sequential
def test_columns_labels_and_attributes_are_those_at_the_call(run, pd):
    table, look, seen = pd.DataFrame({"x": [1, 2]}), run.task(lambda t: f"{t} {t.attrs}"), []
    for k in range(3):
        table["x"], table[f"c{k}"], table.attrs["k"] = [k, k], k, k
        table.index.name = f"index{k}"
        seen.append(look(table))
    return seen


@sequential
def test_a_frame_is_ordered_with_the_array_that_it_wraps(run, pd):
    x = np.arange(6).reshape(3, 2)
    table, total = pd.DataFrame(x, copy=False), run.task(lambda t: t.sum())
    return [(run.task(step)(x), total(table), total(table[1])) for _ in range(2)]


@sequential
def test_a_write_to_a_frame_leaves_an_earlier_column_alone(run, pd):
    @run.task
    def clear(table: sl.InOut):
        table.iloc[0, 0] = 0

    table = pd.DataFrame({"x": [1, 2]})
    column, total = table["x"], run.task(lambda column: column.sum())
    return total(column), clear(table), total(column), table


@sequential
def test_groups_windows_and_indexes(run, pd):
    table = pd.DataFrame({"key": [*"aab"], "x": [1, 2, 3]}, pd.date_range("2020", periods=3))
    mean = run.task(lambda x: x.mean())
    views = table.groupby("key"), table.groupby("key")["x"], table["x"].rolling(2), table.index
    return [repr(run.value(mean(view))) for view in (*views, table["x"].resample("2D"))]


@sequential
def test_sampling_draws_from_numpys_generator(run, pd):
    run.task(lambda: np.random.seed(1))()  # noqa: NPY002
    series = pd.Series(range(50))
    return [run.task(lambda series: series.sample(3))(series) for _ in range(3)]


def test_readers_of_a_table_are_independent(pd):
    table = pd.DataFrame({"x": [1, 2], "c": pd.Categorical([*"ab"]), "s": [*"ab"]})
    assert not are_ordered(table, table, sl.In, sl.In)
    assert not are_ordered(table, table.copy())
