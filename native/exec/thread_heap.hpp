// glibc gives each thread a heap, and keeps up to 64 MiB of freed memory at its top even after the
// thread has ended. Only a later thread can use that, and `malloc_trim` does not reach it.
#pragma once

namespace starloom {

// Gives the free pages of this thread's heap back to the system. Does nothing without glibc.
void release_thread_heap();

}  // namespace starloom
