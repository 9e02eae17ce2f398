// Brings the elements of split arrays to every rank, for code that has no distributed form. All of
// it is collective. `cause` says in a report, or in an error, who wanted them.
#pragma once

#include "python/arrays/ranks/job.hpp"

namespace starloom::arrays::ranks {

// Fills in the array's own elements. Its buffer stays split.
void gather(Array& array, const char* cause);
// The buffer becomes an ordinary one, until a large operation splits it again.
void make_whole(Array& array, const char* cause);
// Does so to all buffers. If it need not, it leaves out those that there is no room for.
void make_all_whole(const char* cause, bool must);

// Null if the buffer has become an ordinary one instead.
nb::object read_element(Array& array, int64_t offset);

// NumPy's own code may use a plain view of the array between these two. The first is false if the
// buffer has become an ordinary one instead. If the call has failed, the second is not collective.
bool open_view(Array& array, bool for_writing, const char* cause);
void close_view(Array& array, bool for_writing, const char* cause, bool has_failed);

// Gives back the pages of outdated copies, if they are many. It is not collective.
void trim(Array& array);

}  // namespace starloom::arrays::ranks
