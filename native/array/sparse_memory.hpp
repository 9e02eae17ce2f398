// Memory for a buffer that is split among ranks. It has the addresses of the whole buffer, so that
// views work as they do in one process, but only the pages that this rank touches.
//
// It is not the pool's, whose budget would count all the addresses. Whoever guards the log guards
// it.
#pragma once

#include "array/buffer.hpp"

namespace starloom::array::sparse {

// Throws std::bad_alloc.
Memory* allocate(size_t bytes, Part part, bool zeroed);
// Keeps the pages for the next buffer with the same part, until another needs the room.
void release(const Memory& memory);
void free_idle();

}  // namespace starloom::array::sparse
