// One pass for an op that sums up each column of each sequence, and then maps the frames by those sums. The op has
// `none`, `add` and `merge` as in columns.h, `settled(State)` and `result(State, Value... in)`.
//
// A team of threads takes a strip of one sequence's columns. Each thread copies its rows to slots of its own in shared
// memory, so all its loads are in flight at once and it needs no barrier to read them. Only the device knows the
// lengths, so the slots are planned from their mean, and rows beyond them are read again, mostly from the L2 cache.
// The longest of a skewed batch go to outliers_cuda.cuh.
//
// Short sequences share a block. For long ones a team is many blocks of a cooperative launch, which meet in global
// memory. A dense matrix of odd width is folded, as in columns_cuda.cuh, so that it moves in vectors.
#pragma once

#include <numeric>

#include "loops/access.cuh"
#include "loops/columns.h"
#include "loops/staging.cuh"
#include "sequence/outliers_cuda.cuh"

namespace nerv {
namespace loops {

// Two blocks share an SM's shared memory. A thread has more columns to merge in 16 bits, so there it gets
// more rows too.
template <class T>
constexpr int kStripThreads = sizeof(T) == 2 ? 256 : 512;

// A block's threads are a strip's vectors in x, rows that are taken side by side in y, and teams in z.
// The grid has a team's blocks in y.
template <class State>
struct StripPlan {
  Offsets offsets;
  Divisor strips, levels, cols;  // `levels` counts the threads of a team that share a vector of columns
  int fold_bits, slots, tasks;
  int64_t longest;  // of the sequences that this kernel takes
  Meeting<State> meeting;
};

// Memory would be idle while a team of many blocks meets, so each first asks the L2 cache for the top of its next task.
template <int N, class State, class T>
__device__ __forceinline__ void look_ahead(const StripPlan<State>& plan, int task, const View<const T>& in) {
  const auto at = plan.strips.divide_small(task);
  const int64_t col = (at.remainder * blockDim.x + threadIdx.x) * N;
  const int64_t sequence = at.quotient * blockDim.z + threadIdx.z;
  if (sequence >= plan.offsets.count() || col >= in.cols || threadIdx.x % (kLineBytes / sizeof(T) / N)) return;
  const Range own = plan.offsets.sequence(sequence);
  int64_t row = (own.begin >> plan.fold_bits) + blockIdx.y * blockDim.y + threadIdx.y;
  NERV_ROLLED
  for (int j = 0; j < plan.slots / 2 && row < own.end >> plan.fold_bits; ++j, row += plan.levels.value())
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
  unsigned char* const shared = staging_area();
  const int team_threads = blockDim.x * blockDim.y, threads = team_threads * blockDim.z;
  const Board<Op> board{reinterpret_cast<State*>(shared) + threadIdx.z * team_threads * N,
                        static_cast<int>(plan.cols.value())};
  const int level = blockIdx.y * blockDim.y + threadIdx.y, levels = plan.levels.value(), fold = 1 << plan.fold_bits;
  Slot* const slots = reinterpret_cast<Slot*>(shared + (levels * fold > 1) * threads * N * sizeof(State)) +
                      threadIdx.z * team_threads + board.thread;

  NERV_ROLLED
  for (int task = blockIdx.x, turn = 0; task < plan.tasks; task += gridDim.x, ++turn) {
    const auto at = plan.strips.divide_small(task);
    const int64_t sequence = at.quotient * blockDim.z + threadIdx.z,
                  col = (at.remainder * blockDim.x + threadIdx.x) * N;
    Range own = sequence < plan.offsets.count() && col < out.cols ? plan.offsets.sequence(sequence) : Range{};
    if (own.size() > plan.longest) own = {};

    // The folded rows in which this thread's vector lies wholly inside the sequence.
    const auto row_of = [&](int64_t row, int64_t col) {
      return (row >> plan.fold_bits) + (col < (row & (fold - 1)) * board.cols);
    };
    const Range whole{row_of(own.begin, col), own.size() > 0 ? row_of(own.end, col + N - 1) : 0};
    const int64_t first = whole.begin + level;
    const int count = first < whole.end ? plan.levels.divide(whole.end - first - 1).quotient + 1 : 0;
    const int held = std::min(count, plan.slots);

    const T* const sources[] = {in[kInput].row(first) + col...};
    const int64_t steps[] = {levels * in[kInput].row_stride...};
    const auto source = [&](int input, int j) {
      return reinterpret_cast<const Slot*>(sources[input] + j * steps[input]);
    };
    const auto slot = [&](int input, int j) { return slots + (j * kInputs + input) * threads; };

    // These call `use(j, vectors)` for the rows that have no slot, and for those that have.
    const auto each_distant = [&](const auto& use) {
      constexpr int kInFlight = (N == 1 ? 8 : 4) / kInputs;
      NERV_ROLLED
      for (int j = held; j < count; j += kInFlight) {
        Slot rows[kInFlight][kInputs];
        each_lane<kInFlight * kInputs>([&](int n) {
          rows[n / kInputs][n % kInputs] = *source(n % kInputs, std::min(j + n / kInputs, count - 1));
        });
        each_lane<kInFlight>([&](int n) {
          if (j + n < count) use(j + n, rows[n]);
        });
      }
    };
    const auto each_held = [&](const auto& use) {
#pragma unroll(N == 1 ? 4 : 2)
      for (int j = 0; j < held; ++j) use(j, std::array{*slot(kInput, j)...});
    };
    // Calls `use(k, index)` for each element of the sequence in a vector that it shares with another.
    const auto each_stray = [&](const auto& use) {
      if (fold == 1 || level > 0 || own.size() <= 0) return;
      NERV_ROLLED
      for (int64_t row = whole.begin - 1; row <= whole.end; row = std::max(row + 1, whole.end)) {
        const int64_t index = row * out.cols + col, begin = own.begin * board.cols, end = own.end * board.cols;
        if (index + N <= begin || index >= end) continue;
        each_lane<N>([&](int k) {
          if (begin <= index + k && index + k < end) use(k, index + k);
        });
      }
    };

#pragma unroll 4
    for (int j = 0; j < held; ++j) (cp_async<sizeof(Slot)>(source(kInput, j), slot(kInput, j)), ...);
    State states[N];
    each_lane<N>([&](int k) { states[k] = op.none(); });
    const auto add = [&](int, const auto& x) {
      each_lane<N>([&](int k) { states[k] = op.add(states[k], 0, value_of(x[kInput][k])...); });
    };
    if (N > 1) each_stray([&](int k, int64_t i) { states[k] = op.add(states[k], 0, value_of(in[kInput].data[i])...); });
    each_distant(add);
    cp_async_wait_all();
    each_held(add);
    if (gridDim.y > 1) (look_ahead<N>(plan, task + gridDim.x, in[kInput]), ...);

    if (levels * fold > 1) {
      if (turn > 0) __syncthreads();
      each_lane<N>([&](int k) { board.states[board.thread * N + k] = states[k]; });
      board.merge_rows(blockDim.y * fold);
      if (gridDim.y > 1) {
        const int rows = std::min<int>(ceil_div(gridDim.y, 4), ceil_div(blockDim.y * fold, N));
        board.exchange(plan.meeting, turn, rows), board.merge_rows(rows);
      }
      each_lane<N>([&](int k) { states[k] = board.states[plan.cols.divide_small(threadIdx.x * N + k).remainder]; });
    }
    each_lane<N>([&](int k) { states[k] = op.settled(states[k]); });

    T* const to = &out(first, col);
    const int64_t step = levels * out.row_stride;
    const auto write = [&](int j, const auto& x) {
      store<N>(to + j * step, [&](int k) { return op.result(states[k], value_of(x[kInput][k])...); });
    };
    each_distant(write);
    each_held(write);
    if (N > 1)
      each_stray([&](int k, int64_t i) {
        out.data[i] = static_cast<T>(op.result(states[k], value_of(in[kInput].data[i])...));
      });
  }
}

// The matrices are folded already. Returns the length above which it leaves sequences out.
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

  // Strips are as wide as leaves a slot for each row of a sequence of 1.5 times the mean length.
  const int64_t vectors = out.cols / N, mean = ceil_div(offsets.rows(), offsets.count() * fold),
                length = mean * 3 / 2 + 1;
  const int levels = std::clamp<int64_t>((length + slots_of(kThreads) / 2) / slots_of(kThreads), 1, kThreads);
  const int64_t strips =
      fold > 1 ? 1 : ceil_div(vectors, std::clamp(2 * kThreads / next_power_of_two(levels + 1), kNarrowest, kWidest));
  const int width = ceil_div(vectors, strips), depth = std::min(levels, kThreads / width), cols = width * N / fold;
  const int abreast = std::clamp(kFewestThreads / (width * depth), 1, 64);
  const int64_t tasks = ceil_div(offsets.count(), abreast) * strips;
  NERV_CHECK(tasks < 1 << 30, "the input needs ", tasks, " blocks, more than a grid can have");

  // A team is several blocks if one would read more than a fifth of a mean sequence again.
  const int resident = 2 * gpu.sm_count;
  const int most_slots = slots_of(depth < levels ? width * depth * abreast : kThreads);
  const int64_t needed = ceil_div(mean * 4, 5 * depth * most_slots);
  const int teams = needed > 1 ? std::clamp<int64_t>(resident / needed, 1, tasks) : tasks;
  const int blocks = needed > 1 ? std::min<int64_t>(resident / teams, 2 * needed) : 1;
  const Workspace<State> posted(blocks > 1 ? teams * 2 * blocks * cols : 0);
  const Workspace<unsigned> arrivals(blocks > 1 ? teams : 0);
  if (blocks > 1) check_cuda(cudaMemsetAsync(arrivals.data(), 0, teams * sizeof(unsigned), current_stream()));

  const int slots = std::min<int64_t>(ceil_div(length, depth * blocks), most_slots);
  // A thread that goes on beyond its slots should not take much longer than the whole launch otherwise would.
  const int64_t patience = std::max<int64_t>(out.rows * out.cols * sizeof(T) / (32 << 10) / gpu.sm_count, 32);
  const int64_t longest = blocks > 1 ? offsets.rows() : std::max<int64_t>((2 * slots + patience) * depth * fold, 256);
  const StripPlan<State> plan{offsets,
                              Divisor(strips),
                              Divisor(depth * blocks),
                              Divisor(cols),
                              __builtin_ctz(fold),
                              slots,
                              static_cast<int>(tasks),
                              longest,
                              {posted.data(), arrivals.data()}};
  const size_t bytes = width * depth * abreast * (slots * kSlotBytes + (depth * blocks * fold > 1) * kStateBytes);
  Launch grid(dim3(teams, blocks), dim3(width, depth, abreast), bytes);
  if (blocks > 1) grid.cooperative();
  grid.run(strips_kernel<N, Op, T, kInput...>, op, plan, out, in);
  return longest;
}

}  // namespace loops

// The inputs have packed rows.
template <class Op, class T, class... In>
void map_strips(const Op& op, const Offsets& offsets, const View<T>& out, const In&... in) {
  using namespace loops;
  constexpr int N = kVectorWidth<T>, kLine = 8, kLeastFolds = 4;
  if (out.rows * out.cols == 0) return;
  const auto all = [&](const auto& holds) { return (holds(out) && ... && holds(in)); };

  // Folded rows are whole cache lines if the block and the sequences allow, or else sectors or vectors.
  int fold = 1;
  const bool wide_vectors = out.cols % N == 0 && out.cols >= kLine * N;
  if (!wide_vectors && all([](const auto& m) { return is_dense(m) && Vector<T, N>::fits(m.data); })) {
    fold = kLine * N / std::gcd(out.cols, kLine * N);
    while (fold > 1 && (out.cols * fold > kStripThreads<T> * N || out.rows < kLeastFolds * fold * offsets.count()))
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
