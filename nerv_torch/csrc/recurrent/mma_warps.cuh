// The persistent kernel's MMA warps: poll, multiply, hand over, and nothing else.
#pragma once

#include "recurrent/partials.cuh"
#include "recurrent/resident_gemm.cuh"

namespace nerv::recurrent {

template <class T, int kUnits, class S, class Product>
class MmaStage {
 public:
  __device__ __forceinline__ MmaStage(const Phase<T>& phase, const Share& share, char* weights)
      : phase_(phase),
        share_(share),
        product_(
            phase.weight, [&](int tile) { return first_row(tile); }, S::kWide ? blockIdx.x % 2 : 0, !share.empty(),
            weights) {}

  // A tile's product overlaps the cells of the tile before. In lockstep the first has none to overlap: its vector
  // cannot be whole before this block has published, and earlier polls would only crowd L2.
  __device__ __forceinline__ void step(int step_row, const Placement& at, Producer<kUnits>& producer) const {
    if (product_.idle()) return share_.each_tile([&](int) { producer.template give<S>(typename Product::Sums{}); });
    product_.with_round([&](auto chunks) {
      Poller<T, chunks()> poller(phase_.operand.data);
      const auto place_of = [&](int tile) {
        return poller.place([&](int slot) {
          return static_cast<uint32_t>(step_row + share_.stream(tile, slot)) * phase_.operand.stride +
                 product_.column();
        });
      };
      auto next = place_of(share_.first);
      if (at.in_lockstep) {
        producer.await_taken();
        for (const uint32_t start = clock(); static_cast<uint32_t>(clock()) - start < at.pause;);
      }
      poller.request(next, chunks());
      share_.each_tile([&](int tile) {
        const auto here = next;
        next = place_of(tile + share_.rows);
        producer.template give<S>(product_.multiply(poller, here, next, tile + share_.rows < share_.end));
      });
      poller.finish();
    });
  }

 private:
  // Of the weight, for a tile of 16 units of one part of the partials.
  __device__ int first_row(int tile) const {
    const int part = tile / (kUnits / 16), unit = tile % (kUnits / 16) * 16;
    return unit + (S::kWide && part ? share_.mates_unit : part * phase_.width + share_.unit);
  }

  const Phase<T>& phase_;
  const Share share_;
  Product product_;
};

}  // namespace nerv::recurrent
