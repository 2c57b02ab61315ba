// Copies between global and shared memory. Loads use cp.async, which needs no registers, so a whole tile is in flight.
#pragma once

#include "arch/bulk_copy.cuh"
#include "arch/cp_async.cuh"
#include "loops/vector.cuh"

namespace nerv {
namespace loops {

constexpr int kLineBytes = 128, kSectorBytes = 32;

// The blocks of kBlock threads that fill an SM, for the launch bounds of a kernel that waits on memory.
constexpr int kResidentBlocks = kCompiled.threads_per_sm == 2048 ? 8 : 4;

// The block's dynamic shared memory.
__device__ __forceinline__ unsigned char* dynamic_shared() {
  extern __shared__ __align__(kLineBytes) unsigned char shared_memory[];
  return shared_memory;
}

// The bytes by which an address is past the start of a cache line.
NERV_HD int offset_in_line(const void* address) { return reinterpret_cast<uintptr_t>(address) % kLineBytes; }

// The elements before the next multiple of 16 bytes, of `count` at most.
template <class T, class Count>
NERV_HD int unaligned_head(const T* address, Count count) {
  return static_cast<int>(std::min<Count>((-offset_in_line(address) & 15) / sizeof(T), count));
}

// The elements by which an address is past a multiple of 16 bytes. Unaligned data can be copied in the aligned vectors
// that cover it, if the copy has the same misalignment.
template <class T>
NERV_HD int misalignment(const T* address) {
  return offset_in_line(address) % 16 / sizeof(T);
}

// The smallest pitch, of at least `min_pitch`, at which copies of rows `stride` apart all keep their misalignment.
template <class T>
int pitch_like(int64_t stride, int min_pitch) {
  return min_pitch + ((stride - min_pitch) & (kVectorWidth<T> - 1));
}

// The aligned vector that holds an element. It may begin before a tensor, but then within its allocation.
template <class T>
__device__ __forceinline__ T* vector_at(T* element) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(element) & ~uintptr_t{15});
}

// The address past the last element of a matrix whose columns have stride 1.
template <class T>
NERV_HD T* end_of(const View<T>& m) {
  return m.row(m.rows - 1) + m.cols;
}

// Issues cp.async for the aligned vectors that contain `count` elements, `from_step` apart. Reads nothing past `end`.
template <int kUnroll, class T>
__device__ __forceinline__ void cp_async_covering(const T* from, int64_t from_step, const T* end, T* to, int to_step,
                                                  int count) {
  constexpr int N = kVectorWidth<T>;
  if (from + (count - 1) * from_step + N <= end) {
#pragma unroll kUnroll
    for (int i = 0; i < count; ++i, from += from_step, to += to_step) cp_async(vector_at(from), vector_at(to));
    return;
  }
  NERV_ROLLED
  for (int i = 0; i < count; ++i, from += from_step, to += to_step) {
    const int64_t left = end - vector_at(from);
    if (left >= N) cp_async(vector_at(from), vector_at(to));
    NERV_ROLLED
    for (int k = 0; left < N && k < left; ++k) vector_at(to)[k] = vector_at(from)[k];
  }
}

// Prefetches a range with one bulk instruction, on GPUs that have it. The range's unaligned ends are left out.
template <class T>
__device__ __forceinline__ void prefetch_to_l2(const T* from, int count) {
  if constexpr (kCompiled.has_clusters) {
    const int head = unaligned_head(from, count), bytes = (count - head) * sizeof(T) / 16 * 16;
    if (bytes > 0) bulk_prefetch(from + head, bytes);
  }
}

// `threads` threads stride over `count` vectors of 16 bytes from `first`, and call `visit(number)` for each. The
// threads are shifted so that each warp's access begins on a cache line.
template <int kUnroll, class Visit>
__device__ __forceinline__ void for_vectors_by_cache_line(const void* first, int count, int thread, int threads,
                                                          const Visit& visit) {
  int number = thread - (threads < 8 ? 0 : offset_in_line(first) / 16);
  if (0 <= number && number < count) visit(number);
#pragma unroll 1
  while ((number += threads) < count) {
    visit(number);
    NERV_UNROLL
    for (int more = 1; more < kUnroll; ++more) {
      if ((number += threads) < count) visit(number);
    }
  }
}

// A copy by the whole block: `vector(i)` for each aligned vector of `global`, and `element(i)` for its unaligned ends.
template <class T, class ByVector, class ByElement>
__device__ __forceinline__ void block_copy(const T* global, int count, const ByVector& vector,
                                           const ByElement& element) {
  constexpr int N = kVectorWidth<T>;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int head = unaligned_head(global, count), body = (count - head) & -N;
  for_vectors_by_cache_line<2>(global + head, body / N, thread, blockDim.x * blockDim.y,
                               [&](int n) { vector(head + n * N); });
  if (thread < count - body) element(thread < head ? thread : thread + body);
}

// The size of a shared buffer for `count` elements, and the address in it that has the same offset in a cache line as
// the original. A copy between different offsets runs 6% slower.
template <class T>
NERV_HD constexpr int buffer_bytes(int count) {
  return round_up(count * static_cast<int>(sizeof(T)), kLineBytes) + kLineBytes;
}

template <class T>
__device__ __forceinline__ T* aligned_like(const T* original, unsigned char* buffer) {
  return reinterpret_cast<T*>(buffer + offset_in_line(original));
}

// Starts a copy by the whole block, and returns where it will be. `wait_for_shared_copies` waits for it.
template <class T>
__device__ __forceinline__ T* copy_to_shared_async(const T* from, int count, unsigned char* buffer) {
  T* const to = aligned_like(from, buffer);
  block_copy(from, count, [&](int i) { cp_async(from + i, to + i); }, [&](int i) { to[i] = from[i]; });
  return to;
}

__device__ __forceinline__ void wait_for_shared_copies() {
  cp_async_wait_all();
  __syncthreads();
}

// A copy from shared memory by the whole block, which begins with a barrier. `from` is aligned like `to`.
template <class T>
__device__ __forceinline__ void copy_to_global(const T* from, int count, T* to) {
  // A bulk copy is faster than stores for whole sectors, and much slower for anything else.
  if constexpr (kCompiled.has_clusters) {
    if (const int bytes = count * sizeof(T); (offset_in_line(to) | bytes) % kSectorBytes == 0) {
      fence_proxy_async();
      __syncthreads();
      if (threadIdx.x + threadIdx.y == 0) bulk_store(from, bytes, to);
      return;
    }
  }
  const auto by_vector = [&](int i) {
    Vector<T, kVectorWidth<T>> vector;
    vector.load(from + i);
    vector.store(to + i);
  };
  __syncthreads();
  block_copy(to, count, by_vector, [&](int i) { to[i] = from[i]; });
}

}  // namespace loops
}  // namespace nerv
