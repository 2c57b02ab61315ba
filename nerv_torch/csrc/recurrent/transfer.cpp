// A thread moves one strip: 8 neighbouring elements of a target row, with 16-byte accesses where they are aligned.
// When the source is transposed, neighbouring threads take neighbouring rows, which makes its reads coalesce.
#include "recurrent/transfer.h"

#include "common/device.h"

namespace nerv::recurrent {
namespace {

constexpr int kStrip = 8, kThreads = 256;

template <class Body>
NERV_HD void with_elements(const Grid& grid, int64_t slab, int64_t row, int64_t col, Body body) {
  const int64_t offset = slab * grid.stride[0] + row * grid.stride[1] + col * grid.stride[2];
  const auto call = [&](auto* base) {
    const bool whole =
        grid.stride[2] == 1 && col + kStrip <= grid.size[2] && reinterpret_cast<uintptr_t>(base + offset) % 16 == 0;
    body(base + offset, whole);
  };
  switch (grid.dtype) {
    case Dtype::kFloat32:
      return call(static_cast<float*>(grid.data));
    case Dtype::kFloat64:
      return call(static_cast<double*>(grid.data));
    case Dtype::kFloat16:
      return call(static_cast<Half*>(grid.data));
    default:
      return call(static_cast<BFloat16*>(grid.data));
  }
}

// Arithmetic on the GPU makes every NaN the canonical one, so no copied value can look unwritten.
template <class F>
NERV_HD void add_strip(const Grid& from, int64_t slab, int64_t row, int64_t col, F (&values)[kStrip]) {
  with_elements(from, slab, row, col, [&](auto* first, bool whole) {
    using T = std::remove_pointer_t<decltype(first)>;
    Pack<T, kStrip> strip;
    if (whole) {
      strip = *reinterpret_cast<const Pack<T, kStrip>*>(first);
    } else {
      NERV_UNROLL
      for (int j = 0; j < kStrip; ++j) strip.at[j] = col + j < from.size[2] ? first[j * from.stride[2]] : T(0.f);
    }
    NERV_UNROLL
    for (int j = 0; j < kStrip; ++j) values[j] += static_cast<F>(strip.at[j]);
  });
}

template <class F>
NERV_HD void move_strip(const Transfers& all, const Transfer& job, int64_t slab, int64_t row, int64_t col) {
  const Schedule& schedule = all.schedule;
  F values[kStrip] = {};
  bool present = slab < job.from.size[0] && row < job.from.size[1] && col < job.from.size[2];
  if (job.rule == Rule::kLiveSteps) present = present && schedule.flags(slab, row).live;
  if (job.rule == Rule::kInitialState) present = present && !schedule.starts_afresh(row);
  const int64_t terms = job.rule == Rule::kSumOfRows ? job.from.size[1] : 1;
  for (int64_t term = 0; present && term < terms; ++term) add_strip(job.from, slab, row + term, col, values);

  const bool is_state = job.rule == Rule::kInitialState || job.rule == Rule::kFinalState;
  const bool spoilt = is_state && schedule.lengths && !all.bad_length.within(schedule.lengths[row], schedule.steps + 1);
  with_elements(job.to, slab, row, col, [&](auto* first, bool whole) {
    using T = std::remove_pointer_t<decltype(first)>;
    Pack<T, kStrip> strip;
    NERV_UNROLL
    for (int j = 0; j < kStrip; ++j) strip.at[j] = static_cast<T>(spoilt ? F(NAN) : values[j]);
    if (job.rule == Rule::kUnwritten) {
      NERV_UNROLL
      for (int j = 0; j < kStrip; ++j) strip.at[j] = bit_cast<Pack<T, 8 / sizeof(T)>>(~uint64_t{0}).at[0];
    }
    if (whole) {
      *reinterpret_cast<Pack<T, kStrip>*>(first) = strip;
    } else {
      NERV_UNROLL
      for (int j = 0; j < kStrip; ++j) {
        if (col + j < job.to.size[2]) first[j * job.to.stride[2]] = strip.at[j];
      }
    }
  });
}

// Index is the narrowest type that counts a job's strips, because the GPU divides 64-bit numbers slowly.
template <class F, class Index>
NERV_HD void move_numbered_strip(const Transfers& all, const Transfer& job, Index number) {
  const Index strips_per_row = ceil_div(job.to.size[2], kStrip), rows = job.to.size[1], lanes = job.lane_rows;
  const Index band = number / lanes, stacked_row = band / strips_per_row * lanes + number % lanes;
  const Index slab = stacked_row / rows;
  if (slab < job.to.size[0]) move_strip<F>(all, job, slab, stacked_row % rows, band % strips_per_row * int64_t{kStrip});
}

template <class F>
NERV_HD void move(const Transfers& all, int64_t strip) {
  int index = 0;
  while (index + 1 < all.count && all.jobs[index + 1].first_strip <= strip) ++index;
  const int64_t number = strip - all.jobs[index].first_strip;
  if (number <= UINT32_MAX / 2) return move_numbered_strip<F, uint32_t>(all, all.jobs[index], number);
  move_numbered_strip<F, int64_t>(all, all.jobs[index], number);
}

#ifdef __CUDACC__

template <class F>
__global__ void __launch_bounds__(kThreads) transfer_kernel(const __grid_constant__ Transfers all) {
  move<F>(all, int64_t{blockIdx.x} * kThreads + threadIdx.x);
}

template <class F>
void launch(const Transfers& all) {
  transfer_kernel<F><<<all.strips / kThreads, kThreads, 0, current_stream()>>>(all);
}

#else

template <class F>
void launch(const Transfers& all) {
  parallel_for(all.strips, 8192, [&](int64_t strip, int64_t end) {
    for (; strip < end; ++strip) move<F>(all, strip);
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
  const int lane_rows = from.stride[1] == 1 && from.stride[2] > 1 ? 16 : 1;
  jobs[count++] = {to, from, rule, lane_rows, strips};
  strips += round_up(round_up(to.size[0] * to.size[1], lane_rows) * ceil_div(to.size[2], kStrip), kThreads);
  wide = wide || to.dtype == Dtype::kFloat64;
}

void Transfers::run() const {
  if (count > 0) wide ? launch<double>(*this) : launch<float>(*this);
}

}  // namespace nerv::recurrent
