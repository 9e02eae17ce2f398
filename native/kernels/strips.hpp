// Updates and solves on row-major tiles, with AVX-512.
//
// At that speed BLAS spends a fifth of a tile's time in waiting for the operands that it packs.
// Here one operand is packed into panels that stay in the L2 cache. The other passes by in strips
// of a few rows, and each strip is fetched while the one before it is multiplied.
#pragma once

#include <algorithm>

#include "kernels/avx512.hpp"
#include "kernels/matrix.hpp"
#include "kernels/scratch.hpp"

namespace starloom {

template <class T>
class Strips : Avx512<T> {
    using Simd = Avx512<T>;
    using Simd::kLanes, Simd::load, Simd::store;
    typedef T Vector __attribute__((vector_size(64), may_alias));

    // A strip times a panel has its sums in 24 of the 32 registers.
    static constexpr int kRows = 8, kVectors = 3, kWidth = kVectors * kLanes;

  public:
    static constexpr int kMostColumns = kMostStripColumns;

    // c += alpha a b', everywhere or only on and below the diagonal. b may have either layout.
    [[STARLOOM_AVX512]] static void multiply(T alpha, Matrix<T> a, Matrix<T> b, Matrix<T> c,
                                             bool lower_only) {
        const int most_width = even_share(c.columns, kMostColumns, kWidth);
        const int most_depth = even_share(a.columns, kMostDepth, kLanes);
        for (int left = 0; left < c.columns; left += most_width) {
            const int width = std::min(most_width, c.columns - left);
            const int top = lower_only ? left : 0, height = c.rows - top;
            for (int k = 0; k < a.columns; k += most_depth) {
                const int depth = std::min(most_depth, a.columns - k);
                multiply_block(alpha, a.block(top, k, height, depth),
                               b.block(left, k, width, depth), c.block(top, left, height, width),
                               lower_only);
            }
        }
    }

    // c = c inverse(t'), for a lower triangle t of at most kMostColumns.
    [[STARLOOM_AVX512]] static void solve(Matrix<T> t, Matrix<T> c) {
        const int n = t.rows;
        const Panels panels(t, true);
        T inverses[kMostColumns] = {};
        for (int j = 0; j < n; ++j) inverses[j] = 1 / t.at(j, j);
        Strip strip;
        for (int top = 0; top < c.rows; top += kRows) {
            strip.fill(c, top);
            for (int left = 0; left < n; left += kWidth) {
                // The last panels take longest, so they do the fetching.
                const Lookahead next = look_ahead(c, top, (n - 1 - left) / kWidth, n);
                solve_panel(strip, panels.at(left), inverses, left, std::min(left + kWidth, n),
                            next);
            }
            for (int i = 0; i < std::min(kRows, c.rows - top); ++i) {
                std::copy_n(strip.values + i * kPitch, n, &c.at(top + i, 0));
            }
        }
    }

  private:
    // At most 768 KiB of panels at a time.
    static constexpr int kMostDepth = Simd::kDouble ? 256 : 384;
    static constexpr int kPitch = std::max(kMostDepth, kMostColumns) + kLanes;

    static int divided_up(int total, int unit) { return (total + unit - 1) / unit; }
    static int padded(int depth) { return divided_up(depth, kLanes) * kLanes; }

    // Whole units, so many that the last share of the total is no sliver.
    static int even_share(int total, int most, int unit) {
        return total ? divided_up(divided_up(total, unit), divided_up(total, most)) * unit : 0;
    }

    // The transpose of a matrix, cut into panels of kWidth columns. Zeros pad their depth.
    // A thread has one at a time.
    class Panels {
      public:
        [[STARLOOM_AVX512]] Panels(Matrix<T> b, bool lower_only) : depth_(padded(b.columns)) {
            thread_local Scratch<T> scratch;
            data_ = reinterpret_cast<Vector*>(scratch.at_least((b.rows + kWidth) * depth_));
            if (!b.row_major) {
                copy_columns(b);
                return;
            }
            for (int j = 0; j < b.rows; j += kLanes) {
                const int rows = std::min(kLanes, b.rows - j);
                const int columns = lower_only ? j + rows : b.columns;
                Vector* const to = at(j) + j % kWidth / kLanes;
                const int64_t next = j + 2 * kLanes <= b.rows ? int64_t{kLanes} * b.leading : 0;
                for (int k = 0; k < columns; k += kLanes) {
                    Vector square[kLanes];
#pragma GCC unroll 16
                    for (int i = 0; i < kLanes; ++i) {
                        const T* from = &b.data[int64_t{j + std::min(i, rows - 1)} * b.leading + k];
                        square[i] = load(from, columns - k);
                        __builtin_prefetch(from + next + kLanes - 1, 0, 2);
                    }
                    Simd::transpose(square);
#pragma GCC unroll 16
                    for (int i = 0; i < kLanes; ++i) to[(k + i) * kVectors] = square[i];
                }
            }
        }

        Vector* at(int column) const { return data_ + column / kWidth * depth_ * kVectors; }

      private:
        // A few at a time, so that each panel gets whole cache lines.
        [[STARLOOM_AVX512]] void copy_columns(Matrix<T> b) {
            constexpr int kCount = 8;
            for (int first = 0; first < depth_; first += kCount) {
                const int64_t next =
                    first + 2 * kCount <= b.columns ? int64_t{kCount} * b.leading : 0;
                for (int j = 0; j < b.rows; j += kLanes) {
                    Vector* const to = at(j) + j % kWidth / kLanes;
#pragma GCC unroll 8
                    for (int k = first; k < first + kCount; ++k) {
                        const T* from =
                            &b.data[int64_t{std::min(k, b.columns - 1)} * b.leading + j];
                        to[k * kVectors] = k < b.columns ? load(from, b.rows - j) : Vector{};
                        __builtin_prefetch(from + next, 0, 2);
                    }
                }
            }
        }

        int depth_;
        Vector* data_;
    };

    // Rows of the matrix may all fall in the same cache sets, and those of this copy don't.
    struct Strip {
        alignas(64) T values[kRows * kPitch];

        [[STARLOOM_AVX512]] void fill(const Matrix<T>& a, int top) {
            const int depth = a.columns;
            for (int i = 0; i < kRows; ++i) {
                const T* row = &a.at(std::min(top + i, a.rows - 1), 0);
                for (int k = 0; k < depth; k += kLanes) {
                    *reinterpret_cast<Vector*>(values + i * kPitch + k) = load(row + k, depth - k);
                }
            }
        }
    };

    // Two rows of the next strip, to fetch while one panel is multiplied.
    struct Lookahead {
        const T *first, *second;
    };

    static Lookahead look_ahead(const Matrix<T>& a, int top, int panel, int width) {
        auto row = [&](int i) {
            return &a.at(std::min(top + kRows + std::min(i, kRows - 1), a.rows - 1), 0);
        };
        return {row(panel), row(panel + divided_up(width, kWidth))};
    }

    // Where the product of a strip and a panel goes.
    struct Target {
        T* data;
        int64_t leading;
        int rows, columns;
        int diagonal = kWidth;  // the last column to write in the first row
    };

    [[STARLOOM_AVX512]] static void multiply_block(T alpha, Matrix<T> a, Matrix<T> b, Matrix<T> c,
                                                   bool lower_only) {
        const Panels panels(b, false);
        Strip strip;
        for (int top = 0; top < c.rows; top += kRows) {
            strip.fill(a, top);
            const int rows = std::min(kRows, c.rows - top);
            const int end = lower_only ? std::min(c.columns, top + rows) : c.columns;
            for (int left = 0; left < end; left += kWidth) {
                const Target target{&c.at(top, left), c.leading, rows, std::min(kWidth, end - left),
                                    lower_only ? top - left : kWidth};
                add(alpha, strip.values, panels.at(left), padded(a.columns), target,
                    look_ahead(a, top, left / kWidth, end));
            }
        }
    }

    // Solves a strip's columns from `left` to `end`, once all before them are solved.
    [[STARLOOM_AVX512]] static void solve_panel(Strip& strip, const Vector* panel,
                                                const T* inverses, int left, int end,
                                                Lookahead next) {
        T* const x = strip.values;
        add(-1, x, panel, left, {x + left, kPitch, kRows, end - left}, next);
        for (int j = left; j < end; j += kLanes) {
            const Vector* columns = panel + (j - left) / kLanes;
            if (j > left) {
                add<1>(-1, x + left, columns + left * kVectors, j - left,
                       {x + j, kPitch, kRows, kLanes}, {x, x});
            }
            substitute(x + j, columns + j * kVectors, inverses + j, std::min(kLanes, end - j));
        }
    }

    [[STARLOOM_AVX512]] static void add(T alpha, const T* strip, const Vector* panel, int depth,
                                        const Target& c, Lookahead next) {
        if (c.columns > 2 * kLanes) return add<3>(alpha, strip, panel, depth, c, next);
        if (c.columns > kLanes) return add<2>(alpha, strip, panel, depth, c, next);
        add<1>(alpha, strip, panel, depth, c, next);
    }

    // c += alpha strip panel. Inlined, it would run short of registers.
    template <int kUsed>
    [[STARLOOM_AVX512, gnu::noinline]] static void add(T alpha, const T* strip, const Vector* panel,
                                                       int depth, const Target& c, Lookahead next) {
        Vector sums[kRows][kUsed];
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 3
            for (int v = 0; v < kUsed; ++v) sums[i][v] = Vector{};
        }
        for (int first = 0, row = 0; first < depth; first += 8, ++row) {
            __builtin_prefetch(next.first + first, 0, 2);
            __builtin_prefetch(next.second + first, 0, 2);
            if (row < c.rows) {
                const T* values = c.data + row * c.leading;
                for (int v = 0; v < kUsed; ++v) __builtin_prefetch(values + v * kLanes, 0, 2);
                __builtin_prefetch(values + c.columns - 1, 0, 2);
            }
#pragma GCC unroll 8
            for (int step = 0; step < 8; ++step) {
                const int k = first + step;
                Vector terms[kUsed];
#pragma GCC unroll 3
                for (int v = 0; v < kUsed; ++v) terms[v] = panel[k * kVectors + v];
#pragma GCC unroll 8
                for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 3
                    for (int v = 0; v < kUsed; ++v) sums[i][v] += strip[i * kPitch + k] * terms[v];
                }
            }
        }
        // Rows need not start on a cache line.
        __builtin_prefetch(next.first + depth - 1, 0, 2);
        __builtin_prefetch(next.second + depth - 1, 0, 2);
        const Target to = c;  // which the stores can't alias
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
            const int columns = i < to.rows ? std::min(to.columns, to.diagonal + i + 1) : 0;
#pragma GCC unroll 3
            for (int v = 0; v < kUsed; ++v) {
                const int count = columns - v * kLanes;
                if (count <= 0) continue;
                T* values = to.data + i * to.leading + v * kLanes;
                store(values, count, load(values, count) + alpha * sums[i][v]);
            }
        }
    }

    // Solves one vector of each of a strip's rows with a triangle on the diagonal of a panel.
    [[STARLOOM_AVX512]] static void substitute(T* strip, const Vector* triangle, const T* inverses,
                                               int order) {
        Vector x[kRows];
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) x[i] = load(strip + i * kPitch, kLanes);
        for (int j = 0; j + 1 < order; ++j) {
#pragma GCC unroll 8
            for (int i = 0; i < kRows; ++i) {
                const Vector solved = Simd::spread(x[i], j) * inverses[j];
                x[i] = Simd::subtract_after(j, x[i], solved, triangle[j * kVectors]);
            }
        }
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i)
            store(strip + i * kPitch, kLanes, x[i] * load(inverses, kLanes));
    }
};

}  // namespace starloom
