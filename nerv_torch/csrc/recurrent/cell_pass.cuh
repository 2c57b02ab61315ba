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

// `thread` is one of `threads`.
template <class S, bool kQuick, class T>
__device__ __forceinline__ void run_cell_pass(const Program<T>& program, const Wiring<T>& io, int i,
                                              GemmResults<Acc<T>> gemm, int thread, int threads) {
  constexpr int N = kPassUnits<T>;
  using Group = UnitGroup<S, T, N, kQuick>;
  const Rows own = program.rows(i), published = program.published_rows(i, S::kEmits);
  const int fed = program.operand_rows(i, S::kReceives).count;
  const int across = io.width() / N, at_once = streams_at_once(program, io, threads);
  const int64_t split_stride = program.schedule.batch * io.weight.rows;

  for (int task = thread; task < across * min(at_once, own.count); task += threads) {
    const int u = task % across * N, first = task / across;
    Group units(program, io, program.options, u);
    units.load_sums(first);
    for (int b = first; b < own.count; b += at_once) {
      const auto reads = units.read(own.first + b);
      const Flags flags = program.schedule.flags(program.time(i), b);
      auto state = units.load_state(b);
      typename Group::Values totals[S::kAccumulators] = {};
      const Acc<T>* part = gemm.data + b * io.weight.rows + u;
#pragma unroll(S::kAccumulators > 1 ? 2 : 8)
      for (int split = b < fed ? 0 : gemm.splits; split < gemm.splits; ++split, part += split_stride) {
        NERV_UNROLL
        for (int g = 0; g < S::kAccumulators; ++g) {
          const auto terms = Group::vector_at(part[g * io.width()]);
          NERV_UNROLL
          for (int j = 0; j < N; ++j) totals[g].at[j] += terms.at[j];
        }
      }
      units.write(units.run(flags, reads, [&](int g, int j) { return totals[g].at[j]; }, state), b, published, own);
      units.store_state(b, state);
    }
    units.store_sums(first);
  }
}

}  // namespace nerv::recurrent
