// The persistent kernel's product warps: poll, multiply, hand over, and nothing else.
#pragma once

#include "recurrent/block.cuh"

namespace nerv::recurrent {

template <class T, int kUnits, class S, int kResident>
class ProductStage {
  using Buffer = Partials<kUnits, S>;
  static constexpr int kDepth = Buffer::kDepth, kTiles = S::kProducts * kDepth;

 public:
  using Product = ResidentProduct<T, kTiles, kResident>;

  __device__ __forceinline__ ProductStage(const Phase<T>& phase, char* weights)
      : phase_(phase),
        product_(
            [&](int m) {
              return phase.weight.row(m / kDepth * phase.width + blockIdx.x * kUnits % phase.width + m % kDepth);
            },
            kDepth * phase.weight.row_stride, takes_part<kUnits>(phase) ? phase.depth() : 0,
            reinterpret_cast<uint4*>(weights)) {}

  __device__ __forceinline__ void step(int first_row, const Streams& streams, char* shared, int pause) const {
    if (!takes_part<kUnits>(phase_)) return;
    const int lane = threadIdx.x % 32;
    auto* const mine = &reinterpret_cast<Buffer*>(shared)->at[threadIdx.x / 32][lane % 4 * 2][lane / 4];
    // With one tile, the vector cannot be whole before this block has published, and earlier polls would only crowd L2.
    // With several, this tile's product overlaps the cells of the one before.
    const bool alone = streams.end - streams.first <= streams.rows;
    for (int tile = streams.first; tile < streams.end; tile += streams.rows) {
      // A lane with no stream repeats the last, at no cost.
      const int stream = min(tile + min(lane / 4, streams.rows - 1), streams.end - 1);
      const T* from = phase_.operand.at(first_row + stream, product_.column());
      pin(from);
      if (alone) Drained::wait();
      if (pause && alone) {
        const uint32_t start = clock();
        while (uint32_t(clock()) - start < pause);
      }
      float sums[kTiles][4];
      product_.multiply(from, sums);
      if (!alone) Drained::wait();
      NERV_UNROLL
      for (int i = 0; i < kDepth * 4; ++i) {
        typename Buffer::Products products{};
        NERV_UNROLL
        for (int g = 0; g < S::kProducts; ++g) products.at[g] = sums[g * kDepth + i / 4][i % 4];
        mine[i % 2 * Buffer::kPitch + i / 2 * 8] = products;
      }
      Filled::signal();
    }
  }

 private:
  const Phase<T>& phase_;
  Product product_;
};

}  // namespace nerv::recurrent
