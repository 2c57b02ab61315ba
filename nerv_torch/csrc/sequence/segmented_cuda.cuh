// The GPU side of segmented.h. A group of threads reduces one sequence in one band of columns. For a map it then reads
// the same rows again, which are mostly still in cache. threadIdx.x is the vector of N columns within the band,
// threadIdx.y strides over the rows, and threadIdx.z is the group: short sequences share a block.
//
// A long sequence is split among several groups, as in split-K, and a second kernel merges their partial results. The
// host does not know the lengths, so it launches one extra group for every `spacing`-th row, called a mark. A sequence
// longer than `spacing` contains at least one mark, and is split evenly among the groups of its marks.
#pragma once

#include "loops/access.cuh"
#include "loops/shared_copy.cuh"
#include "sequence/knob.h"

namespace nerv {
namespace loops {

constexpr int kSegmentThreads = 1024;

template <class State, class T>
struct SegmentPlan {
  Offsets offsets;
  Divisor spacing, bands;
  View<State> partials;  // [marks, cols]
  View<T> out;           // [rows, cols], for a map
  bool streaming;
};

// What a group works on. A group that has no work gets the default.
struct Segment {
  Owner sequence{{}, -1};
  Range rows{}, marks{};  // the group's own rows, and all the marks of a long sequence

  __device__ __forceinline__ explicit operator bool() const { return sequence.number >= 0; }
};

template <class Plan>
__device__ __forceinline__ Segment short_sequence(const Plan& plan, int64_t b) {
  if (b >= plan.offsets.count()) return {};
  const Range rows = plan.offsets.sequence(b);
  return rows.size() > plan.spacing.value() ? Segment{} : Segment{{rows, b}, rows};
}

template <class Plan>
__device__ __forceinline__ Segment split_at_mark(const Plan& plan, int64_t mark) {
  const int64_t spacing = plan.spacing.value(), b = plan.offsets.find(mark * spacing);
  const Range rows = plan.offsets.sequence(b);
  if (rows.size() <= spacing) return {};
  const auto marks_before = [&](int64_t row) { return plan.spacing.divide(row + spacing - 1).quotient; };
  const Range marks{marks_before(rows.begin), marks_before(rows.end)};
  if (mark < marks.begin || mark >= marks.end) return {};
  return {{rows, b}, split_range(rows, mark - marks.begin, marks.size()), marks};
}

// Calls `use(row, list(in(row, col)...))` for this thread's share of `rows`. The loads of a batch of rows are in flight
// together, and `end_batch()` follows each batch.
template <class Indices, class... V, class Use, class EndBatch>
__device__ __forceinline__ void each_row(const ListOf<Indices, View<V>...>& ins, Range rows, int64_t col,
                                         const Use& use, const EndBatch& end_batch) {
  constexpr int kRegisters = (ceil_div(sizeof(V), 4) + ...),
                kBatch = kRegisters == 1 ? 16 : std::min(24 / kRegisters, 8);
  const int step = blockDim.y;
  int64_t first = rows.begin + threadIdx.y;
  int left = first < rows.end && col < ins.first().cols ? ceil_div<unsigned>(rows.end - first, step) : 0;
  const auto load_batch = [&](const auto& m) {
    const auto* from = m.row(first) + col;
    Lanes<std::decay_t<decltype(*from)>, kBatch> batch;
    each_lane<kBatch>([&](int n) {
      if (n < left) batch.at[n] = *from;
      advance(from, step * m.row_stride);
    });
    return batch;
  };
  NERV_ROLLED
  for (; left > 0; left -= kBatch, first += kBatch * step) {
    const auto batches = ins.apply([&](const auto&... in) { return list(load_batch(in)...); });
    each_lane<kBatch>([&](int n) {
      if (n < left) use(first + n * step, batches.apply([n](const auto&... batch) { return list(batch[n]...); }));
    });
    end_batch();
  }
}

// Reduces `rows` by `add(State, row, element...)`. The whole block must call it. Returns the results for the group's
// band, in shared memory.
template <int N, class Op, class Ins, class Add>
__device__ __forceinline__ auto* reduce_band(const Op& op, const Ins& ins, Range rows, int64_t band, const Add& add) {
  using States = Lanes<typename Op::State, N>;
  const auto merged = [](States a, States b) { return lanes<N>([&](int k) { return Op::merge(a[k], b[k]); }); };
  // Each batch is summed apart, which keeps the rounding error of a long sum small.
  States total = all_lanes<N>(op.none()), batch = total;
  const auto add_row = [&](int64_t row, const auto& vectors) {
    each_lane<N>(
        [&](int k) { batch.at[k] = vectors.apply([&](const auto&... x) { return add(batch[k], row, x[k]...); }); });
  };
  const auto end_batch = [&] { total = merged(total, batch), batch = all_lanes<N>(op.none()); };
  each_row(ins, rows, band * blockDim.x + threadIdx.x, add_row, end_batch);

  States* const results = reinterpret_cast<States*>(dynamic_shared()) + threadIdx.z * blockDim.y * blockDim.x;
  States* const own = results + threadIdx.y * blockDim.x + threadIdx.x;
  *own = total;
  for (int count = blockDim.y; __syncthreads(), count > 1; count = ceil_div(count, 2)) {
    const int half = ceil_div(count, 2);
    if (threadIdx.y + half < count) *own = total = merged(total, own[half * blockDim.x]);
  }
  return results->at;
}

// Calls `use(col, result)` for each column of the band, with adjacent threads on adjacent columns.
template <int N, class State, class Use>
__device__ __forceinline__ void each_result(const State* results, int64_t band, int64_t cols, const Use& use) {
  const int64_t first = band * blockDim.x * N;
  const int count = std::min<int64_t>(blockDim.x * N, cols - first);
  NERV_ROLLED
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < count; i += blockDim.y * blockDim.x)
    use(first + i, results[i]);
}

// The epilogue, once the results of a whole sequence are known.
template <bool kMaps, int N, class Op, class Plan, class Ins>
__device__ __forceinline__ void finish_segment(const Op& op, const Plan& plan, const Ins& ins, Segment own,
                                               int64_t band, const typename Op::State* results) {
  if constexpr (kMaps) {
    const auto states = lanes<N>([&](int k) { return op.settled(results[threadIdx.x * N + k]); });
    const int64_t col = band * blockDim.x + threadIdx.x;
    auto* to = &plan.out(own.rows.begin + threadIdx.y, col * N);
    const auto write_row = [&](int64_t, const auto& vectors) {
      const auto result = [&](int k) {
        return vectors.apply([&](const auto&... x) { return op.result(states[k], value_of(x[k])...); });
      };
      if constexpr (N == 4 && sizeof *to == 4) {
        const auto y = lanes<N>(result);
        plan.streaming ? __stcs((uint4*)to, nerv::bit_cast<uint4>(y)) : __stwb((uint4*)to, nerv::bit_cast<uint4>(y));
      } else
        store<N>(to, result);
      advance(to, blockDim.y * plan.out.row_stride);
    };
    each_row(ins, own.rows, col, write_row, [] {});
  } else {
    each_result<N>(results, band, plan.partials.cols,
                   [&](int64_t col, auto state) { op.finish(own.sequence.number, own.sequence, col, state); });
  }
}

// The groups of the marks come first, as they have the most rows.
template <bool kMaps, int N, class Op, class Plan, class Ins>
__global__ void __launch_bounds__(kSegmentThreads, 1024 / kSegmentThreads)
    segments_kernel(const Op op, const Plan plan, const Ins ins) {
  launch_dependents();
  const auto [block, band] = plan.bands.divide_small(blockIdx.x);
  const int64_t group = block * blockDim.z + threadIdx.z, marks = plan.partials.rows;
  const Segment own = group < marks ? split_at_mark(plan, group) : short_sequence(plan, group - marks);
  const auto add = [&](auto state, int64_t row, auto... x) { return op.add(state, row, value_of(x)...); };
  const auto* const results = reduce_band<N>(op, ins, own.rows, band, add);
  if (!own) return;
  if (group >= marks) return finish_segment<kMaps, N>(op, plan, ins, own, band, results);
  each_result<N>(results, band, plan.partials.cols,
                 [&](int64_t col, auto state) { plan.partials.row(group)[col] = state; });
}

// A matrix with aligned rows, as one of vectors.
template <class V, class T>
NERV_HD View<const V> in_vectors(const View<T>& m) {
  constexpr int N = sizeof(V) / sizeof(T);
  return {reinterpret_cast<const V*>(m.data), m.rows, m.cols / N, m.row_stride / N};
}

// Finishes the long sequences. In a map, each mark merges the partial results and writes its own rows. Otherwise a
// sequence's first mark does it all. This kernel also checks the offsets: if they are bad, some results may belong to
// no group, so all become NaN.
template <bool kMaps, int N, class Op, class Plan, class Ins>
__global__ void __launch_bounds__(kSegmentThreads, 1024 / kSegmentThreads)
    merge_splits_kernel(const Op op, const Plan plan, const Ins ins) {
  const auto [block, band] = plan.bands.divide_small(blockIdx.x);
  const int64_t mark = block * blockDim.z + threadIdx.z, cols = plan.partials.cols;
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const int64_t threads = blockDim.z * blockDim.y * blockDim.x;
  bool bad = false;
  for (int64_t b = blockIdx.x * threads + thread; b < plan.offsets.count(); b += gridDim.x * threads)
    bad |= plan.offsets.sequence(b).size() < 0;
  if (__syncthreads_or(bad)) {
    wait_for_prior_grid();
    for (int64_t i = thread; i < (kMaps ? plan.out.rows : plan.offsets.count()) * cols; i += threads) {
      if constexpr (kMaps) {
        plan.out(i / cols, i % cols) = not_a_number<std::decay_t<decltype(*plan.out.data)>>();
      } else {
        op.finish(i / cols, {0, -1}, i % cols, op.none());
      }
    }
    return;
  }

  Segment own = split_at_mark(plan, mark);
  if (!kMaps && mark != own.marks.begin) own = {};
  // Idle blocks end while the first kernel still runs. One of them waits, or this kernel could end before that one.
  if (!__syncthreads_or(own || blockIdx.x == 0)) return;
  wait_for_prior_grid();
  const auto add = [](auto state, int64_t, auto partial) { return Op::merge(state, partial); };
  const auto partials = in_vectors<Lanes<typename Op::State, N>>(plan.partials);
  const auto* const results = reduce_band<N>(op, list(partials), own.marks, band, add);
  if (own) finish_segment<kMaps, N>(op, plan, ins, own, band, results);
}

template <bool kMaps, int N, class Op, class T, class Ins>
void launch_segments(const Op& op, const Offsets& offsets, int64_t cols, const View<T>& out, const Ins& ins) {
  using State = typename Op::State;

  // A map takes narrow bands, so that the rows of all the resident groups fit in cache. Unaligned rows take wide ones,
  // so that few sectors are shared by two bands.
  const int kNarrowest = N == 1 ? knob("K_SCALAR", 128) : knob("K_BAND", kMaps ? 128 : 256) / (N * sizeof(T));
  const int kRowsPerThread = knob("K_ROWS", 8), kThreads = knob("K_THREADS", 512), kMaxGroups = 64;
  const int64_t rows = offsets.rows(), vectors = cols / N, mean_length = ceil_div(rows, offsets.count());
  const int wanted_height = next_power_of_two(std::min<int64_t>(ceil_div(mean_length, kRowsPerThread), kThreads));
  const int64_t bands = ceil_div(vectors, std::max(kThreads / wanted_height, kNarrowest));
  const int width = bands == 1 ? vectors : round_up(ceil_div(vectors, bands), 4);
  const int height = std::min(wanted_height, kThreads / width);
  const int groups = std::min(kThreads / (width * height), kMaxGroups);

  // The marks fill a few waves. With a spacing of at least sqrt(rows), a merge reads no more rows than a split has.
  const int64_t mark_blocks = knob("K_WAVES", 2) * current_gpu().sm_count * 1024 / kThreads;
  const int64_t spacing =
      std::clamp<int64_t>(std::max<double>(rows * bands / (mark_blocks * groups) + 1, std::sqrt(rows)),
                          2 * kRowsPerThread * height, 1 << 29);
  const int64_t marks = ceil_div(rows, spacing);
  const Workspace<State> partials(marks * cols);
  using Plan = SegmentPlan<State, T>;
  const Plan plan{offsets, Divisor(spacing),     Divisor(bands), {partials.data(), marks, cols, cols},
                  out,     knob("K_STCS", 0) > 0};

  const dim3 threads(width, height, groups);
  const size_t bytes = width * height * groups * N * sizeof(State);
  Launch(grid_of(ceil_div(marks + offsets.count(), groups) * bands), threads, bytes)
      .run(segments_kernel<kMaps, N, Op, Plan, Ins>, op, plan, ins);
  Launch(grid_of(ceil_div(marks, groups) * bands), threads, bytes)
      .programmatic_dependent()
      .run(merge_splits_kernel<kMaps, N, Op, Plan, Ins>, op, plan, ins);
}

template <bool kMaps, class Op, class T, class... In>
void run_segments(const Op& op, const Offsets& offsets, int64_t cols, const View<T>& out, const In&... in) {
  constexpr int N = std::min(kVectorWidth<T>, 4);  // more states would not fit a thread's registers
  if (offsets.count() == 0 || cols == 0) return;
  const bool aligned = cols % N == 0 && (has_aligned_rows<N>(out) && ... && has_aligned_rows<N>(in));
  aligned ? launch_segments<kMaps, N>(op, offsets, cols, out, list(in_vectors<Stored<T, N>>(in)...))
          : launch_segments<kMaps, 1>(op, offsets, cols, out, list(in_vectors<Stored<T, 1>>(in)...));
}

}  // namespace loops

template <class Op, class T>
void reduce_sequences(const Op& op, const Offsets& offsets, const View<const T>& x) {
  loops::run_segments<false>(op, offsets, x.cols, View<T>{}, x);
}

template <class Op, class T, class... In>
void map_sequences(const Op& op, const Offsets& offsets, const View<T>& out, const In&... in) {
  loops::run_segments<true>(op, offsets, out.cols, out, in...);
}

}  // namespace nerv
