"""The chart in the README is drawn from the saved results."""

import pytest
from support import ROOT

PRINTED = """A CPU, 2 cores, preset M

             NumPy ms  ours ms  ours  first  Numba warm  Numba first  JAX warm  JAX first  rounds
adi              10.0      5.0  2.00   1.00        4.00         0.00      8.00       0.50       7  close
gemm             10.0      5.0  2.00   1.00           -            -      8.00       0.50       7  close
lu               10.0      5.0  9.00   9.00        9.00         9.00      9.00       9.00       7  WRONG
mvt          FAILED, or ran out of time
"""  # noqa: E501


@pytest.mark.thorough
def test_the_chart_has_only_kernels_that_all_ran_rightly(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import charts

    speeds = {column: each["adi"] for column, each in charts.common_speeds(PRINTED).items()}
    assert list(speeds.values()) == [2, 1, 4, 0.005, 8, 0.5]
    assert list(charts.common_speeds(PRINTED)["ours"]) == ["adi"]
    charts.draw_npbench(PRINTED, tmp_path / "chart.svg")
    assert "the 1 NPBench kernels" in (tmp_path / "chart.svg").read_text()
    with pytest.raises(ValueError, match="--peers"):
        charts.common_speeds(PRINTED.replace("8.00", "-"))
