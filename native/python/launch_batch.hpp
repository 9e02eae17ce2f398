// A batch of short launches on one device, which share one event and one record in Python.
//
// Once a task has left its arrays ready on the device, a following one that uses them in no
// stronger way changes nothing that the coherence code knows. It simply joins the open
// batch, and Python's bookkeeping, which costs more than a small kernel, is skipped.
#pragma once

#include <algorithm>
#include <vector>

#include "python/python.hpp"

namespace starloom {

struct LaunchBatch {
    // A host view, described so as not to keep it alive, and its replica.
    struct Ready {
        void* data;
        std::vector<npy_intp> shape_and_strides;
        nb::object dtype;
        nb::object device_array;
        nb::object replica;
        bool writable;

        bool matches(PyArrayObject* array) const {
            const size_t ndim = PyArray_NDIM(array);
            const npy_intp* mine = shape_and_strides.data();
            return data == PyArray_DATA(array) && shape_and_strides.size() == 2 * ndim &&
                   dtype.ptr() == reinterpret_cast<PyObject*>(PyArray_DESCR(array)) &&
                   std::equal(mine, mine + ndim, PyArray_DIMS(array)) &&
                   std::equal(mine + ndim, mine + 2 * ndim, PyArray_STRIDES(array));
        }
    };
    static constexpr size_t kMaxReady = 64;

    // Python fills it while the batch is open, and calls `forget` before it changes any replica
    // on this device.
    std::vector<Ready> ready;
    bool time_all = false;    // each launch is being profiled
    nb::object tokens;        // the list of the open batch's jobs, or null if it is closed
    nb::object used_slot;     // the descriptor of `Replica.used`, which spares a look-up
    uint64_t generation = 0;  // a task may join only if this has not changed during its body
    int budget = 0;           // tasks until one has to be timed again
    double estimated_s = 0;   // the device's time for all tasks that were not timed

    void forget() {
        ++generation;
        std::vector<Ready>().swap(ready);
    }

    Ready* find(PyArrayObject* array) {
        auto found = std::ranges::find_if(ready, [&](const Ready& r) { return r.matches(array); });
        return found == ready.end() ? nullptr : &*found;
    }

    // Python calls this for each array of a short task, so that the next tasks can find it.
    void offer(PyArrayObject* array, nb::object device_array, nb::object replica, bool writable) {
        if (!used_slot) used_slot = replica.type().attr("used");
        if (Ready* known = find(array)) {
            known->writable |= writable;
        } else if (tokens && ready.size() < kMaxReady) {
            std::vector<npy_intp> axes(PyArray_DIMS(array),
                                       PyArray_DIMS(array) + PyArray_NDIM(array));
            axes.insert(axes.end(), PyArray_STRIDES(array),
                        PyArray_STRIDES(array) + PyArray_NDIM(array));
            ready.push_back({PyArray_DATA(array), std::move(axes),
                             nb::borrow(reinterpret_cast<PyObject*>(PyArray_DESCR(array))),
                             device_array, replica, writable});
        }
    }

    // Python calls this before it records the batch's event, so that no task joins too late.
    void close(nb::handle its_tokens) {
        if (tokens.is(its_tokens)) open({});
    }

    void open(nb::object new_tokens) {
        tokens = std::move(new_tokens);
        forget();
    }

    // False if no batch is open.
    bool join(nb::handle token) {
        if (tokens && PyList_Append(tokens.ptr(), token.ptr()) < 0) throw nb::python_error();
        return tokens.is_valid();
    }
};

}  // namespace starloom
