// Passes that are written once for both devices. Each item of work goes to a group of threads: on the GPU some lanes of
// a warp, or a block, and on the CPU one thread with its SIMD lanes.
//
//   for_each_group(rows, width, [=] NERV_DEVICE(const Group& group, int64_t row) { group.each(width, ...); });
#pragma once

#include <functional>

#include "common/device.h"
#include "common/tensor.h"
#include "loops/values.h"

#ifdef __CUDACC__
#include "arch/warps.cuh"
#include "loops/launch.cuh"
#define NERV_DEVICE __device__
#define NERV_INLINE __device__ __forceinline__
#define NERV_SHARED __shared__
#else
#include "loops/simd.h"
#define NERV_DEVICE
#define NERV_INLINE NERV_HD
#define NERV_SHARED
#endif

namespace nerv::trellis {

// The larger of two values, or of two SIMD registers. It need not keep a NaN.
struct Larger {
  template <class A>
  NERV_INLINE A operator()(A a, A b) const {
#ifdef __CUDACC__
    return ::fmax(a, b);
#else
    return a < b ? b : a;
#endif
  }
};

#ifdef __CUDACC__

constexpr int kGroupBlock = 128, kWarpsPerBlock = kGroupBlock / kWarp;

template <class V, class Move>
NERV_INLINE V shuffle_words(V value, const Move& move) {
  auto words = nerv::bit_cast<Pack<uint32_t, sizeof(V) / 4>>(value);
  NERV_UNROLL
  for (uint32_t& word : words.at) word = move(word);
  return nerv::bit_cast<V>(words);
}

// `size` adjacent lanes of a warp, where `size` is a power of two.
struct Group {
  int size, lane;
  unsigned mask;

  NERV_INLINE explicit Group(int size)
      : size(size), lane(threadIdx.x & (size - 1)), mask(kAllLanes >> (kWarp - size) << (threadIdx.x % kWarp - lane)) {}

  NERV_INLINE bool leads() const { return lane == 0; }
  NERV_INLINE int warp() const { return threadIdx.x / kWarp; }
  NERV_INLINE void synchronize() const { __syncwarp(mask); }

  // Calls `body(i)` for i in [0, count). `each` becomes a SIMD loop on the CPU, so its calls must be independent.
  template <class Body>
  NERV_INLINE void each_scalar(int count, const Body& body) const {
#pragma unroll 2
    for (int i = lane; i < count; i += size) body(i);
  }
  template <class Body>
  NERV_INLINE void each(int count, const Body& body) const {
    each_scalar(count, body);
  }

  // Every lane gets the merge of all the lanes' values.
  template <class V, class Merge>
  NERV_INLINE V all_reduce(V value, const Merge& merge) const {
    NERV_ROLLED
    for (int distance = size / 2; distance > 0; distance /= 2)
      value = merge(value, shuffle_words(value, [&](uint32_t word) { return __shfl_xor_sync(mask, word, distance); }));
    return value;
  }

  template <class V, class Term, class Merge>
  NERV_INLINE V reduce(int count, V total, const Term& term, const Merge& merge) const {
    each(count, [&](int i) { total = merge(total, term(i)); });
    return all_reduce(total, merge);
  }
};

struct Block {
  NERV_INLINE bool leads() const { return threadIdx.x == 0; }
  NERV_INLINE void synchronize() const { __syncthreads(); }

  template <class Body>
  NERV_INLINE void each_scalar(int count, const Body& body) const {
    NERV_ROLLED
    for (int i = threadIdx.x; i < count; i += blockDim.x) body(i);
  }
};

template <class Body>
__global__ void __launch_bounds__(kGroupBlock)
    groups_kernel(int64_t count, int log2_size, const __grid_constant__ Body body) {
  const int64_t item = (int64_t{blockIdx.x} * kGroupBlock + threadIdx.x) >> log2_size;
  wait_for_prior_grid();
  if (item < count) body(Group(1 << log2_size), item);
}

template <int kMostThreads, class Body>
__global__ void __launch_bounds__(kMostThreads, 1) blocks_kernel(const __grid_constant__ Body body) {
  body(Block{}, blockIdx.x);
}

// Calls `body(group, item)` for each of `count` items. An item has work for `lanes` threads, and gets up to a warp.
template <class Body>
void for_each_group(int64_t count, int64_t lanes, const Body& body) {
  int log2_size = 0;
  while (1 << log2_size < std::min<int64_t>(lanes, kWarp)) ++log2_size;
  loops::launch_dependent(groups_kernel<Body>, ceil_div(count << log2_size, kGroupBlock), kGroupBlock, 0, count,
                          log2_size, body);
}

// The same with a block for each item. It is no dependent launch, which could put all the blocks on the few SMs that
// the kernel before has left free.
template <int kMostThreads, class Body>
void for_each_block(int64_t count, int64_t threads, size_t shared_bytes, const Body& body) {
  loops::launch(blocks_kernel<kMostThreads, Body>, count, round_up(std::min<int64_t>(threads, kMostThreads), kWarp),
                shared_bytes, body);
}

inline void fill_bytes(void* to, int byte, int64_t count) {
  if (count > 0) check_cuda(cudaMemsetAsync(to, byte, count, current_stream()));
}

#else

constexpr int kWarp = 32, kWarpsPerBlock = 1;

struct Group {
  static constexpr int size = 1, lane = 0;

  bool leads() const { return true; }
  int warp() const { return 0; }
  void synchronize() const {}

  template <class Body>
  NERV_INLINE void each_scalar(int count, const Body& body) const {
    for (int i = 0; i < count; ++i) body(i);
  }
  template <class Body>
  NERV_INLINE void each(int count, const Body& body) const {
    simd_for<kSimdStep<float>>(count, body);
  }

  template <class V, class Merge>
  NERV_INLINE V all_reduce(V value, const Merge&) const {
    return value;
  }

  template <class V, class Term, class Merge>
  NERV_INLINE V reduce(int count, V identity, const Term& term, const Merge& merge) const {
    return simd_reduce<kSimdStep<float>>(count, identity, term, merge);
  }
};

using Block = Group;

template <class Body>
void for_each_item(int64_t count, int64_t grain, const Body& body) {
  parallel_for(count, grain, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    const Body own = body;  // no store can alias a local copy, so what it has captured stays in registers
    for (int64_t item = begin; item < end; ++item) own(Group{}, item);
  });
}

template <class Body>
void for_each_group(int64_t count, int64_t lanes, const Body& body) {
  for_each_item(count, 512 / std::max<int64_t>(lanes, 1) + 1, body);
}

template <int kMostThreads, class Body>
void for_each_block(int64_t count, int64_t, size_t, const Body& body) {
  for_each_item(count, 1, body);
}

inline void fill_bytes(void* to, int byte, int64_t count) {
  parallel_for(count, 1 << 20,
               [=](int64_t begin, int64_t end) { memset(static_cast<char*>(to) + begin, byte, end - begin); });
}

#endif

// A vector of 16 bytes on the GPU, or of any size on the CPU. nvcc would move a struct of 16-bit floats one at a time.
template <class Vector>
NERV_INLINE Vector load_vector(const Vector* from) {
#ifdef __CUDACC__
  const uint4 words = *reinterpret_cast<const uint4*>(from);  // a bit_cast straight from memory would read bytes
  return nerv::bit_cast<Vector>(words);
#else
  return *from;
#endif
}

template <class Vector>
NERV_INLINE void store_vector(Vector* to, const Vector& vector) {
#ifdef __CUDACC__
  __stwb(reinterpret_cast<uint4*>(to), nerv::bit_cast<uint4>(vector));
#else
  *to = vector;
#endif
}

// Uninitialised room for `count` values, on the device of `beside`.
template <class V>
class Scratch {
 public:
  Scratch(const Tensor& beside, int64_t count) {
    if (count > 0) tensor_ = beside.new_empty({count * static_cast<int64_t>(sizeof(V))}, Dtype::kUInt8);
  }
  V* data() const { return static_cast<V*>(tensor_.address()); }

 private:
  Tensor tensor_;
};

}  // namespace nerv::trellis
