// The CPU side of sequence_softmax. One pass reduces the columns, and a second writes the frames.
#pragma once

#include <memory>

#include "loops/columns.h"
#include "loops/gather.h"

namespace nerv {
namespace loops {

template <class Op>
struct FirstPass : Op {
  Offsets offsets;
  View<typename Op::State> states;

  NERV_HD Range group(int64_t b) const { return offsets.sequence(b); }
  NERV_HD void finish(int64_t b, Range, int64_t col, typename Op::State state) const {
    states(b, col) = this->settled(state);
  }
};

template <class Op, class A, class Ins>
struct SecondPass : LaneGatherOp {
  FirstPass<Op> first;
  Ins ins;

  struct Frame {
    int64_t row;
    const typename Op::State* states;  // null if the offsets are bad
  };

  NERV_HD Frame run(int64_t row, int64_t) const {
    const Owner own = first.offsets.owner(row);
    return {row, own.size() < 0 ? nullptr : first.states.row(own.number)};
  }

  template <int N>
  NERV_HD Lanes<A, N> elements(Frame at, int64_t i) const {
    if (!at.states) return all_lanes<N>(not_a_number<A>());
    const auto loaded = ins.apply([&](const auto&... in) { return list(read<N>(in.row(at.row) + i)...); });
    return lanes<N>(
        [&](int k) { return loaded.apply([&](const auto&... x) { return first.result(at.states[i + k], x[k]...); }); });
  }
};

}  // namespace loops

template <class Op, class T, class... In>
void map_strips(const Op& op, const Offsets& offsets, const View<T>& out, const In&... in) {
  using State = typename Op::State;
  const std::unique_ptr<State[]> states(new State[offsets.count() * out.cols]);
  const loops::FirstPass<Op> first{op, offsets, {states.get(), offsets.count(), out.cols, out.cols}};
  reduce_columns(first, offsets.count(), in...);
  gather(loops::SecondPass<Op, Acc<T>, List<In...>>{{}, first, list(in...)}, out, out.cols);
}

}  // namespace nerv
