// Sums over all units of a stream, for layer norm and its kind, in the persistent kernel's cell warps.
//
// Each block adds up its own units with shuffles and publishes the result, as exchange.cuh describes. Every block then
// polls all the results and adds them in the same order, so all get the same bits.
#pragma once

#include "recurrent/exchange.cuh"
#include "recurrent/loop.h"

namespace nerv::recurrent {

// The kUnits threads of a stream are adjacent lanes. A row of `history` is [rounds, blocks, published terms].
template <int kUnits, class S>
class UnitTotals {
  static constexpr int kTerms = published_terms(S::kTerms);

 public:
  __device__ UnitTotals(Plane<float> history, int width, int unit)
      : history_(history), blocks_(width / kUnits), block_(unit / kUnits), lane_(unit % kUnits) {}

  // A poll is cheap only in L2.
  __device__ __forceinline__ void prefetch(int row) const {
    NERV_UNROLL
    for (int round = 0; round < S::kRounds; ++round) prefetch_line(words_of(block_, round, row));
  }

  // By the whole warp. A stream without a row in this step neither publishes nor waits.
  __device__ __forceinline__ void add_up(int round, int row, bool has_row, const float* terms, float* totals) const {
    terms += round * S::kTerms, totals += round * S::kTerms;
    float mine = 0;
    NERV_UNROLL
    for (int j = 0; j < S::kTerms; ++j) {
      const float of_block = over_lanes(terms[j]);
      mine = lane_ == j ? of_block : mine;
    }
    if (has_row && lane_ < kTerms) store_relaxed(words_of(block_, round, row) + lane_, __float_as_uint(mine));

    float sums[kTerms] = {};
    constexpr int kVectors = kTerms / 4, kLoads = 2 * kVectors;  // a lane polls two blocks at a time
    for (int first = 0; first < blocks_; first += 2 * kUnits) {
      uint4 words[kLoads] = {};
      for (int tries = 0; tries == 0 || __any_sync(kAllLanes, is_missing<kLoads>(words)); ++tries) {
        NERV_UNROLL
        for (int n = 0; n < kLoads; ++n) {
          const int block = first + n / kVectors * kUnits + lane_;
          load_relaxed_if(has_row && block < blocks_, words_of(block, round, row) + n % kVectors * 4, words[n]);
        }
        if (tries == kMostPolls) __trap();
      }
      const auto values = nerv::bit_cast<Pack<float, 2 * kTerms>>(words);
      NERV_UNROLL
      for (int j = 0; j < S::kTerms; ++j) sums[j] += values.at[j] + values.at[kTerms + j];
    }
    NERV_UNROLL
    for (int j = 0; j < S::kTerms; ++j) totals[j] = over_lanes(sums[j]);
  }

 private:
  __device__ float* words_of(int block, int round, int row) const {
    return history_.at(row, (round * blocks_ + block) * kTerms);
  }

  static __device__ __forceinline__ float over_lanes(float value) {
    NERV_UNROLL
    for (int step = kUnits / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
    return value;
  }

  const Plane<float> history_;
  const int blocks_, block_, lane_;
};

}  // namespace nerv::recurrent
