// An MMA warp's share of a recurrent GEMM: some tiles of 16 weight rows, against up to 8 streams.
//
// The warps split K into runs of chunks, so each polls only its own run and starts as soon as that has arrived. Only
// straight-line code lets the compiler hide loads between the tensor core instructions. So there is one copy of the
// loop for each power of two of chunks, up to what the registers hold. A longer run takes more rounds.
#pragma once

#include "recurrent/block.cuh"
#include "recurrent/poller.cuh"
#include "recurrent/resident_weights.cuh"

namespace nerv::recurrent {

// `Config::kBudget` is a Budget. `Config::kOddRuns` tells whether a run can have an odd number of chunks.
template <class T, class Config>
class ResidentGemm {
  static constexpr int kTiles = Config::kBudget.tiles, kLongest = Config::kBudget.longest;
  static constexpr int kResident = Config::kBudget.resident;
  static constexpr int kChains = kTiles > 2 ? 1 : 2;  // so that no instruction waits for the one before
  static constexpr bool kOddRuns = Config::kOddRuns;
  using Weights = ResidentWeights<T, kTiles, kResident, Config::kBudget.compact>;
  static_assert(kResident > 0 && kResident <= 32 && kLongest * kTiles <= 32);

 public:
  // In the layout of `mma`.
  struct Accumulators {
    float chains[kChains][kTiles][4] = {};
    __device__ float operator()(int tile, int i) const {
      return kChains == 1 ? chains[0][tile][i] : chains[0][tile][i] + chains[kChains - 1][tile][i];
    }
  };

  // `first_row(m)` starts tile m in `weight`, whose rows or columns are contiguous. `block` is the rank in a pair.
  template <class FirstRow>
  __device__ __forceinline__ ResidentGemm(const View<const T>& weight, FirstRow first_row, int block, int warp,
                                          bool wanted, char* shared) {
    constexpr Budget budget = Config::kBudget;
    const int chunks = static_cast<int>(weight.cols) / kChunk<T>, full = budget.run_for(chunks);
    const int first_chunk = (block * kMmaWarps + warp) * full;
    run_ = wanted ? clamp(chunks - first_chunk, 0, full) : 0, column_ = first_chunk * kChunk<T>;
    weights_.shared =
        reinterpret_cast<typename Weights::Words*>(shared + warp * budget.slots(full) * budget.fragment_bytes()) +
        threadIdx.x % kWarp;
    if (!wanted || first_chunk >= chunks) return;  // given idle(), ptxas keeps that predicate for the loop and spills

    // The last run may end within its round. Past K, the weights are zero and so are the words, which are never read.
    uint32_t resident = 0;
    int run = run_;
    with_round([&](auto round) { resident = kInRegisters<round()>, run = max(run, round()); });
    if (weight.col_stride == 1) {
      weights_.template load<true>(weight, first_row, first_chunk, run, budget.slots(run), resident);
    } else {
      weights_.template load<false>(weight, first_row, first_chunk, run, budget.slots(run), resident);
    }
  }

  __device__ bool idle() const { return run_ == 0; }

  // Where in a stream's vector this warp's run starts.
  __device__ int column() const { return column_; }

  // Calls `body` with the chunks of a round, as a constant.
  template <int kChunks = kLongest, class Body>
  __device__ __forceinline__ void with_round(Body body) const {
    if constexpr (kChunks > 1) {
      if (run_ <= kChunks / 2) return with_round<kChunks / 2>(body);
    }
    body(std::integral_constant<int, kChunks>{});
  }

  template <int kChunks, class Place>
  __device__ __forceinline__ void request(Poller<T, kChunks>& poller, Place place) const {
    poller.template request<kOddRuns>(place, first_round<kChunks>());
  }

  // Multiplies what was requested at `here`. If there is `more`, it requests `next` as the registers come free.
  template <int kChunks, class Place>
  __device__ __forceinline__ Accumulators multiply(Poller<T, kChunks>& poller, Place here, Place next,
                                                   bool more) const {
    Accumulators accumulators;
    const auto go = [&](auto known_first, int first) {
      const int left = kChunks < kLongest ? 0 : run_ - first - kChunks;
      const Place then = left > 0 ? poller.further(here) : next;
      round<known_first()>(poller, here, then, left > 0 ? left : more * first_round<kChunks>(), first, accumulators);
      here = then;
    };
    go(std::integral_constant<int, 0>{}, 0);
    if constexpr (kChunks == kLongest) {
      constexpr int kRounds = ceil_div(kResident, kChunks * kTiles);  // those with weights in registers: one or two
      if (kRounds == 2 && kChunks < run_) go(std::integral_constant<int, kChunks>{}, kChunks);
#pragma unroll 1
      for (int first = kRounds * kChunks; first < run_; first += kChunks) {
        asm("" : "+r"(first));  // or the compiler keeps the address of this loop's first slot through the time loop
        go(std::integral_constant<int, -1>{}, first);
      }
    }
    NERV_UNROLL
    for (int i = 0; i < kChains * kTiles; ++i)
      weights_.unscale(i % kTiles, accumulators.chains[i / kTiles][i % kTiles]);
    return accumulators;
  }

 private:
  template <int kChunks>
  static constexpr uint32_t kInRegisters = kChunks == kLongest && kResident > kChunks* kTiles
                                               ? ~0u >> (32 - kResident)
                                               : Weights::spread_over(kChunks);

  // The chunks to request for it, or any larger number.
  template <int kChunks>
  __device__ int first_round() const {
    return kChunks <= 2 ? kChunks : run_;
  }

  // The chunks from `first` on. It requests `wanted` chunks at `next`. kKnownFirst is `first`, or -1 in the loop
  // over the rounds whose weights are all in shared memory.
  template <int kKnownFirst, int kChunks, class Place>
  __device__ __forceinline__ void round(Poller<T, kChunks>& poller, Place here, Place next, int wanted, int first,
                                        Accumulators& accumulators) const {
    constexpr int kTogether = Poller<T, kChunks>::kTogether;
    constexpr bool kFirst = kKnownFirst == 0, kKnown = kKnownFirst >= 0;
    constexpr uint32_t kResidents = kKnown ? kInRegisters<kChunks> : 0;
    // Work registers that this round does not need hold the first slots, loaded before the wait.
    constexpr int kSpare = Config::kBudget.work - (kChunks + 2) / 2 - (kChains * kTiles + 1) / 2;
    constexpr int kPreloaded = std::max(0, std::min(kSpare, kFirst ? Config::kBudget.slots(kChunks) : 0));
    typename Weights::Words preloaded[kPreloaded + 1][2];
    NERV_UNROLL
    for (int i = 0; i < 2 * kPreloaded; ++i) preloaded[i / 2][i % 2] = weights_.in_slot(i / 2, i % 2);

    poller.wait(here);
    NERV_UNROLL
    for (int j = 0; j < kChunks; j += kTogether) {
      uint4 chunks[kTogether];
      NERV_UNROLL
      for (int c = 0; c < kTogether; ++c) chunks[c] = poller.chunk(j + c);
      poller.template request<kOddRuns && (kChunks > 2)>(next, wanted, j, kTogether);
      NERV_UNROLL
      for (int i = 0; i < kTogether * 2 * kTiles; ++i) {
        const int c = i / (2 * kTiles), half = i / kTiles % 2, m = i % kTiles;
        if (!kFirst && first + j + kOddRuns * c >= run_) break;
        const int f = ((kKnown ? kKnownFirst : first) + j + c) * kTiles + m;
        const bool resident = kKnown && f < 32 && kResidents >> f & 1;
        const int before = kKnown && f < 32 ? __popc(kResidents & (1u << f) - 1) : kResident, slot = f - before;
        const uint4 a = expand(resident                      ? weights_.registers[before][half]
                               : kFirst && slot < kPreloaded ? preloaded[slot][half]
                                                             : weights_.in_slot(slot, half));
        mma<T>(accumulators.chains[half % kChains][m], a, half ? chunks[c].z : chunks[c].x,
               half ? chunks[c].w : chunks[c].y);
      }
    }
  }

  Weights weights_;
  int run_, column_;
};

}  // namespace nerv::recurrent
