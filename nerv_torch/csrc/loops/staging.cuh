// Copies between global and shared memory. Those on the way in hold no registers, so a whole tile is in flight at once.
#pragma once

#include "arch/cp_async.cuh"
#include "loops/vector.cuh"

namespace nerv {
namespace loops {

constexpr int kLineBytes = 128, kSectorBytes = 32;

// The blocks of kBlock threads that fill an SM, for the launch bounds of a kernel that waits on memory.
constexpr int kResidentBlocks = kCompiled.threads_per_sm == 2048 ? 8 : 4;

// The launch's shared memory.
__device__ __forceinline__ unsigned char* staging_area() {
  extern __shared__ __align__(kLineBytes) unsigned char area[];
  return area;
}

// The bytes by which an address is past the start of a cache line.
NERV_HD int in_line(const void* address) { return reinterpret_cast<uintptr_t>(address) % kLineBytes; }

// The elements before the next multiple of 16 bytes, of `count` at most.
template <class T, class Count>
NERV_HD int unaligned_head(const T* address, Count count) {
  return static_cast<int>(std::min<Count>((-in_line(address) & 15) / sizeof(T), count));
}

// A line of elements at any address can be copied in the aligned vectors that cover it, if it keeps its place within
// 16 bytes. This is that place.
template <class T>
NERV_HD int skew_of(const T* address) {
  return in_line(address) % 16 / sizeof(T);
}

// The least pitch, from `room` on, at which lines that were `stride` apart all keep theirs.
template <class T>
int pitch_like(int64_t stride, int room) {
  return room + ((stride - room) & (kVectorWidth<T> - 1));
}

// The aligned vector that holds an element. It may begin before a tensor, but then within its allocation.
template <class T>
__device__ __forceinline__ T* vector_at(T* element) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(element) & ~uintptr_t{15});
}

// Of a matrix with packed rows.
template <class T>
NERV_HD T* end_of(const View<T>& m) {
  return m.row(m.rows - 1) + m.cols;
}

// Starts copies of the vectors that hold `count` elements a step apart, as far as they lie before the tensor's `end`.
template <int kUnroll, class T>
__device__ __forceinline__ void start_covering(const T* from, int64_t from_step, const T* end, T* to, int to_step,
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

// From Hopper on, one instruction brings a stretch of memory to the L2 cache. Its unaligned ends are left out.
template <class T>
__device__ __forceinline__ void prefetch(const T* from, int count) {
#if __CUDA_ARCH__ >= 900
  const int head = unaligned_head(from, count), bytes = (count - head) * sizeof(T) / 16 * 16;
  if (bytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from + head), "r"(bytes));
#endif
}

// Shares out `count` vectors of 16 bytes from `first` on, as `visit(number)`, so that each warp begins on a cache line.
template <int kUnroll, class Visit>
__device__ __forceinline__ void share_by_lines(const void* first, int count, int thread, int threads,
                                               const Visit& visit) {
  int number = thread - (threads < 8 ? 0 : in_line(first) / 16);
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

// Shares a copy among a block: `vector(i)` for each aligned vector of `global`, and `element(i)` for those around them.
template <class T, class ByVector, class ByElement>
__device__ __forceinline__ void share_copy(const T* global, int count, const ByVector& vector,
                                           const ByElement& element) {
  constexpr int N = kVectorWidth<T>;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int head = unaligned_head(global, count), body = (count - head) & -N;
  share_by_lines<2>(global + head, body / N, thread, blockDim.x * blockDim.y, [&](int n) { vector(head + n * N); });
  if (thread < count - body) element(thread < head ? thread : thread + body);
}

// The room for a copy of `count` elements, and where in it the copy begins so as to lie in lines as the original does.
// A copy whose two sides disagree in that runs 6% slower.
template <class T>
NERV_HD constexpr int staged_bytes(int count) {
  return round_up(count * static_cast<int>(sizeof(T)), kLineBytes) + kLineBytes;
}

template <class T>
__device__ __forceinline__ T* staged_like(const T* original, unsigned char* room) {
  return reinterpret_cast<T*>(room + in_line(original));
}

// Starts a copy by the whole block, and returns where it will be. `finish_staging` waits for it.
template <class T>
__device__ __forceinline__ T* stage(const T* from, int count, unsigned char* room) {
  T* const to = staged_like(from, room);
  share_copy(from, count, [&](int i) { cp_async(from + i, to + i); }, [&](int i) { to[i] = from[i]; });
  return to;
}

__device__ __forceinline__ void finish_staging() {
  cp_async_wait_all();
  __syncthreads();
}

// The way back, once all threads have got here. `from` is aligned like `to`.
template <class T>
__device__ __forceinline__ void unstage(const T* from, int count, T* to) {
#if __CUDA_ARCH__ >= 900
  // Hopper's copy engine is the faster way for whole sectors, and much the slower for anything else.
  if (const int bytes = count * sizeof(T); (in_line(to) | bytes) % kSectorBytes == 0) {
    fence_proxy_async();
    __syncthreads();
    if (threadIdx.x + threadIdx.y > 0) return;
    asm volatile(
        "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::"l"(to),
        "r"(shared_address(from)), "r"(bytes)
        : "memory");
    return;
  }
#endif
  const auto by_vector = [&](int i) {
    Vector<T, kVectorWidth<T>> vector;
    vector.load(from + i);
    vector.store(to + i);
  };
  __syncthreads();
  share_copy(to, count, by_vector, [&](int i) { to[i] = from[i]; });
}

}  // namespace loops
}  // namespace nerv
