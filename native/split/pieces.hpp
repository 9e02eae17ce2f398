// Cuts the bytes of a view by the ranks that own them. Addresses count from the buffer's start.
#pragma once

#include <vector>

#include "engine/layout.hpp"
#include "split/spread.hpp"

namespace starloom::split {

int64_t bytes_in(const Layout& layout);
// At most those of the pages that it touches.
int64_t room_for(const Layout& view);
// The view without the axes that only go from plane to plane.
Layout within_plane(Layout view, const Home& home);

// Adds the owners of the view's bytes, and perhaps some others.
void find_owners(const Layout& view, const Home& home, std::vector<int>& owners);
// Adds the part of the view that `owner` has. With `widens`, a piece may grow to whole rows, so
// that one copy of a halo serves all the views of a stencil.
void find_pieces(const Layout& view, const Home& home, int owner, bool widens,
                 std::vector<Layout>& pieces);
// Adds parts of at most `most` bytes that make up the view.
void find_chunks(const Layout& view, int64_t most, std::vector<Layout>& chunks);

// These copy between a view of the buffer at `data` and contiguous bytes.
void pack(char* to, const char* data, const Layout& view);
void unpack(char* data, const Layout& view, const char* from);

}  // namespace starloom::split
