#pragma once

#include <unordered_map>

#include "python/python.hpp"

namespace starloom {

// What is known of classes, modules or code objects, for as long as each lives. It is never
// destroyed, and no value may refer to its key. The GIL guards it.
class WeakCache {
  public:
    template <class Make>
    nb::object get(PyObject* key, Make&& make) {
        if (auto known = entries_.find(key); known != entries_.end()) return known->second.value;
        const nb::object value = make();
        nb::object forget =
            nb::cpp_function([this, key](nb::handle) { entries_.extract(key); }, locked);
        Entry entry{checked(PyWeakref_NewRef(key, forget.ptr())), value};
        std::swap(entries_[key], entry);
        return value;
    }

    void clear() { std::ignore = std::exchange(entries_, {}); }

  private:
    struct Entry {
        nb::object reference;
        nb::object value;
    };

    std::unordered_map<PyObject*, Entry> entries_;
};

}  // namespace starloom
