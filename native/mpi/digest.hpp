// Hashes of plain data that are the same in every process. They depend on no address, on no layout
// in memory, and not on the order of a set or a dict.
#pragma once

#include <functional>

#include "mpi/survey.hpp"
#include "python/hashing.hpp"

namespace starloom::mpi {

// SplitMix64's finaliser.
constexpr uint64_t mix(uint64_t hash, uint64_t value) {
    uint64_t x = (hash ^ value) + 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

inline uint64_t hash_of_text(nb::handle text) {
    return hash_bytes(PyUnicode_DATA(text.ptr()), text_bytes(text.ptr()), 's');
}

// For an object that has no node in a description.
uint64_t hash_of_constant(nb::handle object);
// The same as `hash_of_value`. It lets go of the GIL for a large one.
uint64_t hash_of_array(PyArrayObject* array);

class Hasher {
  public:
    // `contents(node)` hashes what a description does not show: that of an array, a long text, a
    // generator, a future, sl.empty data or another library's array.
    Hasher(const Description& description, std::function<uint64_t(int)> contents)
        : description_(description), contents_(std::move(contents)) {}

    uint64_t of(int node);
    // `contents` may set some. After `of`, they are those that were set for anything in that node.
    unsigned flags = 0;

  private:
    struct Mark {
        uint64_t hash = 0;  // which it keeps while a cycle leads back to it
        unsigned flags = 0;
        bool is_reached = false;
    };

    uint64_t of_node(int node);
    uint64_t of_parts(int node) const;

    const Description& description_;
    const std::function<uint64_t(int)> contents_;
    std::vector<Mark> marks_;
};

using Digested = std::pair<uint64_t, int64_t>;  // a hash, and roughly the size in bytes
// For a value that nothing is changing.
Digested digest(nb::handle value);
inline uint64_t hash_of_value(nb::handle value) { return digest(value).first; }

}  // namespace starloom::mpi
