// The CPU side of columns.h. A task streams a share of one group's rows past one band of columns' states.
// The shares depend on the shape alone, so the result does not depend on the number of threads.
#pragma once

#include <vector>

#include "loops/stream.h"

namespace nerv {
namespace loops {

constexpr int kColumnBand = 4096;
constexpr int64_t kColumnTasks = 64;   // enough to keep a large machine busy
constexpr int64_t kColumnBatch = 512;  // rows that are added in sequence, which bounds the rounding error

template <class Op, class... In>
__attribute__((flatten)) void add_rows(const Op op, Range positions, Piece band, typename Op::State* states,
                                       Window<In, kColumnBand>&... in) {
  for_lanes(band.count, [&](int i, int) { states[i] = op.none(); });
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    const int64_t row = band.row = op.row(position);
    [&](const In*... values) {
      for_lanes(band.count, [&](int i, int) { states[i] = op.add(states[i], row, values[i]...); });
    }(in.read(band)...);
  }
}

template <class Op, class... In>
void run_columns(const Op& op, int64_t groups, int64_t rows, int64_t cols, const Stream<In>&... in) {
  using State = typename Op::State;
  if (groups == 0 || cols == 0) return;
  const int64_t bands = ceil_div(cols, kColumnBand), width = ceil_div(cols, bands), length = rows / groups;
  const int64_t shares =
      std::max<int64_t>(1, std::min({kColumnTasks / (groups * bands), length / 32, length * width / kGrain}));
  std::vector<State> partial(shares > 1 ? groups * shares * cols : 0);
  const auto merge = [](State* states, const State* more, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) states[i] = Op::merge(states[i], more[i]);
  };
  const auto finish = [&op](int64_t group, Range all, int64_t first, int64_t count, const State* states) {
    const Op local = op;  // known not to change as the results are stored
    for (int64_t i = 0; i < count; ++i) local.finish(group, all, first + i, states[i]);
  };

  parallel_for(groups * shares * bands, grain_for((length / shares + 1) * width), [&](int64_t begin, int64_t end) {
    std::vector<State> scratch(2 * width);
    [&](Window<In, kColumnBand>&&... windows) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t share = task / bands, group = share / shares, first = task % bands * width;
        const Piece band{0, first, static_cast<int>(std::min(width, cols - first))};
        const Range all = op.group(group), own = share_of(all, share % shares, shares);
        State *total = shares > 1 ? &partial[share * cols + first] : &scratch[0], *batch = total;
        int64_t at = own.begin;
        do {
          add_rows<Op, In...>(op, {at, std::min(at + kColumnBatch, own.end)}, band, batch, windows...);
          if (batch != total) merge(total, batch, band.count);
          batch = &scratch[width];
        } while ((at += kColumnBatch) < own.end);
        if (shares == 1) finish(group, all, first, band.count, total);
      }
    }(Window<In, kColumnBand>(in)...);
  });

  for (int64_t group = 0; shares > 1 && group < groups; ++group) {
    State* total = &partial[group * shares * cols];
    for (int64_t share = 1; share < shares; ++share) merge(total, total + share * cols, cols);
    finish(group, op.group(group), 0, cols, total);
  }
}

}  // namespace loops

template <class Op, class First, class... In>
void reduce_columns(const Op& op, int64_t groups, const View<First>& first, const View<In>&... in) {
  loops::run_columns(op, groups, first.rows, first.cols, stream(first), stream(in)...);
}

}  // namespace nerv
