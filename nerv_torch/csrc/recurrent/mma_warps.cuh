// The persistent kernel's MMA warps: they poll, multiply, hand over, and do nothing else.
#pragma once

#include "recurrent/partials.cuh"
#include "recurrent/resident_gemm.cuh"

namespace nerv::recurrent {

// For stage S of a step whose stages are First and Later.
template <class T, int kUnits, bool kCompact, class S, class First, class... Later>
class MmaStage {
  struct Config {
    static constexpr Budget kBudget = budget_for(kCompiled, sizeof(T), kUnits, kCompact, 1 + sizeof...(Later),
                                                 kTraitsOf<First>, kTraitsOf<S>, std::is_same_v<S, First>);
    // A pair's runs are even, and so is the last one unless K is an odd number of chunks. Without the test for odd
    // runs, a pair needs fewer registers.
    static constexpr bool kOddRuns = kBudget.blocks == 1 || (sizeof(T) == 2 && S::kOddK);
  };
  using Gemm = ResidentGemm<T, Config>;

 public:
  __device__ __forceinline__ MmaStage(const Wiring<T>& io, const Share& share, int warp, char* weights)
      : io_(io),
        share_(share),
        gemm_(
            io.weight, [&](int tile) { return first_row(tile); }, kPaired<S> ? blockIdx.x % 2 : 0, warp, !share.empty(),
            weights) {}

  // Calls `body` with this warp's chunks in a round, as a constant. That is 0 if it has no share of K.
  template <class Body>
  __device__ __forceinline__ void with_round(Body body) const {
    gemm_.idle() ? body(std::integral_constant<int, 0>{}) : gemm_.with_round(body);
  }

  // A tile's GEMM overlaps the cells of the tile before. In lockstep the first has none to overlap: its vector cannot
  // be complete before this block has published, and earlier polls would only crowd L2.
  template <int kChunks>
  __device__ __forceinline__ void step(std::integral_constant<int, kChunks>, const Cursor<T>& cursor,
                                       const Placement& at, Producer<kUnits>& producer) const {
    Rows rows = cursor.padded_rows();
    int end = share_.end;
    if (cursor.packed()) {
      rows = cursor.program.operand_rows(cursor.iteration(), S::kReceives);
      end = share_.end_with(cursor.packed_rows().count);
    }
    if constexpr (kChunks == 0) {
      share_.each_tile(end, [&](int) { producer.template produce<S>(typename Gemm::Accumulators{}); });
    } else {
      Poller<T, kChunks> poller(io_.operand.data);
      const auto place_of = [&](int tile) {
        return poller.place([&](int slot) {
          const int b = share_.stream(tile, slot), first = b < rows.count ? rows.first : cursor.total_rows();
          return offset_of(first + b);
        });
      };
      int first_tile = share_.first;
      if constexpr (sizeof...(Later) > 0) asm volatile("" : "+r"(first_tile));  // or its streams stay in registers
      auto next = place_of(first_tile);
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
    }
  }

 private:
  // Of this warp's run in a row of the operand. Given plain arithmetic, the compiler adds the column to each kind of
  // round's lane offsets before the time loop, and two stages then spill those sums.
  __device__ __forceinline__ uint32_t offset_of(uint32_t row) const {
    if constexpr (sizeof...(Later) == 0) return row * io_.operand.stride + gemm_.column();
    uint32_t offset;
    asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(offset) : "r"(row), "r"(io_.operand.stride), "r"(gemm_.column()));
    return offset;
  }

  // Of the weight, for a tile of 16 units of one part of the partials.
  __device__ int first_row(int tile) const {
    const int part = tile / (kUnits / 16), unit = tile % (kUnits / 16) * 16;
    return unit + (kPaired<S> && part ? share_.mates_unit : part * io_.width() + share_.unit);
  }

  const Wiring<T>& io_;
  const Share share_;
  Gemm gemm_;
};

// With one stage, the choice of round lies outside the time loop. Inside it, the compiler keeps the invariants of every
// kind of round in registers, and spills. With two stages that would take a copy of the loop for each pair of rounds.
template <class T, int kUnits, class First, class... Later>
__device__ __forceinline__ void run_mma_warp(const Programs<T>& programs, const Placement& at,
                                             Producer<kUnits> producer, const First& first, const Later&... later) {
  if constexpr (sizeof...(Later) == 0) {
    first.with_round([&](auto round) {
      for (Cursor<T> cursor(programs); cursor.running(); cursor.advance()) first.step(round, cursor, at, producer);
    });
  } else {
    for (Cursor<T> cursor(programs); cursor.running(); cursor.advance()) {
      const auto step = [&](const auto& stage) {
        stage.with_round([&](auto round) { stage.step(round, cursor, at, producer); });
      };
      step(first), (step(later), ...);
    }
  }
}

}  // namespace nerv::recurrent
