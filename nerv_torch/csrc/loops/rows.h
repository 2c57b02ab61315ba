// reduce_rows(op, in...) reduces each row. rewrite_rows(op, out, in...) also maps it by the result, as softmax does.
//
// A row is cut into parts that fit in shared memory (GPU) or the L1 cache (CPU). Most rows are one part, and are read
// once.
//
//   struct Op : RowOp {
//     using State = ...;                             the partial result of some columns; trivially copyable
//     static constexpr A kPadding = ...;             a value of the first input that changes nothing; others pad with 0
//     State summarize(Part& part) const;             a template; see below
//     static State merge(State a, State b);          in any order
//     Row at(int64_t row) const;                     optional: reads what `finish` needs, before the row is rewritten
//     Writer finish(Row, State, bool record) const;  stores the row's results if `record`; void for reduce_rows
//   };
//   out(row, col) = writer(in(row, col)...), except in the writer's optional `special_column`
//
// A part has two reductions: sum(f), of a function of the inputs' Values, and maximum(locate), of the first input.
// `out` may be an input, or absent.
#pragma once

#include "loops/values.h"

namespace nerv {

struct RowOp {
  NERV_HD int64_t at(int64_t row) const { return row; }
};

// NaN is the largest value, and a tie goes to the first column. `col` is 0 unless the part was asked to locate it.
template <class A>
struct Maximum {
  A value;
  int64_t col;

  NERV_HD bool is(A x) const { return (x == value) | (x != x); }

  static NERV_HD Maximum merge(Maximum a, Maximum b) {
    const bool tie = a.value == b.value || (a.value != a.value && b.value != b.value);
    return (tie ? a.col < b.col : a.value > b.value || a.value != a.value) ? a : b;
  }
};

// One element that is written separately, such as the label's, so that the others need no test. Column -1 means none.
template <class A>
struct SpecialColumn {
  int64_t col;
  A value;
};

namespace loops {

template <class Writer, class = void>
constexpr bool kHasSpecialColumn = false;
template <class Writer>
constexpr bool kHasSpecialColumn<Writer, std::void_t<decltype(Writer::special_column)>> = true;

// Calls `write(offset, value)` if the writer's special column is one of `count` columns from `origin`.
template <class Writer, class Write>
NERV_HD void with_special_column(const Writer& writer, int64_t origin, int count, const Write& write) {
  if constexpr (kHasSpecialColumn<Writer>) {
    const int64_t col = writer.special_column.col;
    if (col >= 0 && col >= origin && col < origin + count)
      write(static_cast<int>(col - origin), writer.special_column.value);
  }
}

template <class Op>
using WriterOf =
    decltype(std::declval<Op>().finish(std::declval<Op>().at(0), std::declval<typename Op::State>(), true));

}  // namespace loops
}  // namespace nerv

#ifdef __CUDACC__
#include "loops/rows_cuda.cuh"
#else
#include "loops/rows_cpu.h"
#endif

namespace nerv {

template <class Op, class First, class... In>
void reduce_rows(const Op& op, const View<First>& first, const View<In>&... in) {
  rewrite_rows(op, View<std::remove_const_t<First>>{}, first, in...);
}

}  // namespace nerv
