// A block moves a tile of 64 rows by 128 columns of a target whose slabs are stacked. A thread has a strip of 8 columns
// in each of 4 rows, and moves them with 16-byte accesses where they are aligned. When the source is transposed,
// neighbouring threads take neighbouring rows, which makes its reads coalesce.
#include "recurrent/transfer.h"

#include "common/device.h"

namespace nerv::recurrent {
namespace {

constexpr int kStrip = 8, kTurns = 4, kSide = 16, kThreads = kSide * kSide;
constexpr int kTileRows = kSide * kTurns, kTileCols = kSide * kStrip;

struct Place {
  int slab, row;
  bool present;
};

template <class Body>
NERV_HD void with_type(const Grid& grid, Body body) {
  switch (grid.dtype) {
    case Dtype::kFloat32:
      return body(static_cast<float*>(grid.data));
    case Dtype::kFloat64:
      return body(static_cast<double*>(grid.data));
    case Dtype::kFloat16:
      return body(static_cast<Half*>(grid.data));
    default:
      return body(static_cast<BFloat16*>(grid.data));
  }
}

NERV_HD int64_t offset(const Grid& grid, Place at, int col) {
  return at.slab * grid.stride[0] + at.row * grid.stride[1] + col * grid.stride[2];
}

NERV_HD bool is_whole(const Grid& grid, const void* first, int col) {
  return grid.stride[2] == 1 && col + kStrip <= grid.size[2] && reinterpret_cast<uintptr_t>(first) % 16 == 0;
}

template <class T>
NERV_HD Pack<T, kStrip> load(const T* base, const Grid& from, Place at, int col) {
  const T* first = base + offset(from, at, col);
  if (at.present && is_whole(from, first, col)) return *reinterpret_cast<const Pack<T, kStrip>*>(first);
  const int count = at.present ? static_cast<int>(from.size[2]) - col : 0;
  Pack<T, kStrip> strip{};
  NERV_UNROLL
  for (int j = 0; j < kStrip; ++j, first += from.stride[2]) {
    if (j < count) strip.at[j] = *first;
  }
  return strip;
}

template <class T>
NERV_HD void store(T* base, const Grid& to, Place at, int col, const Pack<T, kStrip>& strip) {
  if (at.slab >= to.size[0]) return;
  T* first = base + offset(to, at, col);
  if (is_whole(to, first, col)) {
    *reinterpret_cast<Pack<T, kStrip>*>(first) = strip;
    return;
  }
  NERV_UNROLL
  for (int j = 0; j < kStrip; ++j, first += to.stride[2]) {
    if (col + j < to.size[2]) *first = strip.at[j];
  }
}

// The source is one of the loops' own buffers, so it has type F and whole strips.
template <class F>
NERV_HD void sum_rows(const Grid& from, Place at, int col, F (&sums)[kStrip]) {
  const F* first = static_cast<const F*>(from.data) + offset(from, at, col);
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
  for (int row = 0; row < static_cast<int>(from.size[1]); ++row) {
    const auto strip = *reinterpret_cast<const Pack<F, kStrip>*>(first + row * from.stride[1]);
    NERV_UNROLL
    for (int j = 0; j < kStrip; ++j) sums[j] += strip.at[j];
  }
}

template <class F>
NERV_HD void move(const Transfers& all, const Transfer& job, int64_t tile, int thread) {
  const Schedule& schedule = all.schedule;
  const uint32_t number = tile - job.first_tile, rows = job.to.size[1];
  const int down = job.transposes ? thread % kSide : thread / kSide,
            across = job.transposes ? thread / kSide : thread % kSide;
  const int col = number % job.tiles_across * kTileCols + across * kStrip;
  if (col >= job.to.size[2]) return;
  Place places[kTurns];
  NERV_UNROLL
  for (int i = 0; i < kTurns; ++i) {
    const uint32_t stacked = number / job.tiles_across * kTileRows + i * kSide + down;
    const int slab = stacked / rows, row = stacked % rows;
    bool present = slab < job.from.size[0] && slab < job.to.size[0] && row < job.from.size[1] && col < job.from.size[2];
    if (job.rule == Rule::kLiveSteps) present = present && schedule.flags(slab, row).live;
    if (job.rule == Rule::kInitialState) present = present && !schedule.starts_afresh(row);
    places[i] = {slab, row, present};
  }
  if (places[0].slab >= job.to.size[0]) return;

  if (job.rule == Rule::kUnwritten) {
    return with_type(job.to, [&](auto* base) {
      Pack<std::remove_pointer_t<decltype(base)>, kStrip> ones;
      memset(static_cast<void*>(&ones), 0xff, sizeof ones);
      NERV_UNROLL
      for (int i = 0; i < kTurns; ++i) store(base, job.to, places[i], col, ones);
    });
  }

  F values[kTurns][kStrip] = {};
  if (job.rule == Rule::kSumOfRows) {  // its target has a row for each gate, so all are in the first turn
    if (places[0].present) sum_rows(job.from, places[0], col, values[0]);
  } else {
    with_type(job.from, [&](auto* base) {
      decltype(load(base, job.from, places[0], col)) strips[kTurns];
      NERV_UNROLL
      for (int i = 0; i < kTurns; ++i) strips[i] = load(base, job.from, places[i], col);
      // An addition on the GPU makes every NaN the canonical one, so no copied value can look unwritten.
      NERV_UNROLL
      for (int i = 0; i < kTurns * kStrip; ++i)
        values[i / kStrip][i % kStrip] += static_cast<F>(strips[i / kStrip].at[i % kStrip]);
    });
  }

  const bool checks_lengths = schedule.lengths && (job.rule == Rule::kInitialState || job.rule == Rule::kFinalState);
  NERV_UNROLL
  for (int i = 0; checks_lengths && i < kTurns; ++i) {
    if (all.bad_length.within(schedule.lengths[places[i].row], schedule.steps + 1)) continue;
    for (F& value : values[i]) value = NAN;
  }
  with_type(job.to, [&](auto* base) {
    using T = std::remove_pointer_t<decltype(base)>;
    NERV_UNROLL
    for (int i = 0; i < kTurns; ++i) {
      Pack<T, kStrip> strip;
      NERV_UNROLL
      for (int j = 0; j < kStrip; ++j) strip.at[j] = static_cast<T>(values[i][j]);
      store(base, job.to, places[i], col, strip);
    }
  });
}

NERV_HD const Transfer& job_of(const Transfers& all, int64_t tile) {
  int index = 0;
  NERV_UNROLL
  for (int i = 1; i < Transfers::kCapacity; ++i) index += i < all.count && all.jobs[i].first_tile <= tile;
  return all.jobs[index];
}

#ifdef __CUDACC__

template <class F>
__global__ void __launch_bounds__(kThreads, 3) transfer_kernel(const __grid_constant__ Transfers all) {
  move<F>(all, job_of(all, blockIdx.x), blockIdx.x, threadIdx.x);
}

template <class F>
void launch(const Transfers& all) {
  transfer_kernel<F><<<all.tiles, kThreads, 0, current_stream()>>>(all);
}

#else

template <class F>
void launch(const Transfers& all) {
  parallel_for(all.tiles, 32, [&](int64_t tile, int64_t end) {
    for (; tile < end; ++tile) {
      const Transfer& job = job_of(all, tile);
      for (int thread = 0; thread < kThreads; ++thread) move<F>(all, job, tile, thread);
    }
  });
}

#endif

}  // namespace

Grid Grid::of(const Tensor& t, int64_t slabs) {
  if (!t) return {};
  if (t.dim() == 3)
    return {t.address(), t.dtype(), {t.size(0), t.size(1), t.size(2)}, {t.stride(0), t.stride(1), t.stride(2)}};
  const int64_t part = t.size(0) / slabs;
  if (t.dim() == 1) return {t.address(), t.dtype(), {slabs, 1, part}, {part * t.stride(0), 0, t.stride(0)}};
  return {t.address(), t.dtype(), {slabs, part, t.size(1)}, {part * t.stride(0), t.stride(0), t.stride(1)}};
}

void Transfers::add(Grid to, Grid from, Rule rule) {
  if (to.size[0] * to.size[1] * to.size[2] == 0) return;
  NERV_CHECK(count < kCapacity, "too many transfers");
  if (rule == Rule::kCopy && to.stride[1] == 1 && to.stride[2] != 1) {
    for (Grid* grid : {&to, &from})
      std::swap(grid->size[1], grid->size[2]), std::swap(grid->stride[1], grid->stride[2]);
  }
  const uint32_t across = ceil_div(to.size[2], kTileCols);
  jobs[count++] = {to, from, rule, from.stride[1] == 1 && from.stride[2] > 1, across, tiles};
  tiles += ceil_div(to.size[0] * to.size[1], kTileRows) * across;
  wide = wide || to.dtype == Dtype::kFloat64;
}

void Transfers::run() const {
  if (count > 0) wide ? launch<double>(*this) : launch<float>(*this);
}

}  // namespace nerv::recurrent
