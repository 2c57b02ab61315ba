// The sequences that strips_cuda.cuh skips: those so far above the mean length that one block would delay the whole
// launch. Each is cut into pieces for many blocks, and read twice. One launch reduces the pieces, and a second writes
// them.
//
// The host does not know where they are. So every `spacing`-th row is a mark, and the spacing is small enough for each
// outlier to contain one. There is a task for each mark and band of columns. An outlier's n-th mark takes its n-th
// piece.
#pragma once

#include "loops/access.cuh"
#include "loops/columns.h"
#include "sequence/state_reduce.cuh"

namespace nerv {
namespace loops {

constexpr int kPieceThreads = 256, kPieceBlocks = 4;  // for each SM
constexpr int kBandVectors = 16, kPieceBytes = 64 << 10;
constexpr int kMaxPieces = 256;  // each merges the states of all

template <class T, size_t kInputs, class State>
struct Outliers {
  Offsets offsets;
  View<T> out;
  std::array<View<const T>, kInputs> in;
  int64_t longest, tasks;  // an outlier has more rows than `longest`
  int band, piece_rows;
  Divisor bands, spacing;
  State* states;  // [marks, cols]
};

struct Piece {
  Range rows;
  int64_t mark, left;
  int number, count;  // of the sequence's pieces; none if this task has no work
};

template <class Plan>
__device__ __forceinline__ Piece piece_of(const Plan& plan, int64_t task) {
  if (task >= plan.tasks) return {};
  const auto [mark, band] = plan.bands.divide(task);
  const Range own = plan.offsets.sequence(plan.offsets.find(mark * plan.spacing.value()));
  if (own.size() <= plan.longest) return {};
  const auto marks_before = [&](int64_t row) { return plan.spacing.divide(row + plan.spacing.value() - 1).quotient; };
  const int64_t number = mark - marks_before(own.begin), marks = marks_before(own.end) - marks_before(own.begin);
  const int count = std::min<int64_t>({ceil_div(own.size(), plan.piece_rows), marks, kMaxPieces});
  if (number < 0 || number >= count) return {};
  return {split_range(own, number, count), mark, band * plan.band, static_cast<int>(number), count};
}

template <bool kWrites, int N, class Op, class Plan, size_t... kInput>
__device__ __forceinline__ void take_piece(const Op& op, const Plan& plan, Piece piece,
                                           std::index_sequence<kInput...>) {
  using State = typename Op::State;
  using T = std::remove_pointer_t<decltype(plan.out.data)>;
  constexpr int kInFlight = (N == 1 ? 8 : 4) / sizeof...(kInput);
  __shared__ State shared[kPieceThreads * N];
  const int cols = std::min<int64_t>(plan.out.cols - piece.left, plan.band), width = cols / N;
  const int threads_per_col = kPieceThreads / width, thread_row = threadIdx.x / width, col = threadIdx.x % width * N;
  const auto each_row = [&](const auto& use) {
    NERV_ROLLED
    for (int64_t row = piece.rows.begin + thread_row; thread_row < threads_per_col && row < piece.rows.end;
         row += kInFlight * threads_per_col) {
      Stored<T, N> x[kInFlight][sizeof...(kInput)];
      each_lane<kInFlight>([&](int n) {
        const int64_t at = std::min(row + n * threads_per_col, piece.rows.end - 1);
        ((x[n][kInput] = load<N>(plan.in[kInput].row(at) + piece.left + col)), ...);
      });
      each_lane<kInFlight>([&](int n) {
        if (row + n * threads_per_col < piece.rows.end) use(row + n * threads_per_col, x[n]);
      });
    }
  };

  State states[N];
  each_lane<N>([&](int k) { states[k] = op.none(); });
  State* const partials = plan.states + (piece.mark - piece.number) * plan.out.cols + piece.left;
  if constexpr (kWrites) {
    NERV_ROLLED
    for (int i = thread_row; i < piece.count; i += threads_per_col)
      each_lane<N>([&](int k) { states[k] = Op::merge(states[k], partials[i * plan.out.cols + col + k]); });
  } else {
    each_row([&](int64_t, const auto& x) {
      each_lane<N>([&](int k) { states[k] = op.add(states[k], 0, value_of(x[kInput][k])...); });
    });
  }
  __syncthreads();
  each_lane<N>([&](int k) { shared[threadIdx.x * N + k] = states[k]; });
  SharedStates<Op>{shared, cols}.merge_rows(threads_per_col);
  if constexpr (kWrites) {
    each_lane<N>([&](int k) { states[k] = op.settled(shared[col + k]); });
    each_row([&](int64_t row, const auto& x) {
      store<N>(&plan.out(row, piece.left + col),
               [&](int k) { return op.result(states[k], value_of(x[kInput][k])...); });
    });
  } else if (threadIdx.x < cols) {
    partials[piece.number * plan.out.cols + threadIdx.x] = shared[threadIdx.x];
  }
}

// Both passes are programmatic dependent launches, and search for their pieces while the kernel before them ends.
template <bool kWrites, int N, class Op, class T, size_t kInputs>
__global__ void __launch_bounds__(kPieceThreads, kPieceBlocks)
    outliers_kernel(const Op op, const Outliers<T, kInputs, typename Op::State> plan) {
  __shared__ Piece pieces[kWarp];
  const Offsets& offsets = plan.offsets;
  launch_dependents();
  bool bad = false;
  for (int64_t b = blockIdx.x * kPieceThreads + threadIdx.x; kWrites && b < offsets.count();
       b += gridDim.x * kPieceThreads)
    bad |= offsets.sequence(b).size() < 0;

  NERV_ROLLED
  for (int64_t first = blockIdx.x; first < plan.tasks; first += kWarp * gridDim.x) {
    const Piece own = threadIdx.x < kWarp ? piece_of(plan, first + threadIdx.x * gridDim.x) : Piece{};
    if (!__syncthreads_or(own.count)) continue;
    if (threadIdx.x < kWarp) pieces[threadIdx.x] = own;
    if (kWrites) wait_for_prior_grid();
    __syncthreads();
    NERV_ROLLED
    for (int i = 0; i < kWarp; ++i) {
      if (pieces[i].count) take_piece<kWrites, N>(op, plan, pieces[i], std::make_index_sequence<kInputs>{});
    }
  }

  // With bad offsets some rows belong to no block, so all become NaN. Block 0 always waits, so that this kernel cannot
  // end before the one that it depends on.
  bad = __syncthreads_or(bad);
  if (bad || blockIdx.x == 0) wait_for_prior_grid();
  for (int64_t i = threadIdx.x; bad && i < plan.out.rows * plan.out.cols; i += kPieceThreads)
    plan.out(i / plan.out.cols, i % plan.out.cols) = not_a_number<T>();
}

// These kernels overlap the one before them. So that one must not itself be a programmatic dependent and, if it skips
// outliers, must have freed no workspace, which the allocator could hand out again here.
template <int N, class Op, class T, size_t kInputs>
void launch_outliers(const Op& op, const Offsets& offsets, int64_t longest, const View<T>& out,
                     const std::array<View<const T>, kInputs>& in) {
  const int64_t bands = ceil_div(out.cols, N == 1 ? kPieceThreads : kBandVectors * N);
  const int band = round_up(ceil_div(out.cols, bands), N), piece_rows = kPieceBytes / (band * sizeof(T));
  const int64_t spacing = std::min<int64_t>(piece_rows, longest),
                marks = longest < out.rows ? ceil_div(out.rows, spacing) : 0;
  const Workspace<typename Op::State> states(marks * out.cols);
  const Outliers<T, kInputs, typename Op::State> plan{
      offsets, out, in, longest, marks * bands, band, piece_rows, Divisor(bands), Divisor(spacing), states.data()};
  const int64_t blocks = std::min<int64_t>(std::max(plan.tasks, ceil_div(offsets.count(), kPieceThreads)),
                                           kPieceBlocks * current_gpu().sm_count);
  if (marks > 0) launch_dependent(outliers_kernel<false, N, Op, T, kInputs>, blocks, kPieceThreads, 0, op, plan);
  launch_dependent(outliers_kernel<true, N, Op, T, kInputs>, blocks, kPieceThreads, 0, op, plan);
}

}  // namespace loops
}  // namespace nerv
