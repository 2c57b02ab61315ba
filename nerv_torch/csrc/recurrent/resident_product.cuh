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
// registers and the others in shared memory.
template <class T, int kTiles, int kResident>
class ResidentProduct {
  static constexpr int kChunk = kChunkBytes / sizeof(T);
  static constexpr int kWindow = kTiles > 4 ? 4 : 8;           // chunks in flight
  static constexpr int kBundle = kTiles > 2 ? 1 : 4 / kTiles;  // chunks that give 4 independent sums
  using Window = uint4[kWindow];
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

  // Waits for the vectors, of which lane l reads that of stream l / 4. Gives this warp's part of the product, in the
  // layout of `mma`.
  __device__ __forceinline__ void multiply(const T* from, float (&result)[kTiles][4]) const {
    constexpr int kUnrolled = ceil_div(kResident, kWindow * kTiles) * kWindow;  // chunks with a resident fragment
    Sums sums = {};
    NERV_UNROLL
    for (int first = 0; first < kUnrolled; first += kWindow) {
      if (first == 0 || first < chunks_) consume<kResident>(from, first, sums);
    }
#pragma unroll 1
    for (int first = kUnrolled; first < chunks_; first += kWindow) consume<0>(from, first, sums);
    NERV_UNROLL
    for (int i = 0; i < kTiles * 4; ++i) {
      result[i / 4][i % 4] = sums[0][i / 4][i % 4];
      NERV_UNROLL
      for (int chain = 1; chain < kBundle; ++chain) result[i / 4][i % 4] += sums[chain][i / 4][i % 4];
    }
  }

 private:
  // Each round asks again for all that is missing at once. A wait of many seconds can only be a bug, and aborts.
  static __device__ __forceinline__ void await(const T* from, int chunks, Window& window) {
    NERV_UNROLL
    for (int j = 0; j < kWindow; ++j) {
      window[j] = {};
      poll(window[j], from + j * kChunk, j < chunks);
    }
    for (int round = 0;; ++round) {
      bool missing[kWindow], any = false;
      NERV_UNROLL
      for (int j = 0; j < kWindow; ++j) any |= missing[j] = is_missing(window[j]);
      if (!__any_sync(~0u, any)) return;
      NERV_UNROLL
      for (int j = 0; j < kWindow; ++j) poll(window[j], from + j * kChunk, missing[j]);
      if (round == 1 << 25) __trap();
    }
  }

  template <int kInRegisters>
  __device__ __forceinline__ void consume(const T* from, int first, Sums& sums) const {
    Window window;
    await(from + first * kChunk, chunks_ - first, window);
    NERV_UNROLL
    for (int bundle = 0; bundle < kWindow; bundle += kBundle) {
      if (first + bundle >= chunks_) break;
      NERV_UNROLL
      for (int i = 0; i < 2 * kBundle * kTiles; ++i) {
        const int half = i / (kBundle * kTiles), chain = i / kTiles % kBundle, m = i % kTiles;
        const int f = (first + bundle + chain) * kTiles + m;
        const bool resident = kInRegisters > 0 && f < kInRegisters;
        const uint4 a = resident ? resident_[resident ? f : 0][half] : shared_[f * 64 + half * 32],
                    &b = window[bundle + chain];
        mma<T>(sums[chain][m], a, half ? b.z : b.x, half ? b.w : b.y);
      }
    }
  }

  uint4 resident_[kResident][2];
  uint4* shared_;
  int chunks_, column_;
};

}  // namespace nerv::recurrent
