// N adjacent units in one GPU thread, whose reads and writes are vectors. It may serve several streams in turn.
#pragma once

#include "arch/mma.cuh"
#include "recurrent/program.h"

namespace nerv::recurrent {

// With kQuick, activations use the hardware's tanh.
template <class S, class T, int N, bool kQuick>
class UnitGroup {
  using F = Acc<T>;

 public:
  using Values = Pack<F, N>;
  struct Reads {
    Pack<T, N> of[kMaxReads];
  };
  struct State {
    Values of[S::kStates];
  };
  struct Writes {
    Values of[kMaxWrites];
    F terms[kMaxTotals];  // added up over the group
  };

  __device__ __forceinline__ UnitGroup(const Program<T>& program, const Wiring<T>& io, const Options<F>& options,
                                       int first_unit)
      : program_(program), io_(io), options_(options), real_(io.units.real - first_unit), unit_(first_unit) {
    NERV_UNROLL
    for (int j = 0; j < N; ++j) fixed_[j] = program.template constants_of<S>(first_unit + j);
  }

  __device__ __forceinline__ State load_state(int b) const {
    State state;
    NERV_UNROLL
    for (int k = 0; k < S::kStates; ++k) state.of[k] = vector_at(program_.state(k, b, unit_));
    return state;
  }

  __device__ __forceinline__ void store_state(int b, const State& state) const {
    NERV_UNROLL
    for (int k = 0; k < S::kStates; ++k) vector_at(program_.state(k, b, unit_)) = state.of[k];
  }

  __device__ __forceinline__ Reads read(int row) const {
    Reads reads;
    NERV_UNROLL
    for (int k = 0; k < S::kReads; ++k) reads.of[k] = vector_at(*io_.reads[k].at(row, unit_));
    return reads;
  }

  // `accumulator(g, j)` is for unit j of the group.
  template <class Accumulator>
  __device__ __forceinline__ Writes run(Flags flags, const Reads& reads, Accumulator accumulator, State& state,
                                        const F* totals = nullptr) {
    Writes writes = {};
    NERV_UNROLL
    for (int j = 0; j < N; ++j) {
      Unit<F> unit;
      unit.flags = {flags.live && j < real_, flags.cut}, unit.fixed = fixed_[j];
      NERV_UNROLL
      for (int k = 0; k < S::kStates; ++k) unit.state[k] = state.of[k].at[j];
      NERV_UNROLL
      for (int k = 0; k < S::kRounds * S::kTerms; ++k) unit.total[k] = totals[k];
      NERV_UNROLL
      for (int g = 0; g < S::kAccumulators; ++g) unit.accumulator[g] = accumulator(g, j);
      NERV_UNROLL
      for (int k = 0; k < S::kReads; ++k) unit.in[k] = unit.when_live(F(reads.of[k].at[j]));
      NERV_UNROLL
      for (int k = 0; k < S::kSums; ++k) unit.sum[k] = sums[k].at[j];

      S::run(nerv::bit_cast<Options<F, kQuick>>(options_), unit);

      NERV_UNROLL
      for (int k = 0; k < S::kStates; ++k) state.of[k].at[j] = unit.state[k];
      NERV_UNROLL
      for (int k = 0; k < S::kRounds * S::kTerms; ++k) writes.terms[k] += unit.term[k];
      NERV_UNROLL
      for (int k = 0; k < S::kSums; ++k) sums[k].at[j] = unit.sum[k];
      NERV_UNROLL
      for (int k = 0; k < S::kWrites; ++k) writes.of[k].at[j] = unit.out[k];
    }
    return writes;
  }

  // To the rows that stream b has: the leading writes among the `published`, and the others among its `own`.
  __device__ __forceinline__ void write(const Writes& writes, int b, Rows published, Rows own) const {
    NERV_UNROLL
    for (int k = 0; k < S::kWrites; ++k) {
      const Rows to = k < S::kPublished ? published : own;
      store_if(b < to.count && io_.writes[k].stride != 0, io_.writes[k].at(to.first + b, unit_),
               narrowed(writes.of[k]));
    }
  }

  __device__ __forceinline__ void load_sums(int row) {
    NERV_UNROLL
    for (int k = 0; k < S::kSums; ++k) {
      if (S::kOwnSums >> k & 1) sums[k] = vector_at(program_.sum(k, row, unit_));
    }
  }

  __device__ __forceinline__ void store_sums(int row) const {
    NERV_UNROLL
    for (int k = 0; k < S::kSums; ++k) {
      if (S::kOwnSums >> k & 1) vector_at(program_.sum(k, row, unit_)) = sums[k];
    }
  }

  template <class U>
  static __device__ __forceinline__ auto& vector_at(U& first) {
    return reinterpret_cast<std::conditional_t<std::is_const_v<U>, const Pack<std::decay_t<U>, N>, Pack<U, N>>&>(first);
  }

  // As T. One instruction converts two 16-bit values.
  static __device__ __forceinline__ auto narrowed(const Values& values) {
    if constexpr (sizeof(T) > 2) {
      return values;
    } else {
      Pack<uint32_t, N / 2> words;
      NERV_UNROLL
      for (int j = 0; j < N; j += 2) words.at[j / 2] = to_operand<T>(values.at[j], values.at[j + 1]);
      return words;
    }
  }

  Values sums[kMaxSums] = {};

 private:
  const Program<T>& program_;
  const Wiring<T>& io_;
  const Options<F>& options_;
  const int real_, unit_;  // how many of its units are not padding, and the first
  Constants<F> fixed_[N];
};

}  // namespace nerv::recurrent
