#include "array/sweep.hpp"

namespace starloom::array {
namespace {

class Sweep {
  public:
    Sweep(const Kernel& kernel, const Chain& chain, const Block& block, char* const* values,
          char* spills)
        : kernel_(kernel),
          chain_(chain),
          block_(block),
          values_(values),
          spills_(spills),
          extents_(block.extents) {
        thread_local std::vector<Row> rows;
        if (rows.size() < chain.operands.size()) rows.resize(chain.operands.size());
        rows_ = rows.data();
    }

    // Cuts the block where a rolled stream wraps round, along this axis and those inside it.
    void cut(int d) {
        if (d == block_.ndim) return run_piece();
        for (int64_t& at = at_[d] = 0; at < block_.extents[d]; at += extents_[d]) {
            extents_[d] = block_.extents[d] - at;
            for (const Chain::Operand& operand : chain_.operands) {
                if (operand.stream < 0) continue;
                const int64_t ahead =
                    kernel_.streams[operand.stream].extra[d] - block_.start[d] - at;
                if (ahead > 0) extents_[d] = std::min(extents_[d], ahead);
            }
            cut(d + 1);
        }
    }

    // As many inner axes as can be become the columns, and then as many as can be the rows.
    void run_piece() {
        int d = block_.ndim - 1;
        columns_ = extents_[d--];
        auto continues = [&](auto&& expected) {
            return extents_[d] == 1 ||
                   std::ranges::all_of(chain_.operands, [&](const auto& operand) {
                       return stride_of(operand, d) == expected(operand);
                   });
        };
        while (d >= 0 && continues([&](const auto& operand) { return operand.step * columns_; }))
            columns_ *= extents_[d--];
        row_axis_ = std::max(d, 0);
        row_count_ = d < 0 ? 1 : extents_[d--];
        while (d >= 0 && continues([&](const auto& operand) {
                   return stride_of(operand, row_axis_) * row_count_;
               }))
            row_count_ *= extents_[d--];

        const int outer = d;
        Extents at = at_;
        do {
            call(at);
            for (d = outer; d >= 0 && ++at[d] == at_[d] + extents_[d]; --d) at[d] = at_[d];
        } while (d >= 0);
    }

  private:
    int64_t stride_of(const Chain::Operand& operand, int d) const {
        return operand.stream < 0 ? block_.packed[d] * operand.step
                                  : kernel_.streams[operand.stream].strides[d];
    }

    void call(const Extents& at) {
        int64_t position = 0;
        for (int d = 0; d < block_.ndim; ++d) position += at[d] * block_.packed[d];
        Row* row = rows_;
        for (const Chain::Operand& operand : chain_.operands) {
            row->stride = stride_of(operand, row_axis_);
            row++->first = operand.stream < 0 ? values_[operand.value] + position * operand.step
                                              : address_in(kernel_.streams[operand.stream], at);
        }
        chain_.function(rows_, columns_, row_count_, spills_, last_lanes(columns_, chain_.width),
                        chain_.constants.data());
    }

    char* address_in(const Stream& stream, const Extents& at) const {
        char* address = stream.data;
        for (int d = 0; d < block_.ndim; ++d) {
            const int64_t index = block_.start[d] + at[d] - stream.extra[d];
            address +=
                (index < 0 ? index + kernel_.shape[d] + stream.gaps[d] : index) * stream.strides[d];
        }
        return address;
    }

    const Kernel& kernel_;
    const Chain& chain_;
    const Block& block_;
    char* const* const values_;
    char* const spills_;
    Row* rows_;

    // Of the current piece, within the block.
    Extents at_{}, extents_;
    int64_t columns_ = 0, row_count_ = 0;
    int row_axis_ = 0;
};

}  // namespace

void sweep(const Kernel& kernel, const Chain& chain, const Block& block, char* const* values,
           char* spills) {
    Sweep sweep(kernel, chain, block, values, spills);
    chain.has_rolls ? sweep.cut(0) : sweep.run_piece();
}

}  // namespace starloom::array
