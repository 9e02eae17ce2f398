"""`validate` on NumPy's own copy of BLAS, which takes 64-bit integers."""

import pytest
from support import run_python
from threadpoolctl import threadpool_info

AS_SCIPYS = """
    import ctypes
    from scipy.linalg import cython_blas

    wide = ctypes.CDLL({path!r})
    capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    cython_blas.__pyx_capi__["dgemm"] = capsule(wide["scipy_dgemm_64_"], None, None)

    from starloom.cli import main
    sys.argv[1:] = "validate", {conf!r}, "--device", "cpu"
    main()
"""


@pytest.mark.thorough
def test_validate_works_on_a_blas_with_64_bit_integers(tmp_path):
    wide = [p["filepath"] for p in threadpool_info() if "scipy_openblas64_" in p["filepath"]]
    if not wide:
        pytest.skip("NumPy is not from its wheel")
    conf = tmp_path / "short.conf"
    conf.write_text(
        "actions:\n- {name: a, module: gst, device: all, target_stress: 0.001, duration: 50,\n"
        "   matrix_size: 64, ops_type: dgemm}\n"
    )
    printed = run_python(AS_SCIPYS.format(path=wide[0], conf=str(conf))).stdout
    assert "PASS" in printed
