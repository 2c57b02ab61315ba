// A single-pass kernel for an op that reduces each column of each sequence, and then maps the frames by the result. The
// op has `none`, `add` and `merge` as in columns.h, `settled(State)`, which finalises a reduced state, and
// `result(State, Value... in)`.
//
// A group of threads takes a strip of one sequence's columns. Each thread copies its rows by cp.async to private slots
// in shared memory, so all its loads are in flight at once and it needs no barrier to read them. Only the device knows
// the lengths, so the number of slots follows from their mean, and rows that get no slot are read twice, mostly from
// L2. The longest sequences of a skewed batch go to outliers_cuda.cuh.
//
// Short sequences share a block. For long ones a group is several blocks of a cooperative launch, which reduce through
// global memory. A dense matrix of odd width is folded, as in columns_cuda.cuh, so that it moves in vectors.
#pragma once

#include <numeric>

#include "loops/access.cuh"
#include "loops/columns.h"
#include "loops/shared_copy.cuh"
#include "sequence/outliers_cuda.cuh"

namespace nerv {
namespace loops {

// Two blocks are resident on an SM. In 16 bits a thread has twice the columns to reduce across threads, so blocks have
// half the threads, and each thread gets more rows to amortise that.
template <class T>
constexpr int kStripThreads = sizeof(T) == 2 ? 256 : 512;

// threadIdx.x is the vector within a strip, threadIdx.y the row, and threadIdx.z the group. blockIdx.y is the block
// within a group.
template <class State>
struct StripPlan {
  Offsets offsets;
  Divisor strips, threads_per_col, cols;  // threads_per_col counts over all the blocks of a group
  int fold_bits, slots, tasks;
  int64_t longest;  // of the sequences that this kernel takes
  GlobalStates<State> global;
};

// Prefetches the first rows of a task into L2. Otherwise memory would be idle while a group's blocks wait at their
// barrier.
template <int N, class State, class T>
__device__ __forceinline__ void prefetch_task(const StripPlan<State>& plan, int task, const View<const T>& in) {
  const auto at = plan.strips.divide_small(task);
  const int64_t col = (at.remainder * blockDim.x + threadIdx.x) * N;
  const int64_t sequence = at.quotient * blockDim.z + threadIdx.z;
  if (sequence >= plan.offsets.count() || col >= in.cols || threadIdx.x % (kLineBytes / sizeof(T) / N)) return;
  const Range own = plan.offsets.sequence(sequence);
  int64_t row = (own.begin >> plan.fold_bits) + blockIdx.y * blockDim.y + threadIdx.y;
  NERV_ROLLED
  for (int j = 0; j < plan.slots / 2 && row < own.end >> plan.fold_bits; ++j, row += plan.threads_per_col.value())
    prefetch_line(in.row(row) + col);
}

template <int N, class Op, class T, size_t... kInput>
__global__ void __launch_bounds__(kStripThreads<T>, 1024 / kStripThreads<T>)
    strips_kernel(const Op op, const StripPlan<typename Op::State> plan, const View<T> out,
                  const std::array<View<const T>, sizeof...(kInput)> in) {
  using State = typename Op::State;
  using Slot = Stored<T, N>;
  constexpr int kInputs = sizeof...(kInput);
  launch_dependents();
  unsigned char* const shared = dynamic_shared();
  const int group_threads = blockDim.x * blockDim.y, threads = group_threads * blockDim.z;
  const SharedStates<Op> shared_states{reinterpret_cast<State*>(shared) + threadIdx.z * group_threads * N,
                                       static_cast<int>(plan.cols.value())};
  const int thread_row = blockIdx.y * blockDim.y + threadIdx.y, threads_per_col = plan.threads_per_col.value(),
            fold = 1 << plan.fold_bits;
  Slot* const slots = reinterpret_cast<Slot*>(shared + (threads_per_col * fold > 1) * threads * N * sizeof(State)) +
                      threadIdx.z * group_threads + shared_states.thread;

  NERV_ROLLED
  for (int task = blockIdx.x, iteration = 0; task < plan.tasks; task += gridDim.x, ++iteration) {
    const auto at = plan.strips.divide_small(task);
    const int64_t sequence = at.quotient * blockDim.z + threadIdx.z,
                  col = (at.remainder * blockDim.x + threadIdx.x) * N;
    Range own = sequence < plan.offsets.count() && col < out.cols ? plan.offsets.sequence(sequence) : Range{};
    if (own.size() > plan.longest) own = {};

    // The folded rows in which this thread's vector lies wholly inside the sequence.
    const auto row_of = [&](int64_t row, int64_t col) {
      return (row >> plan.fold_bits) + (col < (row & (fold - 1)) * shared_states.cols);
    };
    const Range whole{row_of(own.begin, col), own.size() > 0 ? row_of(own.end, col + N - 1) : 0};
    const int64_t first = whole.begin + thread_row;
    const int count = first < whole.end ? plan.threads_per_col.divide(whole.end - first - 1).quotient + 1 : 0;
    const int shared_rows = std::min(count, plan.slots);

    const T* const sources[] = {in[kInput].row(first) + col...};
    const int64_t steps[] = {threads_per_col * in[kInput].row_stride...};
    const auto source = [&](int input, int j) {
      return reinterpret_cast<const Slot*>(sources[input] + j * steps[input]);
    };
    const auto slot = [&](int input, int j) { return slots + (j * kInputs + input) * threads; };

    // These two call `use(j, vectors)`: the first for the rows that have no slot, and the second for those that have
    // one.
    const auto each_in_global = [&](const auto& use) {
      constexpr int kInFlight = (N == 1 ? 8 : 4) / kInputs;
      NERV_ROLLED
      for (int j = shared_rows; j < count; j += kInFlight) {
        Slot rows[kInFlight][kInputs];
        each_lane<kInFlight * kInputs>([&](int n) {
          rows[n / kInputs][n % kInputs] = *source(n % kInputs, std::min(j + n / kInputs, count - 1));
        });
        each_lane<kInFlight>([&](int n) {
          if (j + n < count) use(j + n, rows[n]);
        });
      }
    };
    const auto each_in_shared = [&](const auto& use) {
#pragma unroll(N == 1 ? 4 : 2)
      for (int j = 0; j < shared_rows; ++j) use(j, std::array{*slot(kInput, j)...});
    };
    // Calls `use(k, index)` for each of the sequence's elements in a vector that straddles the sequence's start or end.
    const auto each_boundary_element = [&](const auto& use) {
      if (fold == 1 || thread_row > 0 || own.size() <= 0) return;
      NERV_ROLLED
      for (int64_t row = whole.begin - 1; row <= whole.end; row = std::max(row + 1, whole.end)) {
        const int64_t index = row * out.cols + col, begin = own.begin * shared_states.cols,
                      end = own.end * shared_states.cols;
        if (index + N <= begin || index >= end) continue;
        each_lane<N>([&](int k) {
          if (begin <= index + k && index + k < end) use(k, index + k);
        });
      }
    };

#pragma unroll 4
    for (int j = 0; j < shared_rows; ++j) (cp_async<sizeof(Slot)>(source(kInput, j), slot(kInput, j)), ...);
    State states[N];
    each_lane<N>([&](int k) { states[k] = op.none(); });
    const auto add = [&](int, const auto& x) {
      each_lane<N>([&](int k) { states[k] = op.add(states[k], 0, value_of(x[kInput][k])...); });
    };
    if (N > 1)
      each_boundary_element(
          [&](int k, int64_t i) { states[k] = op.add(states[k], 0, value_of(in[kInput].data[i])...); });
    each_in_global(add);
    cp_async_wait_all();
    each_in_shared(add);
    if (gridDim.y > 1) (prefetch_task<N>(plan, task + gridDim.x, in[kInput]), ...);

    if (threads_per_col * fold > 1) {
      if (iteration > 0) __syncthreads();
      each_lane<N>([&](int k) { shared_states.states[shared_states.thread * N + k] = states[k]; });
      shared_states.merge_rows(blockDim.y * fold);
      if (gridDim.y > 1) {
        const int rows = std::min<int>(ceil_div(gridDim.y, 4), ceil_div(blockDim.y * fold, N));
        shared_states.merge_across_blocks(plan.global, iteration, rows), shared_states.merge_rows(rows);
      }
      each_lane<N>(
          [&](int k) { states[k] = shared_states.states[plan.cols.divide_small(threadIdx.x * N + k).remainder]; });
    }
    each_lane<N>([&](int k) { states[k] = op.settled(states[k]); });

    T* const to = &out(first, col);
    const int64_t step = threads_per_col * out.row_stride;
    const auto write = [&](int j, const auto& x) {
      store<N>(to + j * step, [&](int k) { return op.result(states[k], value_of(x[kInput][k])...); });
    };
    each_in_global(write);
    each_in_shared(write);
    if (N > 1)
      each_boundary_element([&](int k, int64_t i) {
        out.data[i] = static_cast<T>(op.result(states[k], value_of(in[kInput].data[i])...));
      });
  }
}

// The matrices are folded already. Returns the length above which sequences are skipped as outliers.
template <int N, class Op, class T, size_t... kInput>
int64_t launch_strips(const Op& op, const Offsets& offsets, int fold, const View<T>& out,
                      const std::array<View<const T>, sizeof...(kInput)>& in, std::index_sequence<kInput...>) {
  using State = typename Op::State;
  constexpr int kThreads = kStripThreads<T>, kFewestThreads = 128, kNarrowest = N == 1 ? 64 : 8,
                kWidest = N == 1 ? 128 : 64;
  constexpr int kSlotBytes = sizeof...(kInput) * N * sizeof(T), kStateBytes = N * sizeof(State);
  const Gpu& gpu = current_gpu();
  const auto slots_of = [&](int threads) {
    return std::max(((gpu.shared_bytes_per_block / 2 - 1024) / threads - kStateBytes) / kSlotBytes, 1);
  };

  // Choose the widest strips that still give a slot to each row of a sequence of 1.5 times the mean length.
  const int64_t vectors = out.cols / N, mean = ceil_div(offsets.rows(), offsets.count() * fold),
                length = mean * 3 / 2 + 1;
  const int threads_per_col = std::clamp<int64_t>((length + slots_of(kThreads) / 2) / slots_of(kThreads), 1, kThreads);
  const int64_t strips =
      fold > 1
          ? 1
          : ceil_div(vectors, std::clamp(2 * kThreads / next_power_of_two(threads_per_col + 1), kNarrowest, kWidest));
  const int width = ceil_div(vectors, strips), block_rows = std::min(threads_per_col, kThreads / width),
            cols = width * N / fold;
  const int groups_per_block = std::clamp(kFewestThreads / (width * block_rows), 1, 64);
  const int64_t tasks = ceil_div(offsets.count(), groups_per_block) * strips;
  NERV_CHECK(tasks < 1 << 30, "the input needs ", tasks, " blocks, more than a grid can have");

  // A group is several blocks if one block would have no slot for more than a fifth of a sequence of the mean length.
  const int resident = 2 * gpu.sm_count;
  const int max_slots = slots_of(block_rows < threads_per_col ? width * block_rows * groups_per_block : kThreads);
  const int64_t needed = ceil_div(mean * 4, 5 * block_rows * max_slots);
  const int groups = needed > 1 ? std::clamp<int64_t>(resident / needed, 1, tasks) : tasks;
  const int blocks = needed > 1 ? std::min<int64_t>(resident / groups, 2 * needed) : 1;
  const Workspace<State> partials(blocks > 1 ? groups * 2 * blocks * cols : 0);
  const Workspace<unsigned> arrivals(blocks > 1 ? groups : 0);
  if (blocks > 1) check_cuda(cudaMemsetAsync(arrivals.data(), 0, groups * sizeof(unsigned), current_stream()));

  const int slots = std::min<int64_t>(ceil_div(length, block_rows * blocks), max_slots);
  // Limit a thread's rows without a slot, so that it does not run much longer than the rest of the launch.
  const int64_t extra_rows = std::max<int64_t>(out.rows * out.cols * sizeof(T) / (32 << 10) / gpu.sm_count, 32);
  const int64_t longest =
      blocks > 1 ? offsets.rows() : std::max<int64_t>((2 * slots + extra_rows) * block_rows * fold, 256);
  const StripPlan<State> plan{offsets,
                              Divisor(strips),
                              Divisor(block_rows * blocks),
                              Divisor(cols),
                              __builtin_ctz(fold),
                              slots,
                              static_cast<int>(tasks),
                              longest,
                              {partials.data(), arrivals.data()}};
  const size_t bytes =
      width * block_rows * groups_per_block * (slots * kSlotBytes + (block_rows * blocks * fold > 1) * kStateBytes);
  Launch grid(dim3(groups, blocks), dim3(width, block_rows, groups_per_block), bytes);
  if (blocks > 1) grid.cooperative();
  grid.run(strips_kernel<N, Op, T, kInput...>, op, plan, out, in);
  return longest;
}

}  // namespace loops

// The inputs have packed rows.
template <class Op, class T, class... In>
void map_strips(const Op& op, const Offsets& offsets, const View<T>& out, const In&... in) {
  using namespace loops;
  constexpr int N = kVectorWidth<T>, kLine = 8, kMinFolds = 4;
  if (out.rows * out.cols == 0) return;
  const auto all = [&](const auto& holds) { return (holds(out) && ... && holds(in)); };

  // Folded rows are whole cache lines if the block and the sequences allow, or else sectors or vectors.
  int fold = 1;
  const bool wide_vectors = out.cols % N == 0 && out.cols >= kLine * N;
  if (!wide_vectors && all([](const auto& m) { return is_dense(m) && Vector<T, N>::fits(m.data); })) {
    fold = kLine * N / std::gcd(out.cols, kLine * N);
    while (fold > 1 && (out.cols * fold > kStripThreads<T> * N || out.rows < kMinFolds * fold * offsets.count()))
      fold /= 2;
  }
  const std::index_sequence_for<In...> inputs;
  const bool in_vectors =
      out.cols * fold % N == 0 && all([&](const auto& m) { return has_aligned_rows<N>(folded(m, fold)); });
  const int64_t longest = in_vectors
                              ? launch_strips<N>(op, offsets, fold, folded(out, fold), {folded(in, fold)...}, inputs)
                              : launch_strips<1>(op, offsets, 1, out, {in...}, inputs);
  const bool aligned = out.cols % N == 0 && all([](const auto& m) { return has_aligned_rows<N>(m); });
  const std::array<View<const T>, sizeof...(In)> ins{in...};
  aligned ? launch_outliers<N>(op, offsets, longest, out, ins) : launch_outliers<1>(op, offsets, longest, out, ins);
}

}  // namespace nerv
