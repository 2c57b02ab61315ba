// The GPU side of rows.h. A row is read once, into the registers of as few threads as will hold it: part of a warp, a
// block, or a cluster of blocks. A longer row takes three launches: summarize the parts, merge, and write the parts.
#pragma once

#include "loops/narrow_rows.cuh"
#include "loops/row_part.cuh"

namespace nerv {
namespace loops {

enum class RowPass { kCluster, kSummarize, kWrite };

template <class Op>
struct RowPlan {
  static constexpr bool kWrites = !std::is_void_v<WriterOf<Op>>;
  using Writer = std::conditional_t<kWrites, WriterOf<Op>, char>;

  Divisor parts;
  typename Op::State* states;
  Writer* writers;
};

// Clusters of larger blocks overlap too little on a multiprocessor, and lose to reading the row twice.
constexpr int kLargestClusterTeam = 384;

// Two inputs need twice the registers.
template <class... In>
constexpr int kTeamLimit = kLargestTeam / sizeof...(In);

// Loads a part, and calls `body(part, op.at(row))`. The op's own loads overlap the part's.
template <class Op, class Body, class First, class... In>
__device__ __forceinline__ void with_part(const Op& op, int64_t row, int64_t number, const Body& body,
                                          const View<const First>& first, const View<const In>&... in) {
  constexpr int N = kVectorWidth<First>;
  const PartPlace<N> place(first, row, number);
  const auto loaded = list(place.load(first), place.load(in)...);
  const auto context = op.at(row);
  RowPart<N, First, In...> part{place, loaded.apply([&](const auto& head, const auto&... rest) {
                                  return list(place.padded(head, static_cast<First>(+Op::kPadding)),
                                              place.padded(rest, {})...);
                                })};
  body(part, context);
}

template <class Writer, class Out, int N, class... In>
__device__ __forceinline__ void write_part(const Writer& writer, const View<Out>& out, const RowPart<N, In...>& part) {
  const PartPlace<N>& place = part.place;
  const bool aligned = place.is_aligned(out);
  NERV_UNROLL
  for (int v = 0; v < kPartVectors; ++v) {
    if (place.offset(v) >= place.end) break;
    Vector<Out, N> vector;
    vector.generate([&](int k) { return part.call(writer, v, k); });
    place.store(out, aligned, v, vector);
  }
  // By the thread that has just written the column, so that the two stores stay in order.
  with_exception(writer, place.origin, place.end, [&](int offset, auto value) {
    for (int v = 0; v < kPartVectors; ++v) {
      if (offset / N * N == place.offset(v)) out(place.row, place.origin + offset) = static_cast<Out>(value);
    }
  });
}

// A team for each row. The last block's spare teams repeat the last row, to take part in shuffles and barriers.
template <class Op, class Out, class Ins, int kThreads>
__global__ void __launch_bounds__(kThreads) whole_rows_kernel(const Op op, const View<Out> out, const Ins ins) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, rows = ins.first().rows;
  await_earlier_kernels();
  const auto body = [&](auto& part, const auto& context) {
    const auto finish = [&] { return op.finish(context, op.summarize(part), threadIdx.x == 0 && row < rows); };
    if constexpr (RowPlan<Op>::kWrites) {
      const auto writer = finish();
      __syncwarp();  // a team within a warp has passed no barrier since `op.at` read the row
      if (out && row < rows) write_part(writer, out, part);
    } else {
      finish();
    }
  };
  ins.apply([&](const auto&... in) { with_part(op, std::min(row, rows - 1), 0, body, in...); });
}

// A block for each part. The writing pass goes backwards, to start with what the L2 cache still holds.
template <class Op, class Out, class Ins, int kThreads>
__global__ void __launch_bounds__(kThreads)
    row_parts_kernel(const Op op, const RowPlan<Op> plan, const RowPass pass, const View<Out> out, const Ins ins) {
  const auto at = plan.parts.divide(pass == RowPass::kWrite ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  if (pass == RowPass::kCluster) Cluster::join();
  const auto body = [&](auto& part, const auto& context) {
    typename Op::State state{};
    if (pass != RowPass::kWrite) state = op.summarize(part);
    if (pass == RowPass::kSummarize) {
      if (threadIdx.x == 0) plan.states[blockIdx.x] = state;
    } else if constexpr (RowPlan<Op>::kWrites) {
      const auto merged = [&] {
        return Cluster::merge(state, at.remainder, plan.parts.value(), [](auto a, auto b) { return Op::merge(a, b); });
      };
      const bool leads = at.remainder == 0 && threadIdx.x == 0;
      write_part(pass == RowPass::kWrite ? plan.writers[at.quotient] : op.finish(context, merged(), leads), out, part);
    }
  };
  ins.apply([&](const auto&... in) { with_part(op, at.quotient, at.remainder, body, in...); });
}

// A block of whole warps for each row.
template <class Op>
__global__ void __launch_bounds__(kLargestTeam) finish_rows_kernel(const Op op, const RowPlan<Op> plan) {
  using State = typename Op::State;
  __shared__ State of_warps[kLargestTeam / kWarp];
  const auto merge = [](State a, State b) { return Op::merge(a, b); };
  const int64_t row = blockIdx.x, parts = plan.parts.value();
  const State* const states = plan.states + row * parts;
  State state = states[threadIdx.x < parts ? threadIdx.x : 0];
#pragma unroll 4
  for (int64_t part = threadIdx.x + blockDim.x; part < parts; part += blockDim.x) state = merge(state, states[part]);
  state = merge_first_lanes(state, std::min<int64_t>(parts - threadIdx.x / kWarp * kWarp, kWarp), merge);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = state;
  __syncthreads();
  const unsigned warps = blockDim.x / kWarp;
  if (threadIdx.x < kWarp) state = merge_first_lanes(of_warps[threadIdx.x < warps ? threadIdx.x : 0], warps, merge);
  if (threadIdx.x != 0) return;
  if constexpr (RowPlan<Op>::kWrites) {
    plan.writers[row] = op.finish(op.at(row), state, true);
  } else {
    op.finish(op.at(row), state, true);
  }
}

}  // namespace loops

template <class Op, class Out, class First, class... In>
void rewrite_rows(const Op& op, const View<Out>& out, const View<const First>& first, const View<const In>&... in) {
  using namespace loops;
  using Ins = List<View<const First>, View<const In>...>;
  constexpr int N = kVectorWidth<First>, kLimit = kTeamLimit<First, In...>;
  if (launch_narrow_rows(op, out, first, in...)) return;
  const Ins ins = list(first, in...);
  const int64_t rows = first.rows, span = first.cols + (has_aligned_rows<N>(first) ? 0 : N - 1);
  const int64_t threads = std::max<int64_t>(1, ceil_div(span, N * kPartVectors));
  const auto team_for = [&](int64_t parts) {
    const int64_t share = ceil_div(threads, parts);
    return static_cast<int>(share <= kWarp ? next_power_of_two(share) : round_up(share, kWarp));
  };

  // A block that fills its multiprocessor leaves it idle between phases, so that is kept for when it saves the most.
  const bool crowded = rows > current_gpu().multiprocessors && (!out || current_gpu().architecture >= 90);
  if (rows == 0 || threads <= (crowded ? kLimit / 2 : kLimit)) {
    const dim3 block(team_for(1), std::max(1, kBlock / 2 / team_for(1)));
    return launch_early(whole_rows_kernel<Op, Out, Ins, kLimit>, ceil_div(rows, block.y), block, op, out, ins);
  }

  const auto kernel = row_parts_kernel<Op, Out, Ins, kLimit>;
  if (out && current_gpu().architecture >= 90 && threads <= kLargestCluster * std::min(kLargestClusterTeam, kLimit)) {
    const int parts = std::min(next_power_of_two(ceil_div(threads, kBlock)), kLargestCluster);
    const RowPlan<Op> plan{Divisor(parts), nullptr, nullptr};
    return launch_clusters(kernel, rows, parts, team_for(parts), op, plan, RowPass::kCluster, out, ins);
  }

  const int64_t parts = ceil_div(threads, kBlock);
  const Workspace<typename Op::State> states(rows * parts);
  const Workspace<typename RowPlan<Op>::Writer> writers(RowPlan<Op>::kWrites ? rows : 0);
  const RowPlan<Op> plan{Divisor(parts), states.data(), writers.data()};
  launch(kernel, rows * parts, team_for(parts), 0, op, plan, RowPass::kSummarize, out, ins);
  launch(finish_rows_kernel<Op>, rows, std::min<int64_t>(round_up(parts, kWarp), kLargestTeam), 0, op, plan);
  if (out) launch(kernel, rows * parts, team_for(parts), 0, op, plan, RowPass::kWrite, out, ins);
}

}  // namespace nerv
