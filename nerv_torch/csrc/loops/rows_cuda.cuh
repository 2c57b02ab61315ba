// The GPU side of rows.h. A row is read once, into the shared memory of a team of threads: part of a warp, a block, or
// a cluster of blocks. A longer row takes three launches: summarize the parts, merge, and write the parts.
#pragma once

#include "loops/narrow_rows.cuh"
#include "loops/row_part.cuh"

namespace nerv {
namespace loops {

constexpr int kLeastBlockBytes = 5 << 10;  // smaller blocks would be needed faster than they can be started

enum class RowPass { kCluster, kSummarize, kWrite };

template <class Op>
struct RowPlan {
  static constexpr bool kWrites = !std::is_void_v<WriterOf<Op>>;
  using Writer = std::conditional_t<kWrites, WriterOf<Op>, char>;

  Divisor parts;
  int length, room;  // of a part, in vectors
  typename Op::State* states;
  Writer* writers;
};

// Loads a part into `room` vectors, and calls `body(part, op.at(row))`. The op's own loads overlap the part's.
template <class Op, int N, class Body, class First, class... In>
__device__ __forceinline__ void with_part(const Op& op, const PartPlace<N>& place, int room, const Body& body,
                                          const View<const First>& first, const View<const In>&... in) {
  int used = 0;
  const auto hold = [&](const auto& m, auto padding) {
    auto* const rooms = reinterpret_cast<Vector<decltype(padding), N>*>(staging_area() + used);
    used += blockDim.y * room * sizeof *rooms;
    return place.hold(m, rooms + threadIdx.y * room, padding);
  };
  RowPart<N, First, In...> part{place, {{hold(first, static_cast<First>(+Op::kPadding))}, {hold(in, In{})}...}};
  const auto context = op.at(place.row);
  cp_async_wait_all();
  Team::synchronize();
  body(part, context);
}

// A team for each row. The last block's spare teams hold nothing, and only take part in shuffles and barriers.
template <class Op, class Out, class Ins>
__global__ void __launch_bounds__(kLargestTeam)
    whole_rows_kernel(const Op op, const int room, const View<Out> out, const Ins ins) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, rows = ins.first().rows;
  PartPlace<kVectorWidth<Out>> place(ins.first(), std::min(row, rows - 1), 0, 1, room);
  if (row >= rows) place.begin = place.body = place.end = 0;
  wait_for_prior_grid();
  const auto body = [&](auto& part, const auto& context) {
    const auto finish = [&] { return op.finish(context, op.summarize(part), threadIdx.x == 0 && row < rows); };
    if constexpr (RowPlan<Op>::kWrites) {
      const auto writer = finish();
      if (out) write_part(writer, out, part);
    } else {
      finish();
    }
  };
  ins.apply([&](const auto&... in) { with_part(op, place, room, body, in...); });
}

// A block for each part. The writing pass goes backwards, to start with what the L2 cache still holds.
template <class Op, class Out, class Ins>
__global__ void __launch_bounds__(kLargestTeam)
    row_parts_kernel(const Op op, const RowPlan<Op> plan, const RowPass pass, const View<Out> out, const Ins ins) {
  const auto at = plan.parts.divide(pass == RowPass::kWrite ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const PartPlace<kVectorWidth<Out>> place(ins.first(), at.quotient, at.remainder, plan.parts.value(), plan.length);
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
  ins.apply([&](const auto&... in) { with_part(op, place, plan.room, body, in...); });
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
  constexpr int N = kVectorWidth<First>, kVectorBytes = N * (sizeof(First) + ... + sizeof(In));
  if (first.rows == 0 || launch_narrow_rows(op, out, first, in...)) return;
  const Gpu& gpu = current_gpu();
  const Ins ins = list(first, in...);
  const int64_t rows = first.rows, vectors = std::max<int64_t>(first.cols / N, 1), bytes = vectors * kVectorBytes;

  // The vectors of a thread, which are fewer where that helps to fill the GPU.
  const int64_t depth =
      std::clamp<int64_t>(rows * vectors / (gpu.sm_count * kLargestTeam), 2, kHeldBytesPerThread / kVectorBytes);
  const auto warps_for = [&](int64_t length) {
    return static_cast<int>(std::min<int64_t>(round_up(ceil_div(length, depth), kWarp), kLargestTeam));
  };

  // A block that has its SM to itself leaves it idle between phases. Only a second read would be worse.
  if (bytes <= most_shared_bytes() * (gpu.has_clusters || !out ? 1. / 3 : 0.9)) {
    const int threads = static_cast<int>(ceil_div(vectors, depth));
    const bool has_edges = first.cols % N != 0 || !has_aligned_rows<N>(first);
    const int fewest = has_edges ? 2 * N : std::min(next_power_of_two(vectors / 4), 8);  // 8 fill a cache line
    const int team = threads > kWarp ? warps_for(vectors) : std::max(next_power_of_two(threads), fewest);
    const int room = room_for(vectors, team), enough = next_power_of_two(ceil_div(kLeastBlockBytes, bytes));
    const dim3 block(team, std::max({std::min(enough, kBlock / 2 / team), kWarp / team, 1}));
    return launch_dependent(whole_rows_kernel<Op, Out, Ins>, ceil_div(rows, block.y), block,
                            block.y * room * kVectorBytes, op, room, out, ins);
  }

  const bool clustered = out && gpu.has_clusters && bytes <= kLargestCluster * (most_shared_bytes() / 2);
  const int64_t parts = clustered
                            ? std::min(next_power_of_two(ceil_div(bytes, most_shared_bytes() / 3)), kLargestCluster)
                            : ceil_div(vectors, kBlock / 2 * depth);
  const int length = static_cast<int>(ceil_div(vectors, parts));
  const int team = warps_for(length), room = room_for(length, team);
  const size_t room_bytes = room * kVectorBytes;
  const auto kernel = row_parts_kernel<Op, Out, Ins>;
  if (clustered) {
    const RowPlan<Op> plan{Divisor(parts), length, room, nullptr, nullptr};
    return Launch(grid_of(rows * parts), team, room_bytes)
        .in_clusters(parts)
        .run(kernel, op, plan, RowPass::kCluster, out, ins);
  }

  const Workspace<typename Op::State> states(rows * parts);
  const Workspace<typename RowPlan<Op>::Writer> writers(RowPlan<Op>::kWrites ? rows : 0);
  const RowPlan<Op> plan{Divisor(parts), length, room, states.data(), writers.data()};
  launch(kernel, rows * parts, team, room_bytes, op, plan, RowPass::kSummarize, out, ins);
  launch(finish_rows_kernel<Op>, rows, std::min<int64_t>(round_up(parts, kWarp), kLargestTeam), 0, op, plan);
  if (out) launch(kernel, rows * parts, team, room_bytes, op, plan, RowPass::kWrite, out, ins);
}

}  // namespace nerv
