import pytest
from doubles.fake_meters import ScriptedMeter, installed


@pytest.fixture(autouse=True)
def _no_real_cpu_meter(tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path / "sys"))


@pytest.fixture
def meter():
    with installed(ScriptedMeter(idle_w=20, period_s=0.1)) as made:
        yield made


@pytest.fixture
def quick_meter(monkeypatch):
    """Lets a calibration take half a second."""
    monkeypatch.setattr("starloom.metering.calibration._LEAST_S", 0.3)
    monkeypatch.setattr("starloom.metering.calibration._SETTLE_S", 0)
    with installed(ScriptedMeter(idle_w=20, period_s=0.001)) as made:
        yield made
