// A tile of frames in scratch memory. Each frame is a column of cells, and the same cell of all the frames is one SIMD
// register of a CPU, or lies across the lanes of a warp. So work along the columns needs no shuffle, has no bank
// conflict, and reads the same constants in every lane.
#pragma once

#include "loops/tiles.h"

#ifdef __CUDACC__
#include "arch/warps.cuh"
#endif

namespace nerv::features {

#ifdef __CUDACC__

// `kFrames` is a power of two up to 32, or 0 if only the launcher knows it.
template <class A, int kFrames>
struct FrameTile {
  using Cell = A;
  A* data;
  int given_frames;

  static constexpr int kMostFrames = kWarp;
  // An odd pitch also spreads the cells of one frame over all the banks.
  static NERV_HD int pitch_for(int frames) { return frames | 1; }
  NERV_HD int frames() const { return kFrames ? kFrames : given_frames; }
  NERV_HD int pitch() const { return pitch_for(frames()); }

  // Calls `body(item, column)` for each item and frame. Cell `c` is `column[c * cell_step()]`.
  NERV_HD int cell_step() const { return pitch(); }
  template <class Body>
  __device__ __forceinline__ void each_item(int items, const Body& body) const {
    A* const column = data + threadIdx.x % frames();
    NERV_ROLLED
    for (int item = threadIdx.x / frames(); item < items; item += loops::kBlock / frames()) body(item, column);
    __syncthreads();
  }

  // Calls `body(frame)` with kLanes threads for each frame. `along` and `with_mean` then share its elements out. With
  // 32 frames, they are all in work at once. A warp's frames are `kApart` apart: 1 avoids bank conflicts in
  // `with_mean`, and kLanes in `along`.
  static constexpr int kLanes = kFrames ? loops::kBlock / kFrames : kWarp;
  template <int kApart, class Body>
  __device__ __forceinline__ void each_frame(const Body& body) const {
    if constexpr (kLanes < kWarp) {
      body(kApart == 1 ? threadIdx.x / kLanes : threadIdx.x % kWarp / kLanes * kApart + threadIdx.x / kWarp);
    } else {
      NERV_ROLLED
      for (int frame = threadIdx.x / kWarp; frame < frames(); frame += loops::kBlock / kWarp) body(frame);
    }
    __syncthreads();
  }

  template <class Body>
  static __device__ __forceinline__ void along(int count, const Body& body) {
#pragma unroll 2
    for (int i = threadIdx.x % kLanes; i < count; i += kLanes) body(i);
  }

  static __device__ __forceinline__ A sum_over_lanes(A sum) {
    const unsigned lanes = kAllLanes >> (kWarp - kLanes) << (threadIdx.x % kWarp / kLanes * kLanes);
    NERV_UNROLL
    for (int distance = kLanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(lanes, sum, distance);
    return sum;
  }

  // Calls `use(i, x[i], x[i - 1], the mean of x)` for i below `count`, with 0 before x[0]. If kCount is not 0, it is
  // the count and a multiple of 4. Each lane then keeps runs of 4 in registers, with all the loads in flight at once.
  template <int kCount, class Use>
  static __device__ __forceinline__ void with_mean(const A* __restrict__ x, int count, const Use& use) {
    const int lane = threadIdx.x % kLanes;
    A sum = 0;
    if constexpr (kCount == 0) {
#pragma unroll 8
      for (int i = lane; i < count; i += kLanes) sum += x[i];
      const A mean = sum_over_lanes(sum) / count;
#pragma unroll 4
      for (int i = lane; i < count; i += kLanes) use(i, x[i], i > 0 ? x[i - 1] : 0, mean);
    } else {
      using Run = Pack<A, 4>;
      constexpr int kStep = 4 * kLanes, kRounds = ceil_div(kCount, kStep);
      const auto each_run = [&](const auto& body) {
        NERV_UNROLL
        for (int round = 0; round < kRounds; ++round) {
          const int first = round * kStep + 4 * lane;
          if ((round + 1) * kStep <= kCount || first < kCount) body(round, first);
        }
      };
      Run runs[kRounds] = {};
      if (reinterpret_cast<uintptr_t>(x) % sizeof(Run) == 0) {
        each_run([&](int round, int i) { runs[round] = *reinterpret_cast<const Run*>(x + i); });
      } else {
        each_run([&](int round, int i) { runs[round] = {{x[i], x[i + 1], x[i + 2], x[i + 3]}}; });
      }
      NERV_UNROLL
      for (const Run& run : runs) sum += (run.at[0] + run.at[1]) + (run.at[2] + run.at[3]);
      const A mean = sum_over_lanes(sum) / kCount;
      each_run([&](int round, int i) {
        const A* const own = runs[round].at;
        use(i, own[0], round > 0 || lane > 0 ? x[i - 1] : 0, mean);
        NERV_UNROLL
        for (int k = 1; k < 4; ++k) use(i + k, own[k], own[k - 1], mean);
      });
    }
  }

  // Whether `test(frame)` holds for any frame. It is called once for each.
  template <class Test>
  __device__ __forceinline__ bool any_frame(const Test& test) const {
    return __syncthreads_or(int(threadIdx.x) < frames() && test(threadIdx.x));
  }
};

#else

template <class A, int>
struct FrameTile {
  using Cell = typename Simd<A, kSimdBytes>::Register;
  A* data;  // aligned as a Cell
  int given_frames;

  static constexpr int kMostFrames = kSimdBytes / sizeof(A);
  static constexpr int pitch_for(int) { return kMostFrames; }
  static constexpr int frames() { return kMostFrames; }
  static constexpr int pitch() { return kMostFrames; }
  static constexpr int cell_step() { return 1; }

  template <class Body>
  NERV_HD void each_item(int items, const Body& body) const {
    for (int item = 0; item < items; ++item) body(item, reinterpret_cast<Cell*>(data));
  }

  static constexpr int kLanes = 1;
  template <int, class Body>
  NERV_HD void each_frame(const Body& body) const {
    for (int frame = 0; frame < frames(); ++frame) body(frame);
  }

  template <class Body>
  static NERV_HD void along(int count, const Body& body) {
#pragma omp simd
    for (int i = 0; i < count; ++i) body(i);
  }

  template <int, class Use>
  static NERV_HD void with_mean(const A* __restrict__ x, int count, const Use& use) {
    const auto plus = [](auto a, auto b) { return a + b; };
    const A mean = simd_reduce<kMostFrames>(count, A(0), [&](auto i) { return x[i]; }, plus) / count;
    use(0, x[0], 0, mean);
    along(count - 1, [&](int i) { use(i + 1, x[i + 1], x[i], mean); });
  }

  template <class Test>
  NERV_HD bool any_frame(const Test& test) const {
    bool any = false;
    for (int frame = 0; frame < frames(); ++frame) any |= test(frame);
    return any;
  }
};

#endif

}  // namespace nerv::features
