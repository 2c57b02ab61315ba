// The GPU side of segmented.h. A group of threads reduces one sequence in one band of columns. threadIdx.x is the
// vector of N columns within the band, threadIdx.y strides over the rows, and threadIdx.z is the group: short sequences
// share a block. For a map, each thread keeps its first rows in shared memory, and reads the rest twice, mostly from
// L2.
//
// A long sequence is split among several groups, as in split-K, and a second kernel merges their partial results. The
// host does not know the lengths, so it launches one extra group for every `spacing`-th row, called a mark. A sequence
// longer than `spacing` contains at least one mark, and is split evenly among the groups of its marks.
#pragma once

#include "loops/access.cuh"
#include "loops/shared_copy.cuh"

namespace nerv {
namespace loops {

constexpr int kSegmentThreads = 512, kSegmentThreadsPerSm = 1024;

template <class State, class T>
struct SegmentPlan {
  Offsets offsets;
  Divisor spacing, bands;
  View<State> partials;  // [marks, cols]
  View<T> out;           // [rows, cols], for a map
  int kept_rows;         // by each thread, for a map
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

__device__ __forceinline__ int thread_in_group() { return threadIdx.y * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int thread_in_block() { return threadIdx.z * blockDim.y * blockDim.x + thread_in_group(); }
__device__ __forceinline__ int threads_in_block() { return blockDim.z * blockDim.y * blockDim.x; }

// A matrix with aligned rows, as one of vectors.
template <class V, class T>
NERV_HD View<const V> in_vectors(const View<T>& m) {
  constexpr int N = sizeof(V) / sizeof(T);
  return {reinterpret_cast<const V*>(m.data), m.rows, m.cols / N, m.row_stride / N};
}

// Reads a thread's share of some rows, from matrices of vectors. A Row is one vector of each matrix.
template <class Ins>
struct RowReader;

template <class Indices, class... V>
struct RowReader<ListOf<Indices, View<const V>...>> {
  using Row = List<V...>;
  static constexpr int kRegisters = (ceil_div(sizeof(V), 4) + ...);
  static constexpr int kBatch = kRegisters == 1 ? 16 : std::min(24 / kRegisters, 8);

  const List<View<const V>...>& ins;
  int64_t first, col;
  int count;
  Row* slots = nullptr;  // in shared memory, for the first `kept` rows
  int kept = 0;

  __device__ __forceinline__ RowReader(const List<View<const V>...>& ins, Range rows, int64_t band)
      : ins(ins), first(rows.begin + threadIdx.y), col(band * blockDim.x + threadIdx.x) {
    count = first < rows.end && col < ins.first().cols ? ceil_div<unsigned>(rows.end - first, blockDim.y) : 0;
  }

  __device__ __forceinline__ int64_t row(int j) const { return first + j * blockDim.y; }

  // Calls `use(j, Row)` for the rows from number `j` on. The loads of a batch of rows are in flight together, and
  // `end_batch()` follows each batch.
  template <class Use, class EndBatch>
  __device__ __forceinline__ void read(int j, const Use& use, const EndBatch& end_batch) const {
    const auto load_batch = [&](const auto& m) {
      const auto* from = m.row(row(j)) + col;
      Lanes<std::decay_t<decltype(*from)>, kBatch> batch;
      each_lane<kBatch>([&](int n) {
        if (n < count - j) batch.at[n] = *from;
        advance(from, blockDim.y * m.row_stride);
      });
      return batch;
    };
    NERV_ROLLED
    for (; j < count; j += kBatch) {
      const auto batches = ins.apply([&](const auto&... in) { return list(load_batch(in)...); });
      each_lane<kBatch>([&](int n) {
        if (n < count - j) use(j + n, batches.apply([n](const auto&... batch) { return list(batch[n]...); }));
      });
      end_batch();
    }
  }
};

// Reduces the group's rows by `add(State, row, element...)`. The whole block must call it. Returns the results for the
// group's band, at the start of shared memory.
template <int N, class Op, class Ins, class Add>
__device__ __forceinline__ auto* reduce_band(const Op& op, const RowReader<Ins>& rows, const Add& add) {
  using States = Lanes<typename Op::State, N>;
  const auto merged = [](States a, States b) { return lanes<N>([&](int k) { return Op::merge(a[k], b[k]); }); };
  // Each batch is summed apart, which keeps the rounding error of a long sum small.
  States total = all_lanes<N>(op.none()), batch = total;
  const auto add_row = [&](int j, const auto& vectors) {
    if (j < rows.kept) rows.slots[j] = vectors;
    each_lane<N>([&](int k) {
      batch.at[k] = vectors.apply([&](const auto&... x) { return add(batch[k], rows.row(j), x[k]...); });
    });
  };
  rows.read(0, add_row, [&] { total = merged(total, batch), batch = all_lanes<N>(op.none()); });

  States* const own = reinterpret_cast<States*>(dynamic_shared()) + thread_in_block();
  *own = total;
  for (int count = blockDim.y; __syncthreads(), count > 1; count = ceil_div(count, 2)) {
    const int half = ceil_div(count, 2);
    if (threadIdx.y + half < count) *own = total = merged(total, own[half * blockDim.x]);
  }
  return (own - thread_in_group())->at;
}

// Calls `use(col, result)` for each column of the band, with adjacent threads on adjacent columns.
template <int N, class State, class Use>
__device__ __forceinline__ void each_result(const State* results, int64_t band, int64_t cols, const Use& use) {
  const int64_t first = band * blockDim.x * N;
  const int count = std::min<int64_t>(blockDim.x * N, cols - first);
  NERV_ROLLED
  for (int i = thread_in_group(); i < count; i += blockDim.y * blockDim.x) use(first + i, results[i]);
}

// The epilogue, once the results of a whole sequence are known.
template <bool kMaps, int N, class Op, class Plan, class Ins>
__device__ __forceinline__ void finish_segment(const Op& op, const Plan& plan, Owner sequence, int64_t band,
                                               const RowReader<Ins>& rows, const typename Op::State* results) {
  if constexpr (kMaps) {
    const auto states = lanes<N>([&](int k) { return op.settled(results[threadIdx.x * N + k]); });
    auto* to = &plan.out(rows.first, rows.col * N);
    const auto write_row = [&](int, const auto vectors) {
      store<N>(to, [&](int k) {
        return vectors.apply([&](const auto&... x) { return op.result(states[k], value_of(x[k])...); });
      });
      advance(to, blockDim.y * plan.out.row_stride);
    };
#pragma unroll 2
    for (int j = 0; j < std::min(rows.kept, rows.count); ++j) write_row(j, rows.slots[j]);
    rows.read(rows.kept, write_row, [] {});
  } else {
    each_result<N>(results, band, plan.partials.cols,
                   [&](int64_t col, auto state) { op.finish(sequence.number, sequence, col, state); });
  }
}

// The groups of the marks come first, as they have the most rows.
template <bool kMaps, int N, class Op, class Plan, class Ins>
__global__ void __launch_bounds__(kSegmentThreads, kSegmentThreadsPerSm / kSegmentThreads)
    segments_kernel(const Op op, const Plan plan, const Ins ins) {
  launch_dependents();
  const auto [block, band] = plan.bands.divide_small(blockIdx.x);
  const int64_t group = block * blockDim.z + threadIdx.z, marks = plan.partials.rows;
  const Segment own = group < marks ? split_at_mark(plan, group) : short_sequence(plan, group - marks);
  RowReader<Ins> rows(ins, own.rows, band);
  if constexpr (kMaps) {
    auto* const after_states = dynamic_shared() + threads_in_block() * N * sizeof(typename Op::State);
    rows.slots = reinterpret_cast<decltype(rows.slots)>(after_states) + thread_in_block() * plan.kept_rows;
    rows.kept = plan.kept_rows;
  }
  const auto add = [&](auto state, int64_t row, auto... x) { return op.add(state, row, value_of(x)...); };
  const auto* const results = reduce_band<N>(op, rows, add);
  if (!own) return;
  if (group >= marks) return finish_segment<kMaps, N>(op, plan, own.sequence, band, rows, results);
  each_result<N>(results, band, plan.partials.cols,
                 [&](int64_t col, auto state) { plan.partials.row(group)[col] = state; });
}

// With bad offsets some results may belong to no group, so a block that finds one makes them all NaN.
template <bool kMaps, class Op, class State, class T>
__device__ __forceinline__ bool offsets_are_good(const Op& op, const SegmentPlan<State, T>& plan) {
  const int64_t threads = threads_in_block(), count = plan.offsets.count(), cols = plan.partials.cols;
  bool bad = false;
  for (int64_t b = blockIdx.x * threads + thread_in_block(); b < count; b += gridDim.x * threads)
    bad |= plan.offsets.sequence(b).size() < 0;
  if (!__syncthreads_or(bad)) return true;
  wait_for_prior_grid();
  for (int64_t i = thread_in_block(); i < (kMaps ? plan.out.rows : count) * cols; i += threads) {
    if constexpr (kMaps) {
      plan.out(i / cols, i % cols) = not_a_number<T>();
    } else {
      op.finish(i / cols, {0, -1}, i % cols, op.none());
    }
  }
  return false;
}

// Finishes the long sequences. In a map, each mark merges the partial results and writes its own rows. Otherwise a
// sequence's first mark does it all. It is a programmatic dependent launch, so idle blocks end while segments_kernel
// still runs. One of them waits, or this kernel could end before that one.
template <bool kMaps, int N, class Op, class Plan, class Ins>
__global__ void __launch_bounds__(kSegmentThreads, kSegmentThreadsPerSm / kSegmentThreads)
    merge_splits_kernel(const Op op, const Plan plan, const Ins ins) {
  if (!offsets_are_good<kMaps>(op, plan)) return;
  const auto [block, band] = plan.bands.divide_small(blockIdx.x);
  const int64_t mark = block * blockDim.z + threadIdx.z;
  Segment own = split_at_mark(plan, mark);
  if (!kMaps && mark != own.marks.begin) own = {};
  if (!__syncthreads_or(own || blockIdx.x == 0)) return;
  wait_for_prior_grid();
  auto partials = list(in_vectors<Lanes<typename Op::State, N>>(plan.partials));
  const auto add = [](auto state, int64_t, auto partial) { return Op::merge(state, partial); };
  const auto* const results = reduce_band<N>(op, RowReader<decltype(partials)>(partials, own.marks, band), add);
  if (own) finish_segment<kMaps, N>(op, plan, own.sequence, band, RowReader<Ins>(ins, own.rows, band), results);
}

template <bool kMaps, int N, class Op, class T, class Ins>
void launch_segments(const Op& op, const Offsets& offsets, const View<T>& out, const Ins& ins) {
  using State = typename Op::State;
  using Plan = SegmentPlan<State, T>;
  constexpr int kRowBytes = sizeof(typename RowReader<Ins>::Row), kStateBytes = N * sizeof(State);
  const Gpu& gpu = current_gpu();
  const int64_t rows = offsets.rows(), vectors = ins.first().cols, cols = vectors * N;

  // A group is tall enough for a sequence of the mean length, and its band is as wide as the block then allows. A map
  // may have narrower bands, so that its rows fit on the chip. Unaligned rows have wide ones, which split few sectors.
  constexpr int kRowsPerThread = N == 1 ? 16 : 192 / kRowBytes, kFewestThreads = 128, kMaxGroups = 64;
  constexpr int kNarrowest = N == 1 ? 128 : (kMaps ? 128 : 256) / (N * sizeof(T));
  const int tallest =
      next_power_of_two(std::min<int64_t>(ceil_div(rows, offsets.count() * kRowsPerThread), kSegmentThreads));
  const int64_t bands = ceil_div(vectors, std::max(kSegmentThreads / tallest, kNarrowest));
  const int width = bands == 1 ? vectors : round_up(ceil_div(vectors, bands), 4);
  const int height = std::min(tallest, kSegmentThreads / width);
  const int groups = std::min(ceil_div(kFewestThreads, width * height), kMaxGroups);
  const int threads = width * height * groups;

  // The marks fill one wave. With a spacing of at least sqrt(rows), a merge reads no more rows than a split has.
  const int64_t resident = gpu.sm_count * (kSegmentThreadsPerSm / round_up(threads, kWarp));
  const int64_t one_wave = ceil_div(rows, std::max<int64_t>(resident / bands, 1) * groups);
  const int64_t spacing =
      std::clamp<int64_t>(std::max<int64_t>(one_wave, std::sqrt(rows)), 2 * kRowsPerThread * height, 1 << 29);
  const int64_t marks = ceil_div(rows, spacing);

  // About a third of the shared memory is left to L1, which holds the loads in flight. An odd count of rows spreads
  // the threads over the banks.
  const int bytes_per_thread = gpu.shared_bytes_per_block * 2 / 3 / kSegmentThreadsPerSm;
  const int kept_rows = kMaps ? std::max(bytes_per_thread - kStateBytes, 0) / kRowBytes | 1 : 0;

  const Workspace<State> partials(marks * cols);
  const Plan plan{offsets, Divisor(spacing), Divisor(bands), {partials.data(), marks, cols, cols}, out, kept_rows};
  const dim3 block(width, height, groups);
  launch(segments_kernel<kMaps, N, Op, Plan, Ins>, ceil_div(marks + offsets.count(), groups) * bands, block,
         threads * (kStateBytes + kept_rows * kRowBytes), op, plan, ins);
  Launch(grid_of(ceil_div(marks, groups) * bands), block, threads * kStateBytes)
      .programmatic_dependent()
      .run(merge_splits_kernel<kMaps, N, Op, Plan, Ins>, op, plan, ins);
}

template <bool kMaps, class Op, class T, class... In>
void run_segments(const Op& op, const Offsets& offsets, const View<T>& out, const In&... in) {
  constexpr int N = std::min<int>(kVectorWidth<T>, 32 / sizeof(typename Op::State));  // more states would spill
  if (offsets.count() == 0 || ((in.cols == 0) || ...)) return;
  const bool aligned = (has_aligned_rows<N>(out) && ... && (in.cols % N == 0 && has_aligned_rows<N>(in)));
  aligned ? launch_segments<kMaps, N>(op, offsets, out, list(in_vectors<Stored<T, N>>(in)...))
          : launch_segments<kMaps, 1>(op, offsets, out, list(in_vectors<Stored<T, 1>>(in)...));
}

}  // namespace loops

template <class Op, class T>
void reduce_sequences(const Op& op, const Offsets& offsets, const View<const T>& x) {
  loops::run_segments<false>(op, offsets, View<T>{}, x);
}

template <class Op, class T, class... In>
void map_sequences(const Op& op, const Offsets& offsets, const View<T>& out, const In&... in) {
  loops::run_segments<true>(op, offsets, out, in...);
}

}  // namespace nerv
