// How an MMA warp polls its run of a tile's vectors, straight into the registers of mma.sync's operand B.
//
// A chunk is 64 bytes of each of 8 streams, and a lane needs 16 adjacent bytes of stream lane / 4. But L2 serves a line
// that many blocks poll faster when it is asked for all 128 bytes. So eight lanes read two chunks of their first stream
// together, and then two of their second. The first chunk lands in the right lanes, and they swap the second.
#pragma once

#include "recurrent/exchange.cuh"
#include "recurrent/fragment.cuh"

namespace nerv::recurrent {

template <class T, int kChunks>
class Poller {
 public:
  static constexpr int kTogether = kChunks == 1 ? 1 : 2;
  using Place = Pack<uint32_t, kTogether>;  // offsets take half the registers of addresses

  __device__ explicit Poller(const T* data) : data_(data) {}

  // `start(slot)` is where the run starts in that stream's vector.
  template <class Start>
  static __device__ __forceinline__ Place place(Start start) {
    const uint32_t lane = threadIdx.x % kWarp, column = lane % (4 * kTogether) * (kChunk<T> / 4);
    if constexpr (kTogether == 1) {
      return {start(lane / 4) + column};
    } else {
      return {start(lane / 8 * 2) + column, start(lane / 8 * 2 + 1) + (column ^ kChunk<T>)};
    }
  }

  static __device__ Place further(Place place) {
    for (uint32_t& offset : place.at) offset += kChunks * kChunk<T>;
    return place;
  }

  // Starts reading those of the chunks [first, first + count) that lie before `end`. The others keep their words, which
  // are complete. Only with kOddEnds may `end` part two chunks that are read together.
  template <bool kOddEnds>
  __device__ __forceinline__ void request(Place place, int end, int first = 0, int count = kChunks) {
    // A lane's second chunk is taken off `end`. Added to each j, it would cost a register for each.
    const int swapped = threadIdx.x / 4 % 2, ends[] = {end - swapped, end - 1 + swapped};
    NERV_UNROLL
    for (int j = first; j < first + count; ++j) {
      const int own_end = kOddEnds && kTogether == 2 ? ends[j % 2] : end;
      load_relaxed_if(j / kTogether * kTogether < own_end, address(place, j), words_[j]);
    }
  }

  // Asks again until nothing is missing.
  __device__ __forceinline__ void wait(Place place) {
    for (int tries = 0; __builtin_expect(__any_sync(kAllLanes, is_missing<kChunks>(words_)), false); ++tries) {
      uint32_t missing = 0;
      NERV_UNROLL
      for (int j = 0; j < kChunks; ++j) missing |= is_missing<1>(words_ + j) << j;
      NERV_UNROLL
      for (int j = 0; j < kChunks; ++j) load_relaxed_if(missing >> j & 1, address(place, j), words_[j]);
      if (tries == kMostPolls) __trap();
    }
  }

  // Shows the compiler that no load is left in flight. Otherwise it makes the next step's loads wait for each other.
  __device__ __forceinline__ void finish() const {
    if (__any_sync(kAllLanes, is_missing<kChunks>(words_))) __trap();
  }

  __device__ __forceinline__ uint4 chunk(int j) const {
    if constexpr (kTogether == 1) {
      return words_[j];
    } else {
      const auto word = [&](uint32_t in_even_four, uint32_t in_odd_four) {
        const uint32_t picked = threadIdx.x & 4 ? in_odd_four : in_even_four;
        return j % 2 ? __shfl_xor_sync(kAllLanes, picked, 4) : picked;
      };
      const uint4 &a = words_[j], &b = words_[j ^ 1];
      return {word(a.x, b.x), word(a.y, b.y), word(a.z, b.z), word(a.w, b.w)};
    }
  }

 private:
  __device__ const T* address(Place place, int j) const {
    return data_ + place.at[j % kTogether] + j / kTogether * kTogether * kChunk<T>;
  }

  const T* const data_;
  uint4 words_[kChunks] = {};
};

}  // namespace nerv::recurrent
