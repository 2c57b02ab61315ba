// The GPU side of sequences.h: a segmented reduction. Only the device knows the lengths, so the work is divided without
// them. Each warp of one wave takes an equal slab of rows in one band of columns, and reduces the sequences in it one
// after another. Its load pipeline does not drain at their boundaries.
//
// A sequence that lies within one slab is finished there. One that crosses slabs leaves a partial state for each, and a
// second launch merges those.
#pragma once

#include "loops/access.cuh"
#include "loops/warp_pipeline.cuh"

namespace nerv {
namespace loops {

constexpr int kSlabWarps = 2;  // the warps of a block
constexpr int kMaxColsPerLane = 4;

template <class State>
struct SlabPlan {
  Offsets offsets;
  int64_t done, cols, slabs;
  Divisor slab_rows, bands;
  int band;
  State* partials;  // [slabs, 2, cols]: of the sequences that cross a slab's top and its bottom
};

// What a warp works on.
struct Slab {
  int64_t number, top, left;
  int cols;

  template <class Plan>
  __device__ __forceinline__ static Slab of(const Plan& plan) {
    const auto [number, band] = plan.bands.divide_small(blockIdx.x * kSlabWarps + threadIdx.y);
    const int64_t left = band * plan.band;
    return {number, number * plan.slab_rows.value(), left,
            static_cast<int>(std::min<int64_t>(plan.band, plan.cols - left))};
  }
};

// The part of `rows` that lies in the first sequence longer than `done`, or an empty range. Such a sequence contains
// the first row, the last, or a multiple of `done` rows past the first, so only those are probed.
__device__ __forceinline__ Range first_longer(const Offsets& offsets, Range rows, int64_t done) {
  NERV_ROLLED
  for (int64_t first = rows.begin; rows.size() > 0 && first < rows.end + done; first += kWarp * done) {
    const int64_t row = std::min(first + threadIdx.x * done, rows.end - 1);
    const Range own = offsets.sequence(offsets.find(row));
    if (const unsigned found = __ballot_sync(kAllLanes, own.size() > done && own.begin <= row && row < own.end)) {
      const int lane = __ffs(found) - 1;
      return {std::max(__shfl_sync(kAllLanes, own.begin, lane), rows.begin),
              std::min(__shfl_sync(kAllLanes, own.end, lane), rows.end)};
    }
  }
  return {};
}

// Merges the states of the lanes that are a multiple of `width` apart.
template <class Op, class State, int K>
__device__ __forceinline__ void merge_lanes(State (&states)[K], int width) {
  NERV_ROLLED
  for (int step = width; step < kWarp; step *= 2)
    each_lane<K>([&](int k) { states[k] = Op::merge(states[k], shuffle_xor(states[k], step)); });
}

// Reduces the rows `span` of a slab. `width` lanes cover a row, each with K columns in vectors of V. The warp's other
// lanes take the following rows.
template <int K, int V, class Op, class State, class T>
__device__ __forceinline__ void reduce_slab(const Op& op, const SlabPlan<State>& plan, const View<const T>& x,
                                            const PipelineShape<T>& shape, int width_bits, Slab slab, Range span) {
  constexpr int kAtOnce = K == 1 ? 8 : 4;
  const int64_t top = span.begin;
  const int rows = span.size();
  WarpPipeline<T> pipeline(shape, x.block(top, slab.left, rows, slab.cols), end_of(x));
  const int width = 1 << width_bits, lanes_per_col = kWarp >> width_bits, lane_row = threadIdx.x >> width_bits;
  const auto column = [&](int k) { return ((threadIdx.x & (width - 1)) + k / V * width) * V + k % V; };

  State states[K];
  const auto each_result = [&](const auto& use) {
    NERV_UNROLL
    for (int k = 0; k < K; ++k) {
      if (lane_row > 0 || column(k) >= slab.cols) break;
      use(slab.left + column(k), states[k]);
    }
  };
  const auto reset_states = [&] { each_lane<K>([&](int k) { states[k] = op.none(); }); };
  reset_states();

  // Rows count from `top`. A piece is the part of one sequence in the span. Even with bad offsets each piece has at
  // least one row and the last ends with the span, so the loop terminates.
  int64_t b = plan.offsets.find(top);
  Range own{plan.offsets[b], plan.offsets[b + 1]};
  const auto end_of_piece = [&](int begin) { return static_cast<int>(clamp<int64_t>(own.end - top, begin + 1, rows)); };
  const T* shared_rows = nullptr;  // where row 0 would be
  NERV_ROLLED
  for (int row = 0, stage_end = 0, piece_end = end_of_piece(0);;) {
    if (row == stage_end) shared_rows = pipeline.advance() - row * shape.pitch, stage_end += shape.rows;
    const int stop = std::min(piece_end, stage_end);
    const auto add_rows = [&](auto at_once) {
      constexpr int kRows = decltype(at_once)::value;
      NERV_ROLLED
      for (; row + (kRows - 1) * lanes_per_col < stop; row += kRows * lanes_per_col) {
        Stored<T, V> in[kRows][K / V];
        each_lane<kRows * K / V>([&](int n) {
          const int i = n / (K / V), k = n % (K / V) * V;
          in[i][k / V] = load<V>(shared_rows + (row + i * lanes_per_col) * shape.pitch + column(k));
        });
        each_lane<kRows * K>([&](int n) {
          const int i = n / K, k = n % K;
          states[k] = op.add(states[k], top + row + i * lanes_per_col, value_of(in[i][k / V][k % V]));
        });
      }
    };
    row += lane_row;
    add_rows(std::integral_constant<int, kAtOnce>{}), add_rows(std::integral_constant<int, 1>{});
    if ((row = stop) < piece_end) continue;

    merge_lanes<Op>(states, width);
    if (own.begin < top || own.end > top + rows) {
      State* const partials = plan.partials + (2 * slab.number + (own.begin >= top)) * plan.cols;
      each_result([&](int64_t col, State state) { partials[col] = state; });
    } else {
      own = plan.offsets.sequence(b);
      each_result([&](int64_t col, State state) { op.finish(b, own, col, state); });
    }
    if (row == rows) return;
    reset_states();
    const int64_t next = top + row;
    b = b + 1 < plan.offsets.count() && plan.offsets[b + 2] > next ? b + 1 : plan.offsets.find(next);
    own = {plan.offsets[b], plan.offsets[b + 1]}, piece_end = end_of_piece(row);
  }
}

// With `done`, this is a programmatic dependent launch, and searches for long sequences while the caller's gather ends.
template <int K, int V, class Op, class T>
__global__ void __launch_bounds__(kSlabWarps* kWarp, 8)
    reduce_slabs_kernel(const Op op, const SlabPlan<typename Op::State> plan, const View<const T> x,
                        const PipelineShape<T> shape, const int width_bits) {
  launch_dependents();
  const Slab slab = Slab::of(plan);
  NERV_ROLLED
  for (Range left{slab.top, std::min(slab.top + plan.slab_rows.value(), x.rows)}; left.size() > 0;) {
    const Range span = plan.done ? first_longer(plan.offsets, left, plan.done) : left;
    wait_for_prior_grid();
    if (span.size() == 0) return;
    reduce_slab<K, V>(op, plan, x, shape, width_bits, slab, span);
    left.begin = span.end;
  }
}

// Merges the partial states of a sequence that crosses the top of this slab. The warps of all the slab boundaries that
// it crosses divide the band's columns, so the work of each does not grow with the sequence's length.
template <class Op, class State>
__device__ __forceinline__ void finish_crossing(const Op& op, const SlabPlan<State>& plan, Slab slab, Owner own) {
  const int first = plan.slab_rows.divide(own.begin).quotient;
  const int crossings = plan.slab_rows.divide(own.end - 1).quotient - first;
  int bits = 0;
  while (1 << bits < kWarp && crossings << bits < slab.cols) ++bits;
  const int width = 1 << bits, lanes_per_col = kWarp >> bits, lane_row = threadIdx.x >> bits;
  const int left = (slab.number - first - 1) << bits, apart = crossings << bits;
  if (left >= slab.cols) return;
  const auto column = [&](int k) { return left + k * apart + static_cast<int>(threadIdx.x & (width - 1)); };

  const State* const partials = plan.partials + 2 * first * plan.cols + slab.left;
  State states[kMaxColsPerLane];
  each_lane<kMaxColsPerLane>([&](int k) { states[k] = op.none(); });
  const auto merge = [&](auto columns) {
    constexpr int K = decltype(columns)::value, kAtOnce = 8 / K;
    NERV_ROLLED
    for (int i = lane_row; i <= crossings; i += kAtOnce * lanes_per_col) {
      const auto parts = lanes<kAtOnce * K>([&](int n) {
        const int at = i + n / K * lanes_per_col, col = column(n % K);
        return at <= crossings && col < slab.cols ? partials[std::max(2 * at, 1) * plan.cols + col] : op.none();
      });
      each_lane<kAtOnce * K>([&](int n) { states[n % K] = Op::merge(states[n % K], parts[n]); });
    }
  };
  apart < slab.cols ? merge(std::integral_constant<int, kMaxColsPerLane>{}) : merge(std::integral_constant<int, 1>{});
  merge_lanes<Op>(states, width);
  NERV_UNROLL
  for (int k = 0; k < kMaxColsPerLane; ++k) {
    if (lane_row > 0 || column(k) >= slab.cols) break;
    op.finish(own.number, own, slab.left + column(k), states[k]);
  }
}

// Finishes the sequences that cross slabs. While reduce_slabs_kernel still runs, it checks the offsets and writes the
// results of empty sequences, unless the caller has. With bad offsets any result may be missing, so all become NaN.
template <class Op>
__global__ void __launch_bounds__(kSlabWarps* kWarp)
    crossings_kernel(const Op op, const SlabPlan<typename Op::State> plan) {
  const Slab slab = Slab::of(plan);
  if (slab.number >= plan.slabs) return wait_for_prior_grid();
  const auto finish_without_rows = [&](int64_t b, Range rows) {
    NERV_ROLLED
    for (int col = threadIdx.x; col < slab.cols; col += kWarp) op.finish(b, rows, slab.left + col, op.none());
  };
  const int64_t count = plan.offsets.count();
  bool bad = false;
  NERV_ROLLED
  for (int64_t first = slab.number * kWarp; plan.done == 0 && first < count; first += plan.slabs * kWarp) {
    const int64_t size = first + threadIdx.x < count ? plan.offsets.sequence(first + threadIdx.x).size() : 1;
    bad |= __any_sync(kAllLanes, size < 0);
    NERV_ROLLED
    for (unsigned empty = __ballot_sync(kAllLanes, size == 0); empty; empty &= empty - 1)
      finish_without_rows(first + __ffs(empty) - 1, {});
  }
  const int64_t number = plan.offsets.find(slab.top);
  const Owner own{plan.offsets.sequence(number), number};
  wait_for_prior_grid();
  if (bad) {
    NERV_ROLLED
    for (int64_t b = 0; b < count; ++b) finish_without_rows(b, {0, -1});
  } else if (own.size() > plan.done && own.begin < slab.top && slab.top < own.end) {
    finish_crossing(op, plan, slab, own);
  }
}

}  // namespace loops

template <class Op, class T>
void reduce_sequences(const Op& op, const Offsets& offsets, const View<const T>& x, int64_t done) {
  using namespace loops;
  constexpr int N = kVectorWidth<T>, V = std::min(N, kMaxColsPerLane);
  if (offsets.count() == 0 || x.cols == 0 || (done > 0 && x.rows <= done)) return;
  const bool one_band = x.cols <= kMaxColsPerLane * kWarp && is_dense(x);
  const int64_t bands = one_band ? 1 : ceil_div(x.cols, std::min(kMaxColsPerLane * kWarp, PipelineShape<T>::widest(x)));
  const int band = bands == 1 ? x.cols : round_up(ceil_div(x.cols, bands), N),
            per_lane = band > kWarp ? kMaxColsPerLane : 1;
  const int width = next_power_of_two(ceil_div(band, per_lane));
  const auto shape = PipelineShape<T>::of(x, band, width * per_lane - band);
  const auto kernel = per_lane == 1            ? reduce_slabs_kernel<1, 1, Op, T>
                      : has_aligned_rows<N>(x) ? reduce_slabs_kernel<kMaxColsPerLane, V, Op, T>
                                               : reduce_slabs_kernel<kMaxColsPerLane, 1, Op, T>;

  // Two warps for each scheduler saturate the memory system. Very narrow rows take more instructions, and get four.
  const Gpu& gpu = current_gpu();
  const int bytes = kSlabWarps * shape.bytes(), resident = std::max(gpu.shared_bytes_per_block / (bytes + 1024), 1);
  const int warps = gpu.sm_count * std::min(kSlabWarps * resident, width < 16 ? 16 : 8);
  const int64_t wanted = std::max<int64_t>(warps / bands, 1);
  const int64_t slab_rows = std::clamp<int64_t>(ceil_div(x.rows, wanted), shape.rows, (1 << 28) / shape.pitch);
  const int64_t slabs = std::max<int64_t>(ceil_div(x.rows, slab_rows), 1), blocks = ceil_div(slabs * bands, kSlabWarps);

  const Workspace<typename Op::State> partials(slabs * 2 * x.cols);
  const SlabPlan<typename Op::State> plan{offsets,        done, x.cols,         slabs, Divisor(slab_rows),
                                          Divisor(bands), band, partials.data()};
  const dim3 threads(kWarp, kSlabWarps);
  Launch reduction(grid_of(blocks), threads, bytes), crossings(grid_of(blocks), threads);
  if (done > 0) reduction.programmatic_dependent();
  if (x.rows > 0) crossings.programmatic_dependent();
  if (x.rows > 0) reduction.run(kernel, op, plan, x, shape, __builtin_ctz(width));
  crossings.run(crossings_kernel<Op>, op, plan);
}

}  // namespace nerv
