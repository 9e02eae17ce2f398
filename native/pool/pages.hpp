// What the pool asks of the operating system. Where a request is not supported, it does nothing.
#pragma once

#include <cstddef>

namespace starloom::pages {

constexpr size_t kHugePage = 2 << 20;

size_t rounded_up(size_t bytes);

// Maps addresses that start on a huge page, and returns the first. `mapping` is what `unmap` takes.
// Null if the system refuses.
char* map(size_t bytes, void*& mapping);
// As `map`, for addresses of which few will get pages. The system sets no memory aside for them.
char* reserve(size_t bytes, void*& mapping);
// Makes whole pages of those as they were at first.
void reserve_again(char* data, size_t bytes);
void unmap(void* mapping, size_t bytes);

// As NumPy does for its large arrays, unless NUMPY_MADVISE_HUGEPAGE is 0. Returns whether it did.
bool prefer_huge(char* data, size_t bytes);
// Gives the whole pages of a range back to the system. They then read as zeros.
void discard(char* data, size_t bytes);
// Whether no page of a range from `map` is in memory. False if that can't be told.
bool are_absent(char* data, size_t bytes);
// Moves pages between two ranges from `map`, without copying or clearing them. Unmap `from` next.
void move(char* from, char* to, size_t bytes);
// The process's resident pages that belong to files. Zero if that can't be told.
size_t shared_resident_bytes();

}  // namespace starloom::pages
