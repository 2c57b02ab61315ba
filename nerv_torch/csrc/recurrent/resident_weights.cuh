// An MMA warp's weights, which stay on the SM for the whole sequence: some fragments in registers, and the others in
// slots of shared memory. Fragments are numbered chunk by chunk, and within a chunk by their tile of 16 rows.
#pragma once

#include "recurrent/fragment.cuh"

namespace nerv::recurrent {

template <class T, int kTiles, int kResident, bool kCompact>
struct ResidentWeights {
  using Words = std::conditional_t<kCompact, uint2, uint4>;  // a lane's, for one instruction
  Words registers[kResident][2];
  Words* shared;
  float2 inverse_scales[kTiles];  // of this lane's two rows of each tile, if kCompact

  // Which are in registers, a bit for each. They are spread evenly over the first `chunks`, so that the tensor cores
  // have work while shared memory is read.
  static constexpr NERV_HD uint32_t spread_over(int chunks) {
    const int all = chunks * kTiles, count = all < kResident ? all : kResident;
    uint32_t bits = 0;
    for (int r = 1; r <= count; ++r) bits |= 1u << (r * all - 1) / count;
    return bits;
  }

  __device__ Words& in_slot(int slot, int half) const { return shared[(slot * 2 + half) * kWarp]; }

  __device__ __forceinline__ void unscale(int tile, float (&accumulator)[4]) const {
    NERV_UNROLL
    for (int i = 0; kCompact && i < 4; ++i) accumulator[i] *= i < 2 ? inverse_scales[tile].x : inverse_scales[tile].y;
  }

  // `first_row(m)` starts tile m in `weight`. Of the `run` of chunks from `first_chunk` on, `slots` fragments go to
  // shared memory, and those with a bit in `resident` to registers.
  template <bool kByRows, class FirstRow>
  __device__ __forceinline__ void load(const View<const T>& weight, FirstRow first_row, int first_chunk, int run,
                                       int slots, uint32_t resident) {
    float2 scales[kTiles];
    if constexpr (kCompact) find_scales<kByRows>(weight, first_row, first_chunk, run, scales);
    // Takes the first fragment of `left`. Where there is none, reading the last keeps the loads free of branches.
    const auto take = [&](uint64_t& left, Words(&words)[2]) {
      const uint32_t f = min(__ffsll(left) - 1u, run * kTiles - 1u);
      Fragment fragment;
      load_fragment<kByRows>(weight, first_row(f % kTiles), first_chunk + f / kTiles, fragment);
      if constexpr (kCompact) {
        float2 own = scales[0];
        NERV_UNROLL
        for (int m = 1; m < kTiles; ++m) own = f % kTiles == m ? scales[m] : own;
        words[0] = compact(fragment[0], own), words[1] = compact(fragment[1], own);
      } else {
        words[0] = fragment[0], words[1] = fragment[1];
      }
      left &= left - 1;
    };
    constexpr int kAtOnce = kResident > 4 ? 10 : 6;  // a second stage has fewer registers to spare
    uint64_t left = ~uint64_t{resident};
#pragma unroll 1
    for (int slot = 0; slot < slots; slot += kAtOnce) {
      Words fragments[kAtOnce][2];
      NERV_UNROLL
      for (int i = 0; i < kAtOnce; ++i) take(left, fragments[i]);
      NERV_UNROLL
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        if (slot + i / 2 < slots) in_slot(slot + i / 2, i % 2) = fragments[i / 2][i % 2];
      }
    }
    left = resident;
    NERV_UNROLL
    for (int r = 0; r < kResident; ++r) take(left, registers[r]);
  }

 private:
  // A first pass over the weights. Infinities and NaNs are left out of the maximum, and survive any scale.
  template <bool kByRows, class FirstRow>
  __device__ __forceinline__ void find_scales(const View<const T>& weight, FirstRow first_row, int first_chunk, int run,
                                              float2 (&scales)[kTiles]) {
    uint32_t largest[kTiles][2] = {};
#pragma unroll(8 / kTiles)
    for (int chunk = first_chunk; chunk < first_chunk + run; ++chunk) {
      NERV_UNROLL
      for (int m = 0; m < kTiles; ++m) {
        Fragment fragment;
        load_fragment<kByRows>(weight, first_row(m), chunk, fragment);
        const auto words = nerv::bit_cast<Pack<uint32_t, 8>>(fragment);
        NERV_UNROLL
        for (int i = 0; i < 8; ++i) {
          const uint32_t exponent = words.at[i] & 0x7f800000;
          if (exponent != 0x7f800000) largest[m][i % 2] = max(largest[m][i % 2], exponent);
        }
      }
    }
    const auto scale = [](uint32_t bits) {  // the four lanes that share a row agree on it
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, 1));
      return compact_scale(max(bits, __shfl_xor_sync(kAllLanes, bits, 2)));
    };
    NERV_UNROLL
    for (int m = 0; m < kTiles; ++m) {
      scales[m] = {scale(largest[m][0]), scale(largest[m][1])};
      inverse_scales[m] = {inverse_power_of_two(scales[m].x), inverse_power_of_two(scales[m].y)};
    }
  }
};

}  // namespace nerv::recurrent
