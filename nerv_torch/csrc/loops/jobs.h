// for_jobs(jobs, scratch_bytes) runs the tiles of many small ops of one type in one launch (a multi-tensor apply).
//
// A job is an op as in tiles.h, with a method `tiles()` that counts its tiles. The jobs must not depend on each other.
// On a GPU the launch is a programmatic dependent one, and the jobs travel as the kernel's argument.
#pragma once

#include <vector>

#include "loops/tiles.h"

#ifdef __CUDACC__
#include "loops/block_reduce.cuh"
#endif

namespace nerv {

#ifdef __CUDACC__

namespace loops {

// A kernel's arguments may pass 4 KB only with drivers that CUDA 12 does not yet require.
constexpr int kArgumentBytes = CUDART_VERSION >= 13000 ? 8 << 10 : 4 << 10;

// As many jobs as fit a kernel's arguments. The tiles of each are a range of the grid's blocks.
template <class Job, int kMostOf = 48>
class JobTable {
 public:
  static constexpr int kMostJobs =
      std::min<int>(kMostOf, (kArgumentBytes - alignof(Job)) / (sizeof(Job) + sizeof(unsigned)));

  // Calls `launch(table, blocks)` as often as it takes to cover all the jobs.
  template <class Launcher>
  static void each(const std::vector<Job>& jobs, const Launcher& launch) {
    for (size_t next = 0; next < jobs.size();) {
      JobTable table;
      int64_t blocks = 0;
      for (int i = 0; i < kMostJobs; ++i) {
        table.starts_[i] = static_cast<unsigned>(blocks);
        if (next == jobs.size()) continue;
        memcpy(table.jobs_[i], &jobs[next], sizeof(Job));
        blocks += jobs[next++].tiles();
      }
      launch(table, blocks);
    }
  }

  // This block's job, and its `tile` within that job.
  __device__ __forceinline__ const Job& find(int& tile) const {
    int index = 0;
    NERV_UNROLL
    for (int i = 1; i < kMostJobs; ++i) index += blockIdx.x >= starts_[i];
    tile = blockIdx.x - (kMostJobs > 1 ? starts_[index] : 0);
    return *reinterpret_cast<const Job*>(jobs_[index]);
  }

 private:
  alignas(Job) char jobs_[kMostJobs][sizeof(Job)];
  unsigned starts_[kMostJobs];
};

template <class Table>
__global__ void __launch_bounds__(kBlock, 4) jobs_kernel(const __grid_constant__ Table table) {
  extern __shared__ __align__(16) unsigned char shared[];
  int tile;
  const auto& job = table.find(tile);
  wait_for_prior_grid();
  job(int64_t{tile}, shared);
}

}  // namespace loops

template <class Job, int kMostInALaunch = 48>
void for_jobs(const std::vector<Job>& jobs, size_t scratch_bytes = 0) {
  using Table = loops::JobTable<Job, kMostInALaunch>;
  Table::each(jobs, [&](const Table& table, int64_t blocks) {
    loops::Launch(loops::grid_of(blocks), loops::kBlock, scratch_bytes)
        .programmatic_dependent()
        .run(loops::jobs_kernel<Table>, table);
  });
}

#else

template <class Job, int = 0>
void for_jobs(const std::vector<Job>& jobs, size_t scratch_bytes = 0) {
  for (const Job& job : jobs) for_tiles(job, job.tiles(), scratch_bytes);
}

#endif

// A single job, whose blocks need not search for it.
template <class Job>
void for_job(const Job& job, size_t scratch_bytes = 0) {
  for_jobs<Job, 1>({job}, scratch_bytes);
}

// A phase of a tile, like `block_for`, that gives every thread the sum of `term(item)`. A tile may have one such phase.
template <class A, class Term>
NERV_HD A block_sum(int items, const Term& term) {
  const auto plus = [](auto a, auto b) { return a + b; };
#if defined(__CUDA_ARCH__)
  A sum = 0;
#pragma unroll 16
  for (int item = threadIdx.x; item < items; item += loops::kBlock) sum += term(item);
  return loops::ThreadGroup().reduce(sum, A(0), plus);
#elif defined(__CUDACC__)
  return 0;  // nvcc's host pass, which never runs a tile
#else
  return simd_reduce<kSimdStep<A> >(items, A(0), term, plus);
#endif
}

// Within a tile, adds up `count` terms for each of several vectors of N elements. On a GPU, threads share the terms of
// a vector when there are many.
template <class A, int N>
class VectorSums {
 public:
  static constexpr int kScratchBytes = kTileItems * sizeof(Lanes<A, N>);

  // For sums of about this many terms.
  explicit VectorSums([[maybe_unused]] int64_t count) {
#ifdef __CUDACC__
    while (sharing_ < 32 && 4 * sharing_ < count) sharing_ *= 2;
#endif
  }

  // How many vectors a tile takes.
  NERV_HD int vectors() const { return kTileItems / sharing_; }

  template <class T>
  struct Terms {
    const T* first;
    int lanes;  // those of the vector that exist
  };

  // `terms(v)` gives the Terms of vector v, which lie `stride` apart. `finish(v, sum)` takes its result.
  template <class Find, class Finish>
  NERV_HD void run(int used, int count, int64_t stride, void* scratch, const Find& terms, const Finish& finish) const {
    auto* const parts = static_cast<Lanes<A, N>*>(scratch);
    block_for(used * sharing_, [&](int item) {
      const int share = item / used;
      const auto of = terms(item % used);
      Lanes<A, N> sum = all_lanes<N>(A(0));
      read_strided<N>(
          of.first + share * stride, sharing_ * stride, ceil_div(count - share, sharing_),
          [&](int, int k, A term) { sum.at[k] += term; }, of.lanes);
      parts[item] = sum;
    });
    block_for(used, [&](int v) {
      Lanes<A, N> sum = parts[v];
      for (int share = 1; share < sharing_; ++share) {
        const Lanes<A, N> part = parts[share * used + v];
        each_lane<N>([&](int k) { sum.at[k] += part[k]; });
      }
      finish(v, sum);
    });
  }

 private:
  int sharing_ = 1;
};

}  // namespace nerv
