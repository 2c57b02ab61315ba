// Splicing: row r becomes `length` rows of its sequence side by side, from row r + start on. This file handles the rows
// that are far from a sequence's ends, in both passes. An op adds `run`, which defines the padding beyond the ends.
#pragma once

#include "common/offsets.h"
#include "loops/stencil.h"

namespace nerv {

struct Frame {
  int64_t row;
  Range own;  // its sequence
};

struct Splicing {
  Offsets offsets;
  int64_t start, length, width;

  NERV_HD int64_t reach() const { return std::max(-start, start + length - 1); }
  NERV_HD Frame row(int64_t r) const { return {r, offsets.around(r)}; }
  NERV_HD bool is_regular(Frame at) const { return at.own.begin <= at.row - reach() && at.row + reach() < at.own.end; }
};

template <class T>
struct Splice : CopyStencil, Splicing {
  View<const T> x;

  using Splicing::row;
  NERV_HD int source(int col) const { return col + static_cast<int>(start * width); }
};

// Frame q was block j of row q - start - j, so it sums along a diagonal of the output's gradient.
template <class T, class A = Acc<T>>
struct SpliceGrad : LaneGatherOp, Splicing {
  static constexpr bool kLongSums = true;
  View<const T> x;  // the output's gradient

  using Splicing::row;
  NERV_HD int source(int col) const { return col + static_cast<int>((length - 1) * (width - x.cols) - start * x.cols); }

  template <int N>
  NERV_HD Lanes<A, N> regular(const T* diagonal, int step, int) const {
    auto sum = all_lanes<N>(A{0});
    for (int j = static_cast<int>(length); j > 0; --j, diagonal += static_cast<int>(x.cols - width))
      each_lane<N>([&](int k) { sum.at[k] += value_of(diagonal[k * step]); });
    return sum;
  }

  struct Diagonal {
    const T* first;
    int count;  // negative if the offsets are bad
  };

  // The part of frame q's diagonal that lies in the rows `own`. The frame itself may be padding outside them.
  NERV_HD Diagonal diagonal(Range own, int64_t q) const {
    if (own.size() < 0) return {nullptr, -1};
    const int64_t last = q - start, top = std::max(last - length + 1, own.begin);
    const int64_t count = std::min(last + 1, own.end) - top;
    return count > 0 ? Diagonal{x.row(top) + (last - top) * width, static_cast<int>(count)} : Diagonal{};
  }

  template <int N>
  NERV_HD Lanes<A, N> elements(Diagonal run, int64_t i) const {
    Lanes<A, N> sum = all_lanes<N>(run.count < 0 ? not_a_number<A>() : A(0));
    read_strided<N>(run.first + i, x.row_stride - width, run.count, [&](int, int k, A term) { sum.at[k] += term; });
    return sum;
  }
};

#ifdef __CUDACC__

// A stencil is slow near the ends of a sequence, and a gather is slow at odd widths. The mean length decides between
// them.
template <class Op, class T>
void splice(const Op& op, const View<T>& out) {
  const int64_t shortest = op.reach() * (op.width % kVectorWidth<T> ? 12 : 64);
  out.rows / std::max<int64_t>(op.offsets.count(), 1) >= shortest ? stencil(op, out, op.width)
                                                                  : gather(op, out, op.width);
}

#else

// A regular row of a dense matrix is one copy.
template <class Op, class T>
void splice(const Op& shared_op, const View<T>& out) {
  if constexpr (std::is_base_of_v<Splice<T>, Op>) {
    if (is_dense(shared_op.x) && out.col_stride == 1 && 0 < out.cols && out.cols <= kGrain) {
      expect_writes(out);
      return parallel_for(out.rows, grain_for(out.cols), [&](int64_t begin, int64_t end) {
        const Op op = shared_op;
        for (int64_t r = begin; r < end; ++r) {
          const Frame at = op.row(r);
          const bool whole = op.is_regular(at);
          const int64_t runs = whole ? 1 : op.length, width = whole ? out.cols : op.width;
          for (int64_t j = 0; j < runs; ++j) loops::write_run(op, op.run(at, j), 0, width, out.row(r) + j * width, 1);
        }
      });
    }
  }
  gather(shared_op, out, shared_op.width);
}

#endif

}  // namespace nerv
