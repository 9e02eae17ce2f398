// Cuts a kernel that is too large for the device along its first axis. Each piece is uploaded to
// one block, computed there and downloaded. A fusion's positions never depend on each other, so
// the pieces don't either.
#pragma once

#include <optional>

#include "array/device_code.hpp"

namespace starloom::array {

class Streaming {
  public:
    struct Transfer {
        Memory* memory;
        Range range;
        int64_t at;  // in the block
    };
    struct Piece {
        int64_t rows = 0;
        int64_t bytes = 0;  // of the block that is enough for it and all later ones
        std::vector<Transfer> uploads{}, downloads{};
        std::vector<int64_t> offsets{};  // in the block, for each pointer
    };

    // None if no piece fits. The code must outlive it.
    static std::optional<Streaming> of(DeviceCode& code, int64_t most_bytes);

    int64_t rows() const { return rows_; }
    bool has_begun() const { return done_; }
    bool has_ended() const { return done_ == along_; }
    Piece next() const;
    // Sets the code's shape to that of the next piece, which then counts as done.
    void advance();

  private:
    explicit Streaming(DeviceCode& code);
    int64_t boxes_of_next() const { return std::min(at_once_, along_ - done_); }
    int64_t rows_of_next() const { return std::min(at_once_ * side_, rows_ - done_ * side_); }

    DeviceCode* code_;
    int64_t rows_, side_, boxes_;
    int64_t along_, at_once_, done_ = 0;  // in boxes along the first axis
};

}  // namespace starloom::array
