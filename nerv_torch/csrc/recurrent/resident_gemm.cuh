// A warp's share of a recurrent product: kTiles tiles of 16 weight rows, against up to 8 streams.
//
// The warps of kBlocks blocks split the summed axis into runs of chunks, so each polls only its own run and starts as
// soon as that has arrived. Only straight code lets the compiler hide loads between the tensor cores' instructions. So
// a run of up to kLongest is a power of two, each with its own copy of the loop. A longer one goes on in more rounds.
#pragma once

#include <algorithm>

#include "arch/warps.cuh"
#include "recurrent/block.cuh"
#include "recurrent/resident_weights.cuh"

namespace nerv::recurrent {

// kResident sets of eight registers hold weights, and kWork more are for the vector and the sums.
template <class T, int kTiles, int kBlocks, int kLongest, int kResident, int kWork>
class ResidentGemm {
  static constexpr int kChains = kTiles > 2 ? 1 : 2;  // so that no instruction waits for the one before
  static constexpr bool kOddRuns = kBlocks == 1;      // they need a test in each lane, which would make a pair spill
  using Weights = ResidentWeights<T, kTiles, kResident>;
  static_assert(kResident <= kLongest * kTiles && kLongest * kTiles <= 32);

  static NERV_HD int run_for(int depth) {
    const int least = ceil_div(depth / kChunk<T>, kBlocks * kMmaWarps);
    int run = 1;
    while (run < least && run < kLongest) run *= 2;
    return run < least ? round_up(least, kOddRuns ? 1 : 2) : run;
  }

 public:
  // In the layout of `mma`.
  struct Sums {
    float chains[kChains][kTiles][4] = {};
    __device__ float operator()(int tile, int i) const {
      return kChains == 1 ? chains[0][tile][i] : chains[0][tile][i] + chains[kChains - 1][tile][i];
    }
  };

  static int shared_bytes(int depth) { return kMmaWarps * Weights::slots(run_for(depth)) * 1024; }

  // `first_row(m)` starts tile m in `weight`, whose rows or columns are contiguous.
  template <class FirstRow>
  __device__ __forceinline__ ResidentGemm(const View<const T>& weight, FirstRow first_row, int block, bool wanted,
                                          char* shared) {
    // The last run is moved back to end with the vector, and has zero weights where it covers the one before.
    // As with padded units, an infinity there gives NaN.
    const int warp = warp_index(), depth = weight.cols, run = run_for(depth);
    const int own = (block * kMmaWarps + warp) * run * kChunk<T>;
    run_ = wanted && own < depth ? run : 0, column_ = min(own, depth - run * kChunk<T>);
    weights_.shared = reinterpret_cast<uint4*>(shared + warp * Weights::slots(run) * 1024) + threadIdx.x % 32;
    if (idle()) return;

    uint32_t resident = 0;
    with_round([&](auto chunks) { resident = kInRegisters<chunks()>; });
    if (weight.col_stride == 1) {
      weights_.template load<true>(weight, first_row, column_, own, run, resident);
    } else {
      weights_.template load<false>(weight, first_row, column_, own, run, resident);
    }
  }

  __device__ bool idle() const { return run_ == 0; }

  // Where in a stream's vector this warp's run starts.
  __device__ int column() const { return column_; }

  // Calls `body` with the chunks of a round, as a constant.
  template <int kChunks = kLongest, class Body>
  __device__ __forceinline__ void with_round(Body body) const {
    if constexpr (kChunks > 1) {
      if (run_ < kChunks) return with_round<kChunks / 2>(body);
    }
    body(std::integral_constant<int, kChunks>{});
  }

  // Multiplies what was requested at `here`. If there is `more`, it requests `next` as the registers come free.
  template <int kChunks, class Place>
  __device__ __forceinline__ Sums multiply(Poller<T, kChunks>& poller, Place here, Place next, bool more) const {
    Sums sums;
    const auto go = [&](auto is_first, int first) {
      const int left = kChunks < kLongest ? 0 : run_ - first - kChunks;
      const Place then = left > 0 ? poller.further(here) : next;
      round<is_first()>(poller, here, then, left > 0 ? left : more * kChunks, first, sums);
      here = then;
    };
    go(std::true_type{}, 0);
    if constexpr (kChunks == kLongest) {
#pragma unroll 1
      for (int first = kChunks; first < run_; first += kChunks) go(std::false_type{}, first);
    }
    return sums;
  }

 private:
  template <int kChunks>
  static constexpr uint32_t kInRegisters = Weights::spread_over(kChunks);

  // The chunks from `first` on. It requests `wanted` chunks at `next`.
  template <bool kFirst, int kChunks, class Place>
  __device__ __forceinline__ void round(Poller<T, kChunks>& poller, Place here, Place next, int wanted, int first,
                                        Sums& sums) const {
    constexpr int kTogether = Poller<T, kChunks>::kTogether;
    constexpr uint32_t kResidents = kFirst ? kInRegisters<kChunks> : 0;
    // The work's registers that this round does not need take the first slots, ahead of the product.
    constexpr int kSpare = kWork - (kChunks + 2) / 2 - (kChains * kTiles + 1) / 2;
    constexpr int kEarly = std::max(0, std::min(kSpare, kFirst ? Weights::slots(kChunks) : 0));
    Fragment early[kEarly + 1];
    NERV_UNROLL
    for (int i = 0; i < 2 * kEarly; ++i) early[i / 2][i % 2] = weights_.in_slot(i / 2, i % 2);

    poller.await(here);
    NERV_UNROLL
    for (int j = 0; j < kChunks; j += kTogether) {
      uint4 chunks[kTogether];
      NERV_UNROLL
      for (int c = 0; c < kTogether; ++c) chunks[c] = poller.chunk(j + c);
      poller.template request<kOddRuns && kChunks == kLongest>(next, wanted, j, kTogether);
      NERV_UNROLL
      for (int i = 0; i < kTogether * 2 * kTiles; ++i) {
        const int c = i / (2 * kTiles), half = i / kTiles % 2, m = i % kTiles, f = (j + c) * kTiles + m;
        if (!kFirst && first + j + kOddRuns * c >= run_) break;
        const int before = __popc(kResidents & (1u << f) - 1),
                  slot = kFirst ? f - before : first * kTiles + f - kResident;
        const uint4 a = kResidents >> f & 1       ? weights_.registers[before][half]
                        : kFirst && slot < kEarly ? early[slot][half]
                                                  : weights_.in_slot(slot, half);
        mma<T>(sums.chains[half % kChains][m], a, half ? chunks[c].z : chunks[c].x, half ? chunks[c].w : chunks[c].y);
      }
    }
  }

  Weights weights_;
  int run_, column_;
};

}  // namespace nerv::recurrent
