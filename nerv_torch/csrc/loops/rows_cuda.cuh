// The GPU side of rows.h. A team of 1 to 1,024 threads, as few as will do, holds one part of a row in registers: four
// 16-byte vectors a thread, all in flight at once. The vectors are aligned in memory and not in the row, so the first
// and last may stick out of it; what sticks out is replaced by padding, and is not stored.
//
// A row of several parts takes three launches: summarize the parts, merge and finish, write the parts.
#pragma once

#include "loops/vector.cuh"

namespace nerv {
namespace loops {

constexpr int kPartVectors = 4, kLargestTeam = 1024;

// Merges over each aligned group of `lanes` lanes. All of them get the result.
template <class S, class Merge>
__device__ __forceinline__ S merge_lanes(S value, int lanes, const Merge& merge) {
  NERV_UNROLL
  for (int step = kWarp / 2; step > 0; step /= 2) {
    if (step < lanes) value = merge(value, exchange(value, step));
  }
  return value;
}

// The threads of one threadIdx.y. There is a power of two of them up to a warp, and whole warps beyond.
class Team {
 public:
  template <class R, class Merge>
  __device__ __forceinline__ R reduce(R value, R identity, const Merge& merge) {
    value = merge_lanes(value, blockDim.x, merge);
    if (blockDim.x <= kWarp) return value;
    const int warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
    R* const posted = reinterpret_cast<R*>(board(turn_ ^= 1)) + threadIdx.y * warps;
    if (lane == 0) posted[threadIdx.x / kWarp] = value;
    __syncthreads();
    return merge_lanes(lane < warps ? posted[lane] : identity, kWarp, merge);
  }

 private:
  // With two boards used in turn, one barrier a reduction is enough.
  static __device__ __forceinline__ void* board(int turn) {
    __shared__ double boards[2][kLargestTeam / kWarp];
    return boards[turn];
  }

  int turn_ = 0;
};

// Where a team's part lies. Offsets count from the column `origin`, and those in [begin, end) are in the row.
template <int N>
struct PartPlace {
  int64_t row, origin;
  int begin, end;

  __device__ __forceinline__ int offset(int v) const { return (v * blockDim.x + threadIdx.x) * N; }
  __device__ __forceinline__ bool holds(int offset) const { return begin <= offset && offset < end; }
  __device__ __forceinline__ bool holds_vector(int offset) const { return begin <= offset && offset + N <= end; }

  template <class T>
  __device__ __forceinline__ auto load(const View<T>& m, std::remove_const_t<T> padding) const {
    std::array<VectorOf<T, N>, kPartVectors> vectors{};
    const T* const base = &m(row, origin);
    // A vector that sticks out of its row is still read whole, unless it sticks out of the matrix.
    const bool aligned = m.col_stride == 1 && VectorOf<T, N>::fits(base);
    const int lowest = base < m.data ? N : 0;
    const int highest =
        aligned ? static_cast<int>(std::min<int64_t>(&m(m.rows - 1, m.cols) - base, INT32_MAX)) - N : -1;
    NERV_UNROLL
    for (int v = 0; v < kPartVectors; ++v) {
      const int at = offset(v);
      if (at >= end) continue;
      if (lowest <= at && at <= highest) {
        vectors[v].load(base + at);
      } else {
        vectors[v].generate([&](int k) { return holds(at + k) ? base[(at + k) * m.col_stride] : padding; });
      }
    }
    return vectors;
  }

  template <class T>
  __device__ __forceinline__ auto padded(std::array<Vector<T, N>, kPartVectors> vectors, T padding) const {
    NERV_UNROLL
    for (int v = 0; v < kPartVectors; ++v) {
      const Vector<T, N> whole = vectors[v];
      if (holds_vector(offset(v))) continue;
      vectors[v].generate([&](int k) { return holds(offset(v) + k) ? whole.element(k) : padding; });
    }
    return vectors;
  }

  template <class T>
  __device__ __forceinline__ void store(const View<T>& m, int v, const Vector<T, N>& vector) const {
    const int at = offset(v);
    T* const to = &m(row, origin + at);
    if (holds_vector(at) && m.col_stride == 1 && Vector<T, N>::fits(to)) return vector.store(to);
    NERV_UNROLL
    for (int k = 0; k < N; ++k) {
      if (holds(at + k)) to[k * m.col_stride] = vector.element(k);
    }
  }
};

template <int N, class... T>
struct RowPart {
  PartPlace<N> place;
  List<std::array<Vector<T, N>, kPartVectors>...> inputs;
  Team team;

  template <class F>
  __device__ __forceinline__ auto call(const F& f, int v, int k) const {
    return inputs.apply([&](const auto&... vectors) { return f(vectors[v][k]...); });
  }

  template <class F, class R = std::invoke_result_t<F, Value<T>...>>
  __device__ __forceinline__ R sum(const F& f) {
    return fold(R{0}, [&](int v, int k) { return call(f, v, k); }, [](R a, R b) { return a + b; });
  }

  template <class F, class R = std::invoke_result_t<F, Value<T>...>>
  __device__ __forceinline__ R max(const F& f) {
    return fold(-kInfinity<R>, [&](int v, int k) { return call(f, v, k); }, [](R a, R b) { return max_or_nan(a, b); });
  }

  // A hit in the padding before the row stands for the row's first column.
  template <class F>
  __device__ __forceinline__ int64_t first(const F& f) {
    int hit = -1;
    NERV_UNROLL
    for (int i = kPartVectors * N - 1; i >= 0; --i) hit = call(f, i / N, i % N) ? i : hit;
    const int own = hit < 0 ? INT32_MAX : place.offset(hit / N) + hit % N;
    return place.origin +
           std::max(place.begin, team.reduce(own, INT32_MAX, [](int a, int b) { return a < b ? a : b; }));
  }

 private:
  template <class R, class Term, class Merge>
  __device__ __forceinline__ R fold(R identity, const Term& term, const Merge& merge) {
    R total = term(0, 0);
    NERV_UNROLL
    for (int i = 1; i < kPartVectors * N; ++i) total = merge(total, term(i / N, i % N));
    return team.reduce(total, identity, merge);
  }
};

enum class RowPass { kAll, kSummarize, kWrite };

template <class Op>
struct RowPlan {
  using Writer = std::conditional_t<std::is_void_v<WriterOf<Op>>, char, WriterOf<Op>>;

  int64_t rows;
  Divisor parts;
  typename Op::State* states;
  Writer* writers;
};

template <class Op, class Out, class First, class... In>
__global__ void __launch_bounds__(kLargestTeam)
    rows_kernel(const Op op, const RowPlan<Op> plan, const RowPass pass, const View<Out> out,
                const View<const First> first, View<const In>... in) {
  constexpr int N = kVectorWidth<First>;
  // The writing pass goes backwards, to start with what the L2 cache still holds. Spare teams repeat the last job.
  const int64_t jobs = plan.rows * plan.parts.value(), team = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool spare = team >= jobs;
  const int64_t job = spare ? jobs - 1 : pass == RowPass::kWrite ? jobs - 1 - team : team;
  const auto at = plan.parts.divide(job);

  const int length = blockDim.x * kPartVectors * N;
  const int misalignment = first ? reinterpret_cast<uintptr_t>(first.row(at.quotient)) / sizeof(First) % N : 0;
  const int64_t origin = at.remainder * length - misalignment;
  const PartPlace<N> place{at.quotient, origin, at.remainder == 0 ? misalignment : 0,
                           static_cast<int>(std::min<int64_t>(first.cols - origin, length))};
  const First padding = static_cast<First>(+Op::kPadding);
  const auto loaded = list(place.load(first, padding), place.load(in, In{})...);
  const auto row = op.at(place.row);
  RowPart<N, First, In...> part{place, loaded.apply([&](const auto& head, const auto&... rest) {
                                  return list(place.padded(head, padding), place.padded(rest, {})...);
                                })};

  typename RowPlan<Op>::Writer writer;
  if (pass == RowPass::kWrite) {
    writer = plan.writers[place.row];
  } else {
    const typename Op::State state = op.summarize(part);
    const bool leads = threadIdx.x == 0 && !spare;
    if (pass == RowPass::kSummarize) {
      if (leads) plan.states[job] = state;
      return;
    }
    if constexpr (std::is_void_v<WriterOf<Op>>) {
      op.finish(row, state, leads);
    } else {
      writer = op.finish(row, state, leads);
    }
  }

  if constexpr (!std::is_void_v<WriterOf<Op>>) {
    __syncwarp();  // a team within a warp has passed no barrier since `op.at` read the row
    if (!out || spare) return;
    NERV_UNROLL
    for (int v = 0; v < kPartVectors; ++v) {
      if (place.offset(v) >= place.end) break;
      Vector<Out, N> vector;
      vector.generate([&](int k) {
        return part.call([&](auto... values) { return writer(Column{origin, place.offset(v) + k}, values...); }, v, k);
      });
      place.store(out, v, vector);
    }
  }
}

// A warp for each row.
template <class Op>
__global__ void __launch_bounds__(kBlock) finish_rows_kernel(const Op op, const RowPlan<Op> plan) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, parts = plan.parts.value();
  if (row >= plan.rows) return;
  const typename Op::State* const states = plan.states + row * parts;
  typename Op::State state = states[threadIdx.x < parts ? threadIdx.x : 0];
#pragma unroll 4
  for (int64_t part = threadIdx.x + kWarp; part < parts; part += kWarp) state = Op::merge(state, states[part]);
  for (int step = 1; step < kWarp; step *= 2) {
    const typename Op::State other = exchange(state, step);
    if ((threadIdx.x | step) < parts) state = Op::merge(state, other);
  }
  if (threadIdx.x != 0) return;
  if constexpr (std::is_void_v<WriterOf<Op>>) {
    op.finish(op.at(row), state, true);
  } else {
    plan.writers[row] = op.finish(op.at(row), state, true);
  }
}

}  // namespace loops

template <class Op, class Out, class First, class... In>
void rewrite_rows(const Op& op, const View<Out>& out, const View<const First>& first, const View<const In>&... in) {
  using namespace loops;
  constexpr int N = kVectorWidth<First>;
  const int64_t span = first.cols + (has_aligned_rows<N>(first) ? 0 : N - 1);
  const int64_t threads = std::max<int64_t>(1, ceil_div(span, N * kPartVectors));
  // A large team leaves its multiprocessor idle between phases. It pays only by saving a second read, or a launch.
  const bool whole = threads <= (out || first.rows < current_gpu().multiprocessors ? kLargestTeam : 2 * kBlock);
  const int64_t parts = whole ? 1 : ceil_div(threads, kBlock);
  const int share = static_cast<int>(ceil_div(threads, parts));
  const int team = share <= kWarp ? next_power_of_two(share) : round_up(share, kWarp);
  const dim3 block(team, std::max(1, kBlock / team));

  const Workspace<typename Op::State> states(whole ? 0 : first.rows * parts);
  const Workspace<typename RowPlan<Op>::Writer> writers(whole ? 0 : first.rows);
  const RowPlan<Op> plan{first.rows, Divisor(parts), states.data(), writers.data()};
  const auto run = [&](RowPass pass) {
    launch(rows_kernel<Op, Out, First, In...>, ceil_div(first.rows * parts, block.y), block, 0, op, plan, pass, out,
           first, in...);
  };
  if (whole) return run(RowPass::kAll);
  run(RowPass::kSummarize);
  launch(finish_rows_kernel<Op>, ceil_div(first.rows, kBlock / kWarp), dim3(kWarp, kBlock / kWarp), 0, op, plan);
  if (out) run(RowPass::kWrite);
}

}  // namespace nerv
