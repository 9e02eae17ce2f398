#pragma once

#include <unordered_map>

#include "python/python.hpp"

namespace starloom {

// What is known of classes, modules or code objects, for as long as each lives. It is never
// destroyed, and no value may refer to its key. The GIL guards it.
class WeakCache {
  public:
    nb::object find(PyObject* key) const {
        auto entry = entries_.find(key);
        return entry == entries_.end() ? nb::object() : entry->second.value;
    }

    void put(PyObject* key, nb::object value) {
        nb::object forget =
            nb::cpp_function([this, key](nb::handle) { entries_.extract(key); }, locked);
        Entry entry{checked(PyWeakref_NewRef(key, forget.ptr())), std::move(value)};
        std::swap(entries_[key], entry);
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
