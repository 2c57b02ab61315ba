// One stage on any GPU: a cuBLAS product, then one thread for each unit of each stream.
#pragma once

#include "gemm/gemm.h"
#include "loops/launch.cuh"
#include "recurrent/program.h"

namespace nerv::recurrent {

// A block's streams add their sums together, which cuts the largest part of a backward step's traffic.
constexpr int kBlockUnits = 32, kBlockStreams = 8;
static_assert(kUnitMultiple % kBlockUnits == 0 && kMaxSums <= kBlockStreams);

template <class S, class T>
__global__ void stage_kernel(const __grid_constant__ Program<T> program, const __grid_constant__ Phase<T> phase,
                             const Acc<T>* products, int t) {
  using F = Acc<T>;
  const int across = phase.width / kBlockUnits, first = blockIdx.x / across * kBlockStreams, slot = threadIdx.y;
  const int b = first + slot, u = blockIdx.x % across * kBlockUnits + threadIdx.x, row = t * program.schedule.batch + b;
  wait_for_prior_grid();
  F sums[kMaxSums] = {}, total = slot < S::kSums ? program.carry(kStates + slot, first, u) : 0;
  if (b < program.schedule.batch) {
    run_unit<S>(
        program, phase, program.schedule.flags(t, b), t, b, u,
        [&](int g) { return products[(int64_t{b} * S::kProducts + g) * phase.width + u]; },
        [&](int k, F value) {
          if (phase.writes[k].data) *phase.writes[k].at(row, u) = T(value);
        },
        [&](int k) -> F& { return sums[k]; });
  }
  if constexpr (S::kSums > 0) {
    __shared__ F parts[S::kSums][kBlockStreams][kBlockUnits];
    NERV_UNROLL
    for (int k = 0; k < S::kSums; ++k) parts[k][slot][threadIdx.x] = sums[k];
    __syncthreads();
    if (slot >= S::kSums) return;
    NERV_UNROLL
    for (int i = 0; i < kBlockStreams; ++i) total += parts[slot][i][threadIdx.x];
    program.carry(kStates + slot, first, u) = total;
  }
}

template <class S, class T>
class Stepper {
 public:
  Stepper(const Program<T>& program, const Phase<T>& phase, const Tensor& neighbour, bool tf32)
      : program_(program), phase_(phase), tf32_(tf32) {
    const int64_t batch = program.schedule.batch, width = phase.weight.rows;
    products_ = neighbour.new_empty({batch, width}, dtype_of<Acc<T>>());
  }

  void step(int t) const {
    const int batch = program_.schedule.batch;
    const View<Acc<T>> products = products_.view<Acc<T>>();
    gemm(phase_.operand.from(t * batch, 0).view(batch, phase_.k()), phase_.weight.transposed(), products, 1, 0, tf32_);
    loops::launch_dependent(stage_kernel<S, T>, int64_t{phase_.width / kBlockUnits} * ceil_div(batch, kBlockStreams),
                            dim3(kBlockUnits, kBlockStreams), 0, program_, phase_, products.data, t);
  }

 private:
  const Program<T>& program_;
  const Phase<T>& phase_;
  Tensor products_;
  bool tf32_;
};

}  // namespace nerv::recurrent
