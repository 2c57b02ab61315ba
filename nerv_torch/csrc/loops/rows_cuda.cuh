// The GPU side of rows.h. A row is read once, into the shared memory of a group of threads: part of a warp, a block, or
// a thread block cluster. A longer row takes three launches: reduce its parts, merge their states, and write the parts.
#pragma once

#include "loops/narrow_rows.cuh"
#include "loops/row_part.cuh"

namespace nerv {
namespace loops {

constexpr int kMinBlockBytes = 5 << 10;  // smaller blocks would end faster than the GPU can schedule new ones

enum class RowPass { kCluster, kSummarize, kWrite };

template <class Op>
struct RowPlan {
  static constexpr bool kWrites = !std::is_void_v<WriterOf<Op>>;
  using Writer = std::conditional_t<kWrites, WriterOf<Op>, char>;

  Divisor parts;
  int length, capacity;  // of a part, in vectors
  typename Op::State* states;
  Writer* writers;
};

// Copies a part into a buffer of `capacity` vectors, and calls `body(part, op.at(row))`. The op's own loads overlap the
// copy.
template <class Op, int N, class Body, class First, class... In>
__device__ __forceinline__ void with_part(const Op& op, const PartLayout<N>& layout, int capacity, const Body& body,
                                          const View<const First>& first, const View<const In>&... in) {
  int used = 0;
  const auto to_shared = [&](const auto& m, auto padding) {
    auto* const buffers = reinterpret_cast<Vector<decltype(padding), N>*>(dynamic_shared() + used);
    used += blockDim.y * capacity * sizeof *buffers;
    return layout.to_shared(m, buffers + threadIdx.y * capacity, padding);
  };
  RowPart<N, First, In...> part{layout,
                                {{to_shared(first, static_cast<First>(+Op::kPadding))}, {to_shared(in, In{})}...}};
  const auto context = op.at(layout.row);
  cp_async_wait_all();
  ThreadGroup::synchronize();
  body(part, context);
}

// The threads of one threadIdx.y take a row. Those past the last row load nothing, and only join shuffles and barriers.
template <class Op, class Out, class Ins>
__global__ void __launch_bounds__(kMaxBlockThreads)
    whole_rows_kernel(const Op op, const int capacity, const View<Out> out, const Ins ins) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, rows = ins.first().rows;
  PartLayout<kVectorWidth<Out>> layout(ins.first(), std::min(row, rows - 1), 0, 1, capacity);
  if (row >= rows) layout.begin = layout.body = layout.end = 0;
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
  ins.apply([&](const auto&... in) { with_part(op, layout, capacity, body, in...); });
}

// A block for each part. The writing pass goes backwards, to start with what the L2 cache still holds.
template <class Op, class Out, class Ins>
__global__ void __launch_bounds__(kMaxBlockThreads)
    row_parts_kernel(const Op op, const RowPlan<Op> plan, const RowPass pass, const View<Out> out, const Ins ins) {
  const auto at = plan.parts.divide(pass == RowPass::kWrite ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const PartLayout<kVectorWidth<Out>> layout(ins.first(), at.quotient, at.remainder, plan.parts.value(), plan.length);
  if (pass == RowPass::kCluster) prepare_cluster_all_gather();
  const auto body = [&](auto& part, const auto& context) {
    typename Op::State state{};
    if (pass != RowPass::kWrite) state = op.summarize(part);
    if (pass == RowPass::kSummarize) {
      if (threadIdx.x == 0) plan.states[blockIdx.x] = state;
    } else if constexpr (RowPlan<Op>::kWrites) {
      const auto merged = [&] {
        return cluster_reduce(state, at.remainder, plan.parts.value(), [](auto a, auto b) { return Op::merge(a, b); });
      };
      const bool leads = at.remainder == 0 && threadIdx.x == 0;
      write_part(pass == RowPass::kWrite ? plan.writers[at.quotient] : op.finish(context, merged(), leads), out, part);
    }
  };
  ins.apply([&](const auto&... in) { with_part(op, layout, plan.capacity, body, in...); });
}

// A block of whole warps for each row.
template <class Op>
__global__ void __launch_bounds__(kMaxBlockThreads) finish_rows_kernel(const Op op, const RowPlan<Op> plan) {
  using State = typename Op::State;
  __shared__ State warp_results[kMaxBlockThreads / kWarp];
  const auto merge = [](State a, State b) { return Op::merge(a, b); };
  const int64_t row = blockIdx.x, parts = plan.parts.value();
  const State* const states = plan.states + row * parts;
  State state = states[threadIdx.x < parts ? threadIdx.x : 0];
#pragma unroll 4
  for (int64_t part = threadIdx.x + blockDim.x; part < parts; part += blockDim.x) state = merge(state, states[part]);
  state = merge_first_lanes(state, std::min<int64_t>(parts - threadIdx.x / kWarp * kWarp, kWarp), merge);
  if (threadIdx.x % kWarp == 0) warp_results[threadIdx.x / kWarp] = state;
  __syncthreads();
  const unsigned warps = blockDim.x / kWarp;
  if (threadIdx.x < kWarp) state = merge_first_lanes(warp_results[threadIdx.x < warps ? threadIdx.x : 0], warps, merge);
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

  // Fewer vectors for each thread, if that helps to fill the GPU.
  const int64_t vectors_per_thread =
      std::clamp<int64_t>(rows * vectors / (gpu.sm_count * kMaxBlockThreads), 2, kSharedBytesPerThread / kVectorBytes);
  const auto threads_for = [&](int64_t length) {
    return static_cast<int>(std::min<int64_t>(round_up(ceil_div(length, vectors_per_thread), kWarp), kMaxBlockThreads));
  };

  // Three blocks should fit an SM, since a lone block leaves it idle at each barrier. Without clusters, a row that is
  // rewritten may take nearly all the shared memory, because the alternative is to read it twice.
  if (bytes <= most_shared_bytes() * (gpu.has_clusters || !out ? 1. / 3 : 0.9)) {
    const int threads = static_cast<int>(ceil_div(vectors, vectors_per_thread));
    const bool has_edges = first.cols % N != 0 || !has_aligned_rows<N>(first);
    const int fewest = has_edges ? 2 * N : std::min(next_power_of_two(vectors / 4), 8);  // 8 fill a cache line
    const int threads_per_row = threads > kWarp ? threads_for(vectors) : std::max(next_power_of_two(threads), fewest);
    const int capacity = buffer_vectors(vectors, threads_per_row),
              enough = next_power_of_two(ceil_div(kMinBlockBytes, bytes));
    const dim3 block(threads_per_row,
                     std::max({std::min(enough, kBlock / 2 / threads_per_row), kWarp / threads_per_row, 1}));
    return launch_dependent(whole_rows_kernel<Op, Out, Ins>, ceil_div(rows, block.y), block,
                            block.y * capacity * kVectorBytes, op, capacity, out, ins);
  }

  const bool clustered = out && gpu.has_clusters && bytes <= kMaxClusterSize * (most_shared_bytes() / 2);
  const int64_t parts = clustered
                            ? std::min(next_power_of_two(ceil_div(bytes, most_shared_bytes() / 3)), kMaxClusterSize)
                            : ceil_div(vectors, kBlock / 2 * vectors_per_thread);
  const int length = static_cast<int>(ceil_div(vectors, parts));
  const int threads_per_row = threads_for(length), capacity = buffer_vectors(length, threads_per_row);
  const size_t shared_bytes = capacity * kVectorBytes;
  const auto kernel = row_parts_kernel<Op, Out, Ins>;
  if (clustered) {
    const RowPlan<Op> plan{Divisor(parts), length, capacity, nullptr, nullptr};
    return Launch(grid_of(rows * parts), threads_per_row, shared_bytes)
        .in_clusters(parts)
        .run(kernel, op, plan, RowPass::kCluster, out, ins);
  }

  const Workspace<typename Op::State> states(rows * parts);
  const Workspace<typename RowPlan<Op>::Writer> writers(RowPlan<Op>::kWrites ? rows : 0);
  const RowPlan<Op> plan{Divisor(parts), length, capacity, states.data(), writers.data()};
  launch(kernel, rows * parts, threads_per_row, shared_bytes, op, plan, RowPass::kSummarize, out, ins);
  launch(finish_rows_kernel<Op>, rows, std::min<int64_t>(round_up(parts, kWarp), kMaxBlockThreads), 0, op, plan);
  if (out) launch(kernel, rows * parts, threads_per_row, shared_bytes, op, plan, RowPass::kWrite, out, ins);
}

}  // namespace nerv
