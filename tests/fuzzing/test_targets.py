"""The fuzz targets still work, and still accept their seeds."""

import pytest
import targets


@pytest.mark.parametrize("name", targets.NAMES)
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_target_accepts_its_seeds(name, whole, tmp_path):
    target = targets.find(name)
    seeds = targets.seeds(target, tmp_path / "seeds")
    assert seeds
    for seed in seeds if whole else seeds[:1]:
        assert targets.check(target, seed, tmp_path / "input", quick=seed != seeds[0] or not whole)
