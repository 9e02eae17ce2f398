// Finds the loop that NumPy would run. Python works each case out once; see starloom.arrays.loops.
#pragma once

#include "array/exceptions.hpp"
#include "python/arrays/array.hpp"

namespace starloom::arrays {

// Beside NumPy's type numbers: Python's own numbers, which adapt to the other operands.
enum WeakType { kPythonInt = kTypeCount, kPythonFloat, kPythonComplex };

// Constant once it is checked, and never freed.
struct Resolution {
    bool is_usable = false;
    int types[array::kMostLoopArguments] = {};  // the inputs', and then the outputs'
    array::Loop loops[2];                       // for each output
    bool needs_natural_exponent = false;        // its loop would raise for a negative one
    bool takes_no_broadcast = false;            // its bits depend on how NumPy would buffer that
};

// A ufunc, or `numpy.where`. The GIL guards it.
class Ufunc {
  public:
    static Ufunc& of(PyObject* object);

    PyObject* object() const { return object_.ptr(); }
    // Null if only NumPy's own code will do. It may run Python.
    const Resolution* resolve(std::span<const int> types) {
        uint32_t key = 0;
        for (int type : types) key = key << 8 | (type + 1);
        if (key != latest_key_) find(key, types);
        return latest_->is_usable ? latest_ : nullptr;
    }

  private:
    void find(uint32_t key, std::span<const int> types);

    nb::object object_;
    uint32_t latest_key_ = 0;
    const Resolution* latest_ = nullptr;
    std::vector<std::pair<uint32_t, Resolution*>> known_;
};

// Null if only NumPy's own code will do. The types must differ.
const array::Loop* cast_between(int from, int to);
inline bool is_same_type(int a, int b) { return a == b || PyArray_EquivTypenums(a, b); }

// Call these around a loop. The second warns or raises as NumPy's error state says.
void clear_float_errors();
void give_float_errors(const char* name);
// The same for these flags of NumPy's.
void give_float_errors(const char* name, int flags);

// Does both around `run`. Reading the flags costs as much as a small operation. So one that can be
// repeated clears them only if it finds some, and then runs again to see whose they are.
void run_watched(const char* name, bool can_repeat, auto&& run) {
    if (can_repeat && (run(), !array::take_exceptions())) return;
    if (!can_repeat) clear_float_errors();
    run();
    give_float_errors(name);
}

void import_ufuncs();

}  // namespace starloom::arrays
