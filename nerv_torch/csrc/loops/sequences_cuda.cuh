// The GPU side of sequences.h. Only the device knows the lengths, so the work is cut with no regard to them: each warp
// of one wave takes an equal slab of rows, in one band of columns, and walks down it from sequence to sequence. Its
// loads run on across their ends.
//
// A sequence that lies within a slab is finished there. One that does not leaves a state in each of its slabs, which a
// second launch merges.
#pragma once

#include "loops/access.cuh"
#include "loops/ring.cuh"

namespace nerv {
namespace loops {

constexpr int kWalkers = 2;  // the warps of a block
constexpr int kWide = 4;     // the most columns of a lane

template <class State>
struct WalkPlan {
  Offsets offsets;
  int64_t done, cols, slabs;
  Divisor slab_rows, bands;
  int band;
  State* open;  // [slabs, 2, cols]: of the sequence that comes into a slab, and of one that begins in it and goes on
};

// What a warp works on.
struct Slab {
  int64_t number, top, left;
  int cols;

  template <class Plan>
  __device__ __forceinline__ static Slab of(const Plan& plan) {
    const auto [number, band] = plan.bands.divide_small(blockIdx.x * kWalkers + threadIdx.y);
    const int64_t left = band * plan.band;
    return {number, number * plan.slab_rows.value(), left,
            static_cast<int>(std::min<int64_t>(plan.band, plan.cols - left))};
  }
};

// The first part of `rows` that is in a sequence of more than `done`, or an empty range. Such a sequence holds the
// first row, the last, or one of every `done`.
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
    each_lane<K>([&](int k) { states[k] = Op::merge(states[k], exchange(states[k], step)); });
}

// Walks some rows of a slab. `width` lanes share a row, with K columns each, in vectors of V. The other lanes take the
// next rows.
template <int K, int V, class Op, class State, class T>
__device__ __forceinline__ void walk(const Op& op, const WalkPlan<State>& plan, const View<const T>& x,
                                     const RingShape<T>& shape, int width_bits, Slab slab, Range span) {
  constexpr int kAtOnce = K == 1 ? 8 : 4;
  const int64_t top = span.begin;
  const int rows = span.size();
  Ring<T> ring(shape, x.block(top, slab.left, rows, slab.cols), end_of(x));
  const int width = 1 << width_bits, depth = kWarp >> width_bits, level = threadIdx.x >> width_bits;
  const auto column = [&](int k) { return ((threadIdx.x & (width - 1)) + k / V * width) * V + k % V; };

  State states[K];
  const auto hand_over = [&](const auto& use) {
    NERV_UNROLL
    for (int k = 0; k < K; ++k) {
      if (level > 0 || column(k) >= slab.cols) break;
      use(slab.left + column(k), states[k]);
    }
  };
  const auto start_afresh = [&] { each_lane<K>([&](int k) { states[k] = op.none(); }); };
  start_afresh();

  // Rows count from the top. Whatever the offsets, each piece has a row, and the last ends with the span.
  int64_t b = plan.offsets.find(top);
  Range own{plan.offsets[b], plan.offsets[b + 1]};
  const auto end_of_piece = [&](int begin) { return static_cast<int>(clamp<int64_t>(own.end - top, begin + 1, rows)); };
  const T* staged = nullptr;  // where row 0 would be
  NERV_ROLLED
  for (int row = 0, staged_end = 0, piece_end = end_of_piece(0);;) {
    if (row == staged_end) staged = ring.advance() - row * shape.pitch, staged_end += shape.rows;
    const int stop = std::min(piece_end, staged_end);
    const auto add_rows = [&](auto at_once) {
      constexpr int kRows = decltype(at_once)::value;
      NERV_ROLLED
      for (; row + (kRows - 1) * depth < stop; row += kRows * depth) {
        Stored<T, V> in[kRows][K / V];
        each_lane<kRows * K / V>([&](int n) {
          const int i = n / (K / V), k = n % (K / V) * V;
          in[i][k / V] = load<V>(staged + (row + i * depth) * shape.pitch + column(k));
        });
        each_lane<kRows * K>([&](int n) {
          const int i = n / K, k = n % K;
          states[k] = op.add(states[k], top + row + i * depth, value_of(in[i][k / V][k % V]));
        });
      }
    };
    row += level;
    add_rows(std::integral_constant<int, kAtOnce>{}), add_rows(std::integral_constant<int, 1>{});
    if ((row = stop) < piece_end) continue;

    merge_lanes<Op>(states, width);
    if (own.begin < top || own.end > top + rows) {
      State* const open = plan.open + (2 * slab.number + (own.begin >= top)) * plan.cols;
      hand_over([&](int64_t col, State state) { open[col] = state; });
    } else {
      own = plan.offsets.sequence(b);
      hand_over([&](int64_t col, State state) { op.finish(b, own, col, state); });
    }
    if (row == rows) return;
    start_afresh();
    const int64_t next = top + row;
    b = b + 1 < plan.offsets.count() && plan.offsets[b + 2] > next ? b + 1 : plan.offsets.find(next);
    own = {plan.offsets[b], plan.offsets[b + 1]}, piece_end = end_of_piece(row);
  }
}

// If the caller has done the short sequences, this starts early and looks for long ones while the caller's kernel ends.
template <int K, int V, class Op, class T>
__global__ void __launch_bounds__(kWalkers* kWarp, 8)
    walk_kernel(const Op op, const WalkPlan<typename Op::State> plan, const View<const T> x, const RingShape<T> shape,
                const int width_bits) {
  launch_dependents();
  const Slab slab = Slab::of(plan);
  NERV_ROLLED
  for (Range left{slab.top, std::min(slab.top + plan.slab_rows.value(), x.rows)}; left.size() > 0;) {
    const Range span = plan.done ? first_longer(plan.offsets, left, plan.done) : left;
    wait_for_prior_grid();
    if (span.size() == 0) return;
    walk<K, V>(op, plan, x, shape, width_bits, slab, span);
    left.begin = span.end;
  }
}

// Finishes a sequence that crosses the top of this slab. The warps at its crossings share the band's columns, so each
// has as much to merge however long the sequence is.
template <class Op, class State>
__device__ __forceinline__ void finish_crossing(const Op& op, const WalkPlan<State>& plan, Slab slab, Owner own) {
  const int first = plan.slab_rows.divide(own.begin).quotient;
  const int crossings = plan.slab_rows.divide(own.end - 1).quotient - first;
  int bits = 0;
  while (1 << bits < kWarp && crossings << bits < slab.cols) ++bits;
  const int width = 1 << bits, depth = kWarp >> bits, level = threadIdx.x >> bits;
  const int left = (slab.number - first - 1) << bits, apart = crossings << bits;
  if (left >= slab.cols) return;
  const auto column = [&](int k) { return left + k * apart + static_cast<int>(threadIdx.x & (width - 1)); };

  const State* const open = plan.open + 2 * first * plan.cols + slab.left;
  State states[kWide];
  each_lane<kWide>([&](int k) { states[k] = op.none(); });
  const auto merge = [&](auto columns) {
    constexpr int K = decltype(columns)::value, kAtOnce = 8 / K;
    NERV_ROLLED
    for (int i = level; i <= crossings; i += kAtOnce * depth) {
      const auto parts = lanes<kAtOnce * K>([&](int n) {
        const int at = i + n / K * depth, col = column(n % K);
        return at <= crossings && col < slab.cols ? open[std::max(2 * at, 1) * plan.cols + col] : op.none();
      });
      each_lane<kAtOnce * K>([&](int n) { states[n % K] = Op::merge(states[n % K], parts[n]); });
    }
  };
  apart < slab.cols ? merge(std::integral_constant<int, kWide>{}) : merge(std::integral_constant<int, 1>{});
  merge_lanes<Op>(states, width);
  NERV_UNROLL
  for (int k = 0; k < kWide; ++k) {
    if (level > 0 || column(k) >= slab.cols) break;
    op.finish(own.number, own, slab.left + column(k), states[k]);
  }
}

// Finishes what the walk could not. While that still runs, it checks the offsets and finishes the empty sequences,
// unless the caller has. Bad offsets may have kept the walk from any result, so all are written as NaN.
template <class Op>
__global__ void __launch_bounds__(kWalkers* kWarp)
    crossings_kernel(const Op op, const WalkPlan<typename Op::State> plan) {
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
  constexpr int N = kVectorWidth<T>, V = std::min(N, kWide);
  if (offsets.count() == 0 || x.cols == 0 || (done > 0 && x.rows <= done)) return;
  const bool one_band = x.cols <= kWide * kWarp && is_dense(x);
  const int64_t bands = one_band ? 1 : ceil_div(x.cols, std::min(kWide * kWarp, RingShape<T>::widest(x)));
  const int band = bands == 1 ? x.cols : round_up(ceil_div(x.cols, bands), N), per_lane = band > kWarp ? kWide : 1;
  const int width = next_power_of_two(ceil_div(band, per_lane));
  const auto shape = RingShape<T>::of(x, band, width * per_lane - band);
  const auto kernel = per_lane == 1            ? walk_kernel<1, 1, Op, T>
                      : has_aligned_rows<N>(x) ? walk_kernel<kWide, V, Op, T>
                                               : walk_kernel<kWide, 1, Op, T>;

  // Two warps for each of an SM's schedulers fill the memory's queues. Very narrow rows are more work.
  const Gpu& gpu = current_gpu();
  const int bytes = kWalkers * shape.bytes(), resident = std::max(gpu.shared_bytes_per_block / (bytes + 1024), 1);
  const int warps = gpu.sm_count * std::min(kWalkers * resident, width < 16 ? 16 : 8);
  const int64_t wanted = std::max<int64_t>(warps / bands, 1);
  const int64_t slab_rows = std::clamp<int64_t>(ceil_div(x.rows, wanted), shape.rows, (1 << 28) / shape.pitch);
  const int64_t slabs = std::max<int64_t>(ceil_div(x.rows, slab_rows), 1), blocks = ceil_div(slabs * bands, kWalkers);

  const Workspace<typename Op::State> open(slabs * 2 * x.cols);
  const WalkPlan<typename Op::State> plan{offsets,        done, x.cols,     slabs, Divisor(slab_rows),
                                          Divisor(bands), band, open.data()};
  const dim3 threads(kWarp, kWalkers);
  Launch walks(grid_of(blocks), threads, bytes), crossings(grid_of(blocks), threads);
  if (done > 0) walks.programmatic_dependent();
  if (x.rows > 0) crossings.programmatic_dependent();
  if (x.rows > 0) walks.run(kernel, op, plan, x, shape, __builtin_ctz(width));
  crossings.run(crossings_kernel<Op>, op, plan);
}

}  // namespace nerv
