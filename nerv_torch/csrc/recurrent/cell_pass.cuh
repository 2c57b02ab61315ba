// One stage's cells for a whole step, by a whole grid, from GEMM results in global memory.
#pragma once

#include <algorithm>

#include "recurrent/unit_group.cuh"

namespace nerv::recurrent {

template <class T>
constexpr int kPassUnits = 16 / sizeof(Acc<T>);  // of a thread

// [splits, batch, the weight's rows]. The parts of a split-K GEMM are added up here, always in the same order.
template <class F>
struct GemmResults {
  F* data;
  int splits;
};

// How many streams a grid of `threads` works on at a time. A thread goes on to every such stream after its first, with
// the same units, so it loads their constants and stores their sums once. That makes this the number of rows of sums.
template <class T>
NERV_HD int streams_at_once(const Program<T>& program, const Wiring<T>& io, int threads) {
  return clamp(threads / (io.width() / kPassUnits<T>), 1, program.schedule.batch);
}

// The accumulators of kPassUnits units from `u` on.
template <class S, class T>
class Accumulators {
  using Values = Pack<Acc<T>, kPassUnits<T>>;

 public:
  __device__ __forceinline__ Accumulators(const Program<T>& program, const Wiring<T>& io, GemmResults<Acc<T>> gemm,
                                          int b, int u, bool fed) {
    const Acc<T>* part = gemm.data + b * io.weight.rows + u;
#pragma unroll(S::kAccumulators > 1 ? 2 : 8)
    for (int split = fed ? 0 : gemm.splits; split < gemm.splits; ++split) {
      NERV_UNROLL
      for (int g = 0; g < S::kAccumulators; ++g) {
        const Values terms = reinterpret_cast<const Values&>(part[g * io.width()]);
        NERV_UNROLL
        for (int j = 0; j < kPassUnits<T>; ++j) of_[g].at[j] += terms.at[j];
      }
      part += program.schedule.batch * io.weight.rows;
    }
  }

  __device__ Acc<T> operator()(int g, int j) const { return of_[g].at[j]; }

 private:
  Values of_[kMaxAccumulators] = {};
};

// `thread` is one of `threads`.
template <class S, bool kQuick, class T>
__device__ __forceinline__ void run_cell_pass(const Program<T>& program, const Wiring<T>& io, int i,
                                              GemmResults<Acc<T>> gemm, int thread, int threads) {
  constexpr int N = kPassUnits<T>;
  using Group = UnitGroup<S, T, N, kQuick>;
  const Rows own = program.rows(i), published = program.published_rows(i, S::kEmits);
  const int fed = program.operand_rows(i, S::kReceives).count;
  const int across = io.width() / N, at_once = streams_at_once(program, io, threads);

  for (int task = thread; task < across * min(at_once, own.count); task += threads) {
    const int u = task % across * N, first = task / across;
    Group units(program, io, program.options, u);
    units.load_sums(first);
    for (int b = first; b < own.count; b += at_once) {
      const auto reads = units.read(own.first + b);
      const Flags flags = program.schedule.flags(program.time(i), b);
      auto state = units.load_state(b);
      const Accumulators<S, T> accumulators(program, io, gemm, b, u, b < fed);
      units.write(units.run(flags, reads, accumulators, state, io.totals.at(b, 0)), b, published, own);
      units.store_state(b, state);
    }
    units.store_sums(first);
  }
}

}  // namespace nerv::recurrent
