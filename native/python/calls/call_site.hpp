// Finds the Python instruction that is calling a task.
#pragma once

#include "python/python.hpp"

#if PY_VERSION_HEX < 0x030C0000
#include <internal/pycore_frame.h>
#endif

namespace starloom {

// PyEval_GetFrame makes an object for the caller's frame, which adds a tenth to an empty task.
// So the interpreter's own frame is read, on the versions where that is tested.
inline void read_call_site(nb::object& code, int& instruction) {
#if PY_VERSION_HEX < 0x030C0000
    if (_PyInterpreterFrame* frame = PyThreadState_Get()->cframe->current_frame) {
        code = nb::borrow(reinterpret_cast<PyObject*>(frame->f_code));
        instruction = _PyInterpreterFrame_LASTI(frame) * sizeof(_Py_CODEUNIT);
    }
#elif PY_MINOR_VERSION == 14
    if (_PyInterpreterFrame* frame = PyThreadState_Get()->current_frame) {
        code = nb::steal(PyUnstable_InterpreterFrame_GetCode(frame));
        instruction = PyUnstable_InterpreterFrame_GetLasti(frame);
    }
#else
    if (PyFrameObject* frame = PyEval_GetFrame()) {
        code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
        instruction = PyFrame_GetLasti(frame);
    }
#endif
}

}  // namespace starloom
