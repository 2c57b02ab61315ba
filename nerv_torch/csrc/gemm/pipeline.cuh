// A GEMM's main loop: producers fill a ring of stages in shared memory, and the MMA warps consume them.
//
// A stage holds one K tile of each operand. Both sides number their K tiles from 0, through all the GEMMs of a kernel.
#pragma once

#include "gemm/tile.cuh"

namespace nerv::tiled {

template <class A, class B, int kStagesOf>
class Pipeline {
  using T = typename A::Value;

 public:
  static constexpr int kStages = kStagesOf;

  // By the first 2 kStages warps, since the lanes of one would take turns. The block must synchronise after it.
  __device__ void init() {
    const unsigned stage = threadIdx.x / 64;
    if (stage < kStages && threadIdx.x % 64 == 0) full_[stage].init(kProducerThreads);
    if (stage < kStages && threadIdx.x % 64 == 32) empty_[stage].init(kMmaWarps);
  }

  // A stage is loaded in two halves, so that A, the weights, can be on their way before B exists.
  __device__ __forceinline__ void load_a(unsigned k_tile, const Source<T>& from, int m, int k) {
    const unsigned stage = k_tile % kStages;
    if (k_tile >= kStages) empty_[stage].wait(k_tile / kStages - 1);
    if constexpr (kCompiled.has_wgmma) full_[stage].arrive_expecting(sizeof(Stage));
    stages_[stage].a.start_loading(from, m, k, full_[stage]);
  }

  __device__ __forceinline__ void load_b(unsigned k_tile, const Source<T>& from, int n, int k) {
    const unsigned stage = k_tile % kStages;
    stages_[stage].b.start_loading(from, n, k, full_[stage]);
    if constexpr (!kCompiled.has_wgmma) full_[stage].arrive_after_cp_async();
  }

  // Adds `count` K tiles, from the one numbered `first` on. wgmma still reads a stage while the next one's is issued.
  template <class Accumulator>
  __device__ __forceinline__ void accumulate(Accumulator& accumulator, unsigned first, unsigned count) {
    constexpr int kLag = Accumulator::kAsynchronous;
    const auto release = [&](unsigned k_tile) {
      if constexpr (!kLag && kCompiled.has_wgmma) fence_proxy_async();  // TMA refills it, and loads may be queued
      __syncwarp();
      if (threadIdx.x % 32 == 0) empty_[k_tile % kStages].arrive();
    };
#pragma unroll(1 + kLag)  // an operand's registers are in use for as long
    for (unsigned k_tile = first; k_tile != first + count; ++k_tile) {
      const unsigned stage = k_tile % kStages;
      full_[stage].wait(k_tile / kStages);
      accumulator.add(stages_[stage].a, stages_[stage].b);
      if (!kLag || k_tile != first) release(k_tile - kLag);
    }
    if constexpr (kLag) accumulator.finish(), release(first + count - 1);
  }

 private:
  struct Stage {
    A a;
    B b;
  } stages_[kStages];
  Mbarrier full_[kStages], empty_[kStages];
};

}  // namespace nerv::tiled
