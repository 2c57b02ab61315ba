// The persistent kernel's product warps: poll, multiply, hand over, and nothing else.
#pragma once

#include "recurrent/block.cuh"

namespace nerv::recurrent {

template <class T, int kUnits, class S, int kResident, int kWindows>
class ProductStage {
  using Buffer = Partials<kUnits, S>;
  static constexpr int kDepth = Buffer::kDepth, kTiles = S::kProducts * kDepth;

 public:
  using Product = ResidentProduct<T, kTiles, std::min(kResident, 8 * kWindows * kTiles), kWindows>;

  __device__ __forceinline__ ProductStage(const Phase<T>& phase, const Share& share, char* weights)
      : phase_(phase),
        share_(share),
        product_([&](int m) { return phase.weight.row(m / kDepth * phase.width + share.unit + m % kDepth); },
                 kDepth * phase.weight.row_stride, share.empty() ? 0 : phase.depth(),
                 reinterpret_cast<uint4*>(weights)) {}

  // A tile's product overlaps the cells of the tile before. In lockstep the first has none to overlap: its vector
  // cannot be whole before this block has published, and earlier polls would only crowd L2.
  __device__ __forceinline__ void step(int first_row, const Placement& at, char* shared) const {
    if (share_.empty()) return;
    const int lane = threadIdx.x % 32;
    auto* const mine = &reinterpret_cast<Buffer*>(shared)->at[threadIdx.x / 32][lane % 4 * 2][lane / 4];
    const auto vector_of = [&](int tile) {  // a lane with no stream repeats the last, at no cost
      const int stream = min(tile + min(lane / 4, share_.rows - 1), share_.end - 1);
      return phase_.operand.at(first_row + stream, product_.column());
    };
    const T* next = vector_of(share_.first);
    pin(next);
    if (at.in_lockstep) {
      Drained::wait();
      for (const uint32_t start = clock(); static_cast<uint32_t>(clock()) - start < at.pause;);
    }
    typename Product::InFlight words;
    product_.request(words, next);
    for (int tile = share_.first; tile < share_.end; tile += share_.rows) {
      const T* const from = next;
      next = tile + share_.rows < share_.end ? vector_of(tile + share_.rows) : nullptr;
      float sums[kTiles][4];
      product_.multiply(words, from, next, sums);
      if (tile > share_.first || !at.in_lockstep) Drained::wait();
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
  const Share share_;
  Product product_;
};

}  // namespace nerv::recurrent
