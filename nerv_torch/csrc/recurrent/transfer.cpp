// A block moves a tile of 64 rows by 128 columns of one slab. A thread has a strip of 8 columns
// in each of 4 rows, and moves them with 16-byte accesses where they are aligned. When the source is transposed,
// neighbouring threads take neighbouring rows, which makes its reads coalesce. When the target is not aligned, the
// strips of neighbouring threads interleave, which makes the writes of single elements coalesce.
#include "recurrent/transfer.h"

#include <algorithm>

#include "common/device.h"

#ifdef __CUDACC__
#include "loops/launch.cuh"
#endif

namespace nerv::recurrent {
namespace {

constexpr int kStrip = 8, kTurns = 4, kSide = 16, kThreads = kSide * kSide;
constexpr int kTileRows = kSide * kTurns, kTileCols = kSide * kStrip;

constexpr int kFillBytes = 8 * 16 * kThreads;  // of a tile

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

template <class T>
NERV_HD T* at(T* base, const Grid& grid, int slab, int row, int col) {
  return base + (slab * grid.stride[0] + row * grid.stride[1] + col * grid.stride[2]);
}

// How far apart the columns of a strip are.
NERV_HD int spacing(const Transfer& job) { return job.aligned_to || job.transposes ? 1 : kSide; }

NERV_HD void fill(const Transfer& job, uint32_t tile, int thread) {
  const int64_t bytes = job.to.size[2] * (job.to.dtype == Dtype::kFloat64   ? 8
                                          : job.to.dtype == Dtype::kFloat32 ? 4
                                                                            : 2);
  const uint64_t bits = job.rule == Rule::kUnwritten ? ~uint64_t{0} : 0;
  NERV_UNROLL
  for (int i = 0; i < kFillBytes; i += 16 * kThreads) {
    const int64_t byte = int64_t{tile} * kFillBytes + i + 16 * thread;
    if (byte < bytes) *reinterpret_cast<Pack<uint64_t, 2>*>(static_cast<char*>(job.to.data) + byte) = {bits, bits};
  }
}

// A thread takes one column. The source is one of the loops' own buffers, so it has type F.
template <class F>
NERV_HD void sum_rows(const Transfer& job, int slab, int col) {
  constexpr int kAtOnce = 32;
  if (col >= job.to.size[2]) return;
  const F* column = at(static_cast<const F*>(job.from.data), job.from, slab, 0, col);
  const int stride = job.from.stride[1];
  F sum = 0;
  for (int left = job.from.size[1]; left > 0; left -= kAtOnce, column += int64_t{kAtOnce} * stride) {
    F terms[kAtOnce];
    NERV_UNROLL
    for (int i = 0; i < kAtOnce; ++i) terms[i] = i < left ? column[int64_t{i} * stride] : 0;
    NERV_UNROLL
    for (int i = 0; i < kAtOnce; ++i) sum += terms[i];
  }
  with_type(job.to, [&](auto* base) { *at(base, job.to, slab, 0, col) = sum; });
}

// Reads the strips whose bit is set in `present`. The additions make every NaN the GPU's canonical one, so no copied
// value can look unwritten.
template <class T, class F>
NERV_HD void load(const T* first, const Transfer& job, int col, int present, F (&values)[kTurns][kStrip]) {
  const int count = static_cast<int>(job.from.size[2]) - col;
  const int64_t down = kSide * job.from.stride[1];
  Pack<T, kStrip> strips[kTurns] = {};
  const int apart = spacing(job);
  if (job.aligned_from && apart == 1 && count >= kStrip) {
    NERV_UNROLL
    for (int i = 0; i < kTurns; ++i) {
      if (present >> i & 1) strips[i] = *reinterpret_cast<const Pack<T, kStrip>*>(first + i * down);
    }
  } else {
    NERV_UNROLL
    for (int j = 0; j < kStrip; ++j, first += apart * job.from.stride[2]) {
      NERV_UNROLL
      for (int i = 0; i < kTurns; ++i) {
        if (j * apart < count && present >> i & 1) strips[i].at[j] = first[i * down];
      }
    }
  }
  NERV_UNROLL
  for (int i = 0; i < kTurns * kStrip; ++i)
    values[i / kStrip][i % kStrip] += static_cast<F>(strips[i / kStrip].at[i % kStrip]);
}

template <class T, class F>
NERV_HD void store(T* first, const Transfer& job, int col, int turns, const F (&values)[kTurns][kStrip]) {
  const int count = static_cast<int>(job.to.size[2]) - col, apart = spacing(job);
  NERV_UNROLL
  for (int i = 0; i < kTurns; ++i, first += kSide * job.to.stride[1]) {
    if (i >= turns) break;
    Pack<T, kStrip> strip;
    NERV_UNROLL
    for (int j = 0; j < kStrip; ++j) strip.at[j] = static_cast<T>(values[i][j]);
    if (job.aligned_to && count >= kStrip) {
      *reinterpret_cast<Pack<T, kStrip>*>(first) = strip;
      continue;
    }
    NERV_UNROLL
    for (int j = 0; j < kStrip; ++j) {
      if (j * apart < count) first[j * apart * job.to.stride[2]] = strip.at[j];
    }
  }
}

template <class F>
NERV_HD void copy(const Transfers& all, const Transfer& job, int slab, int row, int col) {
  const Schedule& schedule = all.schedule;
  const int turns = ceil_div(static_cast<int>(job.to.size[1]) - row, kSide);
  if (turns <= 0 || col >= job.to.size[2]) return;
  const int readable = slab < job.from.size[0] ? ceil_div(static_cast<int>(job.from.size[1]) - row, kSide) : 0;
  int present = (1 << clamp(readable < turns ? readable : turns, 0, kTurns)) - 1, spoilt = 0;
  if (job.rule != Rule::kCopy && (schedule.lengths || schedule.reset)) {
    uint64_t lengths[kTurns];
    NERV_UNROLL
    for (int i = 0; i < kTurns; ++i) {
      const int stream = i < turns ? row + i * kSide : row;
      lengths[i] = schedule.length(stream);
      const bool dead = (job.rule == Rule::kLiveSteps) & (static_cast<uint32_t>(slab) >= lengths[i]);
      present &= ~((dead | ((job.rule == Rule::kInitialState) & schedule.starts_afresh(stream))) << i);
    }
    NERV_UNROLL
    for (int i = 0; i < kTurns; ++i)
      spoilt |= (job.rule != Rule::kLiveSteps && !all.bad_length.within(lengths[i], schedule.steps + 1)) << i;
  }

  F values[kTurns][kStrip];
  NERV_UNROLL
  for (int i = 0; i < kTurns * kStrip; ++i) values[i / kStrip][i % kStrip] = spoilt >> i / kStrip & 1 ? F(NAN) : F(0);
  if (present)
    with_type(job.from, [&](auto* base) { load(at(base, job.from, slab, row, col), job, col, present, values); });
  with_type(job.to, [&](auto* base) { store(at(base, job.to, slab, row, col), job, col, turns, values); });
}

#ifndef __CUDACC__

// The CPU copies a tile's rows whole. False if they are strided, or need a conversion or a rule.
bool copy_rows(const Transfer& job, int slab, int top, int col) {
  const Grid &to = job.to, &from = job.from;
  if (job.rule != Rule::kCopy || to.dtype != from.dtype || to.stride[2] != 1 || from.stride[2] != 1) return false;
  const int64_t width = std::min<int64_t>(kTileCols, to.size[2] - col);
  with_type(to, [&](auto* base) {
    for (int row = top; row < std::min<int64_t>(top + kTileRows, to.size[1]); ++row) {
      const int64_t count =
          slab < from.size[0] && row < from.size[1] ? clamp<int64_t>(from.size[2] - col, 0, width) : 0;
      const auto* source = at(static_cast<decltype(base)>(from.data), from, slab, row, col);
      std::fill_n(std::copy_n(source, count, at(base, to, slab, row, col)), width - count, 0);
    }
  });
  return true;
}

#endif

// Runs the threads [thread, end) of one tile.
template <class F>
NERV_HD void move(const Transfers& all, uint32_t tile, int thread, int end) {
  uint32_t index = 0, first = 0;
  NERV_UNROLL
  for (int i = 0; i < Transfers::kCapacity; ++i) {
    if (i < all.count && all.ends[i] <= tile) index = i + 1, first = all.ends[i];
  }
  const Transfer& job = all.jobs[index];
  tile -= first;
  if (job.rule == Rule::kZeros || job.rule == Rule::kUnwritten) {
    for (; thread < end; ++thread) fill(job, tile, thread);
    return;
  }
  const uint32_t band = tile / job.tiles_across, slab = band / job.tiles_down;
  const int across = tile % job.tiles_across, top = band % job.tiles_down * kTileRows;
#ifndef __CUDACC__
  if (copy_rows(job, slab, top, across * kTileCols)) return;
#endif
  for (; thread < end; ++thread) {
    const int minor = thread % kSide, major = thread / kSide;
    if (job.rule == Rule::kSumOfRows) {
      sum_rows<F>(job, slab, across * kThreads + thread);
    } else {
      const int row = job.transposes ? minor : major, strip = job.transposes ? major : minor;
      copy<F>(all, job, slab, top + row, across * kTileCols + (spacing(job) == 1 ? strip * kStrip : strip));
    }
  }
}

using Piece = Pack<uint32_t, 4>;

struct FirstRows {
  Schedule schedule;
  Piece* history;
  int64_t pieces;  // of a row
  Toward toward;

  NERV_HD void copy(int b, int thread, int threads) const {
    const int length = schedule.length(b);
    if (length == 0) return;
    Piece* const first = history + (schedule.rows_of(schedule.reverse ? length - 1 : 0).first + b) * pieces;
    Piece* const spare = history + (schedule.rows + b) * pieces;
    for (int64_t i = thread; i < pieces; i += threads)
      toward == Toward::kSteps ? first[i] = spare[i] : spare[i] = first[i];
  }
};

#ifdef __CUDACC__

__global__ void first_rows_kernel(const __grid_constant__ FirstRows rows) {
  wait_for_prior_grid();
  rows.copy(blockIdx.x, threadIdx.x, blockDim.x);
}

template <class F>
__global__ void __launch_bounds__(kThreads, 2) transfer_kernel(const __grid_constant__ Transfers all) {
  const int thread = threadIdx.x;
  wait_for_prior_grid();
  move<F>(all, blockIdx.x, thread, thread + 1);
}

template <class F>
void launch(const Transfers& all) {
  loops::launch_dependent(transfer_kernel<F>, all.ends[all.count - 1], kThreads, 0, all);
}

#else

template <class F>
void launch(const Transfers& all) {
  parallel_for(all.ends[all.count - 1], 32, [&](int64_t tile, int64_t end) {
    for (; tile < end; ++tile) move<F>(all, tile, 0, kThreads);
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

Grid Grid::part(int axis, int64_t first, int64_t count) const {
  Grid grid = *this;
  if (size[axis] == 0) return grid;  // absent
  grid.size[axis] = count;
  if (data) grid.data = static_cast<char*>(data) + first * stride[axis] * size_of(dtype);
  return grid;
}

void Transfers::add(Grid to, Grid from, Rule rule) {
  if (to.size[0] * to.size[1] * to.size[2] == 0) return;
  if (count == kCapacity) run();
  if (rule == Rule::kCopy && to.size[0] == from.size[0] && to.size[1] == from.size[1] && to.stacks() && from.stacks()) {
    for (Grid* grid : {&to, &from}) {  // as one slab, so that a small batch still fills the tiles
      const View<char> m = grid->stacked();
      grid->size = {1, m.rows, m.cols}, grid->stride[1] = m.row_stride;
    }
  }
  if (rule == Rule::kCopy && to.stride[1] == 1 && to.stride[2] != 1) {
    for (Grid* grid : {&to, &from})
      std::swap(grid->size[1], grid->size[2]), std::swap(grid->stride[1], grid->stride[2]);
  }
  const auto aligned = [](const Grid& grid) {
    const int64_t steps = (grid.size[0] > 1) * grid.stride[0] | (grid.size[1] > 1) * grid.stride[1];
    return grid.stride[2] == 1 && (reinterpret_cast<uintptr_t>(grid.data) | steps * size_of(grid.dtype)) % 16 == 0;
  };
  const int64_t tile_cols = rule == Rule::kSumOfRows ? kThreads
                            : rule >= Rule::kZeros   ? kFillBytes / size_of(to.dtype)
                                                     : kTileCols;
  const uint32_t across = ceil_div(to.size[2], tile_cols), down = ceil_div(to.size[1], kTileRows);
  jobs[count] = {to, from, rule, from.stride[1] == 1 && from.stride[2] > 1, aligned(to), aligned(from), across, down};
  ends[count] = (count ? ends[count - 1] : 0) + to.size[0] * down * across;
  ++count;
  wide = wide || to.dtype == Dtype::kFloat64;
}

void Transfers::run() {
  if (count > 0) wide ? launch<double>(*this) : launch<float>(*this);
  count = 0, wide = false;
}

void copy_first_rows(const Schedule& schedule, void* history, int64_t row_bytes, Toward toward) {
  const FirstRows rows{schedule, static_cast<Piece*>(history), row_bytes / int64_t{sizeof(Piece)}, toward};
#ifdef __CUDACC__
  loops::launch_dependent(first_rows_kernel, schedule.batch, kThreads, 0, rows);
#else
  for (int b = 0; b < schedule.batch; ++b) rows.copy(b, 0, 1);
#endif
}

}  // namespace nerv::recurrent
