// The persistent kernel's MMA warps: they poll, multiply, hand over, and do nothing else.
#pragma once

#include "recurrent/partials.cuh"
#include "recurrent/resident_gemm.cuh"

namespace nerv::recurrent {

// For stage S of a step whose stages are First and Later.
template <class T, int kUnits, bool kCompact, class S, class First, class... Later>
class MmaStage {
  struct Config {
    static constexpr Budget kBudget =
        budget_for<S, First>(kCompiled, sizeof(T), kUnits, kCompact, 1 + sizeof...(Later));
    // A pair's runs are even, and so is the last one unless K is an odd number of chunks. Without the test for odd
    // runs, a pair needs fewer registers.
    static constexpr bool kOddRuns = kBudget.blocks == 1 || (sizeof(T) == 2 && S::kPublished == 3);
  };
  using Gemm = ResidentGemm<T, Config>;

 public:
  __device__ __forceinline__ MmaStage(const Wiring<T>& io, const Share& share, char* weights)
      : io_(io),
        share_(share),
        gemm_(
            io.weight, [&](int tile) { return first_row(tile); }, kPaired<S> ? blockIdx.x % 2 : 0, !share.empty(),
            weights) {}

  // A tile's GEMM overlaps the cells of the tile before. In lockstep the first has none to overlap: its vector cannot
  // be complete before this block has published, and earlier polls would only crowd L2.
  __device__ __forceinline__ void step(const Cursor<T>& cursor, const Placement& at, Producer<kUnits>& producer) const {
    Rows rows = cursor.padded_rows();
    int end = share_.end;
    if (cursor.packed())
      rows = cursor.program.operand_rows(cursor.i, S::kReceives), end = share_.end_with(cursor.packed_rows().count);
    if (gemm_.idle())
      return share_.each_tile(end, [&](int) { producer.template produce<S>(typename Gemm::Accumulators{}); });
    gemm_.with_round([&](auto chunks) {
      Poller<T, chunks()> poller(io_.operand.data);
      const auto place_of = [&](int tile) {
        return poller.place([&](int slot) {
          const int b = share_.stream(tile, slot), first = b < rows.count ? rows.first : cursor.total_rows();
          return static_cast<uint32_t>(first + b) * io_.operand.stride + gemm_.column();
        });
      };
      auto next = place_of(share_.first);
      if (at.in_lockstep) {
        producer.wait_until_consumed();
        for (const uint32_t start = clock(); static_cast<uint32_t>(clock()) - start < at.pause;);
      }
      gemm_.request(poller, next);
      share_.each_tile(end, [&](int tile) {
        const auto here = next;
        next = place_of(tile + share_.rows);
        producer.template produce<S>(gemm_.multiply(poller, here, next, tile + share_.rows < end));
      });
      poller.finish();
    });
  }

 private:
  // Of the weight, for a tile of 16 units of one part of the partials.
  __device__ int first_row(int tile) const {
    const int part = tile / (kUnits / 16), unit = tile % (kUnits / 16) * 16;
    return unit + (kPaired<S> && part ? share_.mates_unit : part * io_.width() + share_.unit);
  }

  const Wiring<T>& io_;
  const Share share_;
  Gemm gemm_;
};

}  // namespace nerv::recurrent
