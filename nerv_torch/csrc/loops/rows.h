// reduce_rows(op, in...) sums each row up. rewrite_rows(op, out, in...) then writes the row anew, as softmax does.
//
// A row is cut into parts that fit in registers (GPU) or the L1 cache (CPU). Most rows are one part, and are read once.
//
//   struct Op : RowOp {
//     using State = ...;                             what is known of some columns; trivially copyable
//     static constexpr A kPadding = ...;             a value of the first input that changes nothing; others pad with 0
//     State summarize(Part& part) const;             a template; see below
//     static State merge(State a, State b);          in any order
//     Row at(int64_t row) const;                     optional: reads what `finish` needs, before the row is rewritten
//     Writer finish(Row, State, bool record) const;  stores the row's results if `record`; void for reduce_rows
//   };
//   out(row, col) = writer(Column{col}, in(row, col)...)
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

// A column, split so that each element's test is a 32-bit comparison.
struct Column {
  int64_t origin;
  int offset;

  NERV_HD bool is(int64_t col) const {
    return offset == (static_cast<uint64_t>(col - origin) < INT32_MAX ? static_cast<int>(col - origin) : -1);
  }
};

namespace loops {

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
