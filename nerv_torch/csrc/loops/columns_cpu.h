// The CPU side of columns.h. A group's rows are cut into splits, as in split-K, and a task reduces one split for one
// band of columns. The splits depend on the shape alone, so the result does not depend on the number of threads. A
// dense narrow matrix is first folded into long rows, and the column blocks of a folded row are merged like further
// splits.
#pragma once

#include <vector>

#include "loops/stream.h"

namespace nerv {
namespace loops {

constexpr int kColumnBand = 4096;
constexpr int64_t kColumnTasks = 64;   // enough to keep a large machine busy
constexpr int64_t kColumnBatch = 512;  // rows that are added in sequence, which bounds the rounding error

template <class Op, class... In>
__attribute__((flatten, noinline)) void add_rows(const Op op, Range positions, Piece band, typename Op::State* states,
                                                 Window<In, kColumnBand>&... in) {
  using State = typename Op::State;
  std::fill_n(states, band.count, op.none());
  int64_t position = positions.begin;
  // Rows that need no buffer go three at a time, which saves most of the states' loads and stores. g++ vectorises that
  // only for states that are one number.
  for (; std::is_arithmetic_v<State> && (in.native() && ...) && position + 3 <= positions.end; position += 3) {
    const auto adder = [&](int64_t row) {
      return [&op, row, arrays = list(in.place({row, band.col, band.count})...)](State state, auto i) {
        return arrays.apply([&](auto*... values) { return op.add(state, row, value_of(values[i])...); });
      };
    };
    const auto a = adder(op.row(position)), b = adder(op.row(position + 1)), c = adder(op.row(position + 2));
    simd_for<kSimdStep<In...>>(band.count, [&](auto i) { states[i] = c(b(a(states[i], i), i), i); });
  }
  for (; position < positions.end; ++position) {
    const int64_t row = band.row = op.row(position);
    [&](const In*... values) {
      simd_for<kSimdStep<In...>>(band.count,
                                 [&](auto i) { states[i] = op.add(states[i], row, value_of(values[i])...); });
    }(in.read(band)...);
  }
}

// The streams have `rows` rows of `cols` columns, then `left_over` elements; each row is `fold` rows of the op's.
template <class Op, class... In>
void run_columns(const Op& op, int64_t groups, int64_t rows, int64_t cols, int fold, int left_over,
                 const Stream<In>&... in) {
  using State = typename Op::State;
  const int64_t bands = ceil_div(cols, kColumnBand), width = ceil_div(cols, bands), length = rows / groups;
  const int64_t splits =
      std::max<int64_t>(1, std::min({kColumnTasks / (groups * bands), length / 32, length * width / kGrain}));
  std::vector<State> partial(splits * fold > 1 ? groups * splits * cols : 0);
  const auto merge = [](State* states, const State* more, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) states[i] = Op::merge(states[i], more[i]);
  };
  const auto finish = [&op](int64_t group, Range all, int64_t first, int64_t count, const State* states) {
    const Op local = op;  // known not to change as the results are stored
    for (int64_t i = 0; i < count; ++i) local.finish(group, all, first + i, states[i]);
  };

  parallel_for(groups * splits * bands, grain_for((length / splits + 1) * width), [&](int64_t begin, int64_t end) {
    std::vector<State> scratch(2 * width);
    [&](Window<In, kColumnBand>&&... windows) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t split = task / bands, group = split / splits, first = task % bands * width;
        const Piece band{0, first, static_cast<int>(std::min(width, cols - first))};
        const Range all = fold > 1 ? Range{0, rows} : op.group(group), own = split_range(all, split % splits, splits);
        State *const total = partial.empty() ? &scratch[0] : &partial[split * cols + first], *const batch =
                                                                                                 &scratch[width];
        const auto add_batch = [&](Range positions, Piece piece) {
          add_rows<Op, In...>(op, positions, piece, batch, windows...);
          merge(total, batch, piece.count);
        };
        add_rows<Op, In...>(op, {own.begin, std::min(own.begin + kColumnBatch, own.end)}, band, total, windows...);
        for (int64_t at = own.begin + kColumnBatch; at < own.end; at += kColumnBatch) {
          add_batch({at, std::min(at + kColumnBatch, own.end)}, band);
        }
        if (task == 0 && left_over > 0) add_batch({rows, rows + 1}, {0, 0, left_over});
        if (partial.empty()) finish(group, all, first, band.count, total);
      }
    }(Window<In, kColumnBand>(in)...);
  });

  for (int64_t group = 0; !partial.empty() && group < groups; ++group) {
    State* const total = &partial[group * splits * cols];
    for (int64_t split = 1; split < splits; ++split) merge(total, total + split * cols, cols);
    for (int block = 1; block < fold; ++block) merge(total, total + block * (cols / fold), cols / fold);
    finish(group, op.group(group), 0, cols / fold, total);
  }
}

}  // namespace loops

template <class Op, class First, class... In>
void reduce_columns(const Op& op, int64_t groups, const View<First>& first, const View<In>&... in) {
  using namespace loops;
  if (groups == 0 || first.cols == 0) return;
  constexpr int kFold = 32;  // whole SIMD steps, whatever the width
  const bool dense = (is_dense(first) && ... && is_dense(in));
  const int fold =
      Op::kWholeColumns && dense && first.cols * kFold <= kColumnBand && first.rows >= 8 * kFold ? kFold : 1;
  run_columns(op, groups, first.rows / fold, first.cols * fold, fold, static_cast<int>(first.rows % fold * first.cols),
              stream(folded(first, fold)), stream(folded(in, fold))...);
}

}  // namespace nerv
