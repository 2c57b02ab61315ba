// The GPU side of groups.h, in one cooperative launch. Integer atomics count each row's positions and rank them in
// order of arrival. A row with at most one position is then done. Larger groups are given a range of `order` and are
// merge-sorted, in as many rounds as the largest needs, so that the result is deterministic.
#pragma once

#include <cooperative_groups.h>
#include <cooperative_groups/scan.h>

#include "arch/warps.cuh"
#include "loops/launch.cuh"

namespace nerv {

// `order` has one entry for each row, and then a double buffer for sorting the groups of more than one position.
inline int64_t order_size(const RowIndex& index) { return index.height + 2 * index.count; }

constexpr int kGroupingThreads = 1024;

struct GroupingTotals {
  int64_t used;
  int rounds;
};

__device__ __forceinline__ int64_t fetch_add(int64_t& total, int64_t amount) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(&total), amount);
}

static __global__ void __launch_bounds__(kGroupingThreads)
    groups_kernel(const RowIndex index, const Groups out, int64_t* const ranks, GroupingTotals* const totals) {
  const auto grid = cooperative_groups::this_grid();
  const auto each = [&](int64_t count, const auto& body) {
    for (int64_t i = grid.thread_rank(); i < count; i += grid.size()) body(i);
  };

  each(index.height, [&](int64_t row) { out.groups[row] = {row, row}; });
  __shared__ GroupingTotals own;  // the block's subtotal, so that only one thread needs a global atomic
  if (threadIdx.x == 0) own = {0, 0};
  if (grid.thread_rank() == 0) *totals = {index.height, 0};
  grid.sync();

  int64_t highest_rank = 0;
  each(index.count, [&](int64_t at) {
    index.with_row(at, [&](int64_t row) {
      const int64_t rank = ranks[at] = fetch_add(out.groups[row].end, 1) - row;
      if (rank == 0) out.order[row] = at;
      highest_rank = std::max(highest_rank, rank);
    });
  });
  if (highest_rank > 0) atomicMax(&own.rounds, 64 - __clzll(highest_rank));
  __syncthreads();
  if (threadIdx.x == 0 && own.rounds > 0) atomicMax(&totals->rounds, own.rounds);
  grid.sync();
  const int rounds = totals->rounds;
  if (rounds == 0) return;

  const auto each_longer_group = [&](const auto& body) {
    each(index.height, [&](int64_t row) {
      if (const int64_t size = out.groups[row].size(); size > 1) body(row, size);
    });
  };
  int64_t needed = 0;
  each_longer_group([&](int64_t, int64_t size) { needed += size; });
  int64_t begin = cooperative_groups::exclusive_scan(
      cooperative_groups::tiled_partition<kWarp>(cooperative_groups::this_thread_block()), needed);
  const int64_t of_warp = threadIdx.x % kWarp == kWarp - 1 ? fetch_add(own.used, begin + needed) : 0;
  __syncthreads();
  if (threadIdx.x == 0) own.used = fetch_add(totals->used, own.used);
  __syncthreads();
  begin += own.used + __shfl_sync(kAllLanes, of_warp, kWarp - 1);
  each_longer_group([&](int64_t row, int64_t size) { out.groups[row] = {begin, begin + size}, begin += size; });

  // After round n, each run of 2^n ranks is sorted. The two buffers alternate, and the last round writes the first.
  for (int round = 0; round <= rounds; ++round) {
    grid.sync();
    const auto half = [&](int after) { return out.order + (rounds - after) % 2 * index.count; };
    const int64_t length = int64_t{1} << round >> 1;
    each(index.count, [&](int64_t at) {
      index.with_row(at, [&](int64_t row) {
        const Range group = out.groups[row];
        if (group.size() < 2) return;
        int64_t rank = ranks[at];
        if (round > 0) {
          const int64_t *const sorted = half(round - 1) + group.begin, other = (rank ^ length) & -length;
          const int64_t earlier = partition_point(other, std::min(other + length, group.size()),
                                                  [&](int64_t place) { return sorted[place] < at; });
          ranks[at] = rank = (rank & ~length) + earlier - other;
        }
        half(round)[group.begin + rank] = at;
      });
    });
  }
}

inline void fill_groups(const RowIndex& index, Groups out) {
  const loops::Workspace<int64_t> ranks(index.count);
  const loops::Workspace<GroupingTotals> totals(1);
  const int64_t blocks = ceil_div(std::max(index.count, index.height), kGroupingThreads);
  loops::Launch(std::clamp<int64_t>(blocks, 1, current_gpu().sm_count), kGroupingThreads)
      .cooperative()
      .run(groups_kernel, index, out, ranks.data(), totals.data());
}

}  // namespace nerv
