// A block's share of a recurrent product, with weights that stay on the multiprocessor for the whole sequence.
//
// The weights are the tensor cores' large operand: kTiles tiles of 16 rows, against up to 8 streams. The warps split
// the summed axis into runs of 64-byte chunks. So each warp polls only its own run of the vector, straight into the
// registers that the instruction reads, and starts as soon as that run has arrived. A lane loads 16 adjacent bytes of a
// chunk, which permutes the summed axis; the weights are loaded with the same permutation.
#pragma once

#include <algorithm>

#include "common/view.h"
#include "product/roles.cuh"
#include "recurrent/exchange.cuh"

namespace nerv::recurrent {

constexpr int kProductWarps = 8, kChunkBytes = 64;

// A fragment is one tile by one chunk: 1 KB, or 8 registers of a warp. A warp keeps its first kResident fragments in
// registers and the others in shared memory. It has kWindows windows of chunks in flight, and refills each as soon as
// it has been multiplied.
template <class T, int kTiles, int kResident, int kWindows>
class ResidentProduct {
  static constexpr int kChunk = kChunkBytes / sizeof(T);
  static constexpr int kWindow = kTiles > 4 ? 4 : 8, kRound = kWindows * kWindow;  // chunks
  static constexpr int kBundle = kTiles > 2 ? 1 : 4 / kTiles;  // chunks that give 4 independent sums
  using Sums = float[kBundle][kTiles][4];

  static NERV_HD int shared_fragments(int depth) {
    const int fragments = round_up(ceil_div(depth / kChunk, kProductWarps), kBundle) * kTiles;
    return fragments > kResident ? fragments - kResident : 0;
  }

 public:
  static int shared_bytes(int depth) { return kProductWarps * shared_fragments(depth) * 1024; }

  // `tile(m)` is the first of tile m's weight rows, which are `row_stride` apart.
  template <class Tile>
  __device__ __forceinline__ ResidentProduct(Tile tile, int64_t row_stride, int depth, uint4* shared) {
    const int warp = warp_index(), lane = threadIdx.x % 32, run = ceil_div(depth / kChunk, kProductWarps);
    chunks_ = min(run, depth / kChunk - warp * run);
    column_ = warp * run * kChunk + lane % 4 * (kChunk / 4);
    shared_ = shared + (warp * shared_fragments(depth) - kResident) * 64 + lane;

    const auto load = [&](int fragment, uint4& first, uint4& second) {
      const bool real = fragment / kTiles < chunks_;  // the others are zero; reading anyway keeps all loads in flight
      const T* from =
          tile(fragment % kTiles) + lane / 4 * row_stride + (real ? column_ + fragment / kTiles * kChunk : 0);
      const uint4 upper = __ldg(reinterpret_cast<const uint4*>(from));
      const uint4 lower = __ldg(reinterpret_cast<const uint4*>(from + 8 * row_stride));
      const auto rounded = [&](uint32_t word) {
        return !real ? 0 : sizeof(T) == 4 ? round_to_tf32(__uint_as_float(word)) : word;
      };
      first = {rounded(upper.x), rounded(lower.x), rounded(upper.y), rounded(lower.y)};
      second = {rounded(upper.z), rounded(lower.z), rounded(upper.w), rounded(lower.w)};
    };
#pragma unroll 8
    for (int f = kResident; f < kResident + shared_fragments(depth); ++f)
      load(f, shared_[f * 64], shared_[f * 64 + 32]);
    NERV_UNROLL
    for (int f = 0; f < kResident; ++f) load(f, resident_[f][0], resident_[f][1]);
  }

  // Where in a stream's vector this lane starts to read.
  __device__ int column() const { return column_; }

  using InFlight = uint4[kRound];

  // Starts reading the vectors at `from`, of which lane l has that of stream l / 4.
  __device__ __forceinline__ void request(InFlight& words, const T* from) const {
    NERV_UNROLL
    for (int w = 0; w < kRound; w += kWindow) refill(words, w, from, chunks_);
  }

  // Finishes reading them, and gives this warp's part of the product in the layout of `mma`. Also requests `next`,
  // unless that is null.
  __device__ __forceinline__ void multiply(InFlight& words, const T* from, const T* next,
                                           float (&result)[kTiles][4]) const {
    static_assert(kResident <= kRound * kTiles);
    Sums sums = {};
    consume<kResident>(words, from, next, 0, sums);
#pragma unroll 1
    for (int first = kRound; first < chunks_; first += kRound) consume<0>(words, from, next, first, sums);
    NERV_UNROLL
    for (int i = 0; i < kTiles * 4; ++i) {
      result[i / 4][i % 4] = sums[0][i / 4][i % 4];
      NERV_UNROLL
      for (int chain = 1; chain < kBundle; ++chain) result[i / 4][i % 4] += sums[chain][i / 4][i % 4];
    }
  }

 private:
  static __device__ __forceinline__ void refill(InFlight& words, int window, const T* from, int chunks) {
    NERV_UNROLL
    for (int j = window; j < window + kWindow; ++j) {
      words[j] = {};
      poll(words[j], from + j * kChunk, j < chunks);
    }
  }

  // If a word of this window is missing, asks again for all that is missing from here on. A wait of many seconds can
  // only be a bug, and aborts.
  static __device__ __forceinline__ void await(InFlight& words, int window, const T* from) {
    for (int tries = 0;; ++tries) {
      bool any = false;
      NERV_UNROLL
      for (int j = window; j < window + kWindow; ++j) any |= is_missing(words[j]);
      if (!__any_sync(~0u, any)) return;
      bool missing[kRound];
      NERV_UNROLL
      for (int j = window; j < kRound; ++j) missing[j] = is_missing(words[j]);
      NERV_UNROLL
      for (int j = window; j < kRound; ++j) poll(words[j], from + j * kChunk, missing[j]);
      if (tries == 1 << 25) __trap();
    }
  }

  template <int kInRegisters>
  __device__ __forceinline__ void consume(InFlight& words, const T* from, const T* next, int first, Sums& sums) const {
    const int later = chunks_ - first - kRound;
    from += first * kChunk;
    NERV_UNROLL
    for (int window = 0; window < kRound; window += kWindow) {
      if (window == 0 || first + window < chunks_) await(words, window, from);
      NERV_UNROLL
      for (int bundle = window; bundle < window + kWindow; bundle += kBundle) {
        if (first + bundle >= chunks_) break;
        NERV_UNROLL
        for (int i = 0; i < 2 * kBundle * kTiles; ++i) {
          const int half = i / (kBundle * kTiles), chain = i / kTiles % kBundle, m = i % kTiles;
          const int f = (bundle + chain) * kTiles + m;
          const uint4 a = f < kInRegisters ? resident_[f < kInRegisters ? f : 0][half]
                                           : shared_[(first * kTiles + f) * 64 + half * 32];
          const uint4& b = words[bundle + chain];
          mma<T>(sums[chain][m], a, half ? b.z : b.x, half ? b.w : b.y);
        }
      }
      if (later > 0 || next)
        refill(words, window, later > 0 ? from + kRound * kChunk : next, later > 0 ? later : chunks_);
    }
  }

  uint4 resident_[kResident][2];
  uint4* shared_;
  int chunks_, column_;
};

}  // namespace nerv::recurrent
