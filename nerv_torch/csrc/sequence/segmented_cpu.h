// The CPU side of segmented.h: reduce_columns with a group for each sequence, and for a map a gather after it.
#pragma once

#include <memory>

#include "loops/gather.h"

namespace nerv {
namespace loops {

template <class Op>
struct BySequence : Op {
  Offsets offsets;

  NERV_HD Range group(int64_t b) const { return offsets.sequence(b); }
};

template <class Op>
struct KeepStates : BySequence<Op> {
  View<typename Op::State> states;  // [sequences, cols]

  NERV_HD void finish(int64_t b, Range, int64_t col, typename Op::State state) const {
    states(b, col) = this->settled(state);
  }
};

template <class Op, class A, class Ins>
struct MapByStates : LaneGatherOp {
  KeepStates<Op> op;
  Ins ins;

  struct Frame {
    int64_t row;
    const typename Op::State* states;  // null if the offsets are bad
  };

  NERV_HD Frame run(int64_t row, int64_t) const {
    const Owner own = op.offsets.owner(row);
    return {row, own.size() < 0 ? nullptr : op.states.row(own.number)};
  }

  template <int N>
  NERV_HD Lanes<A, N> elements(Frame at, int64_t i) const {
    if (!at.states) return all_lanes<N>(not_a_number<A>());
    const auto loaded = ins.apply([&](const auto&... in) { return list(read<N>(in.row(at.row) + i)...); });
    return lanes<N>(
        [&](int k) { return loaded.apply([&](const auto&... x) { return op.result(at.states[i + k], x[k]...); }); });
  }
};

}  // namespace loops

template <class Op, class T>
void reduce_sequences(const Op& op, const Offsets& offsets, const View<const T>& x) {
  reduce_columns(loops::BySequence<Op>{op, offsets}, offsets.count(), x);
}

template <class Op, class T, class... In>
void map_sequences(const Op& op, const Offsets& offsets, const View<T>& out, const In&... in) {
  using State = typename Op::State;
  const std::unique_ptr<State[]> states(new State[offsets.count() * out.cols]);
  const loops::KeepStates<Op> keep{{op, offsets}, {states.get(), offsets.count(), out.cols, out.cols}};
  reduce_columns(keep, offsets.count(), in...);
  gather(loops::MapByStates<Op, Acc<T>, List<In...>>{{}, keep, list(in...)}, out, out.cols);
}

}  // namespace nerv
