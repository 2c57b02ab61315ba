// Short rows of odd width, for rows.h. In registers they would be mostly padding, and would end in partial sectors,
// which are slow to write. So a block copies some rows to shared memory as one flat array of aligned vectors, a thread
// or a few work through each row there, and the block copies the result back in the same way.
#pragma once

#include "loops/team.cuh"

namespace nerv {
namespace loops {

constexpr int kStagedPerThread = 40, kStagedBytes = 44 << 10;

template <class... T>
struct StagedRow {
  int cols;
  List<T*...> inputs;
  Team team;

  // Calls `body(col, values...)` for this thread's columns, in rising order.
  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
#pragma unroll 4
    for (int col = threadIdx.x; col < cols; col += blockDim.x) {
      inputs.apply([&](const auto*... in) { body(col, value_of(in[col])...); });
    }
  }

  template <class F>
  __device__ __forceinline__ auto sum(const F& f) {
    std::invoke_result_t<F, Value<T>...> total = 0;
    each([&](int, auto... values) { total += f(values...); });
    return team.within_warp(total, [](auto a, auto b) { return a + b; });
  }

  __device__ __forceinline__ auto maximum(bool locate) {
    using A = decltype(value_of(*inputs.first()));
    A own = -kInfinity<A>;
    int own_col = threadIdx.x;
    if (locate) {
      each([&](int col, A x, auto...) {
        if (!(x <= own) & (own == own)) own = x, own_col = col;
      });
    } else {
      each([&](int, A x, auto...) { own = max_or_nan(own, x); });
    }
    Maximum<A> top{team.within_warp(own, Largest{}), 0};
    if (locate) top.col = team.within_warp(top.is(own) ? own_col : INT32_MAX, Least{});
    return top;
  }
};

// Starts a copy by the whole block, from 16-byte aligned global memory to shared. `finish_staging` waits for it.
template <class T>
__device__ __forceinline__ T* stage(const T* from, int count, T* to) {
  constexpr int N = kVectorWidth<T>;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, whole = count & -N;
#pragma unroll 2
  for (int i = thread * N; i < whole; i += blockDim.x * blockDim.y * N) {
#if __CUDA_ARCH__ >= 800
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to + i));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from + i) : "memory");
#else
    *reinterpret_cast<Pack<T, N>*>(to + i) = *reinterpret_cast<const Pack<T, N>*>(from + i);
#endif
  }
  if (whole + thread < count) to[whole + thread] = from[whole + thread];
  return to;
}

__device__ __forceinline__ void finish_staging() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

template <class T>
__device__ __forceinline__ void unstage(const T* from, int count, T* to) {
  constexpr int N = kVectorWidth<T>;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, whole = count & -N;
  __syncthreads();
#pragma unroll 2
  for (int i = thread * N; i < whole; i += blockDim.x * blockDim.y * N) {
    Vector<T, N> vector;
    vector.load(from + i);
    vector.store(to + i);
  }
  if (whole + thread < count) to[whole + thread] = from[whole + thread];
}

// The result replaces the first input in shared memory. Spare teams have no columns, and only take part in shuffles.
template <class Op, class First, class Ins>
__global__ void __launch_bounds__(kBlock)
    narrow_rows_kernel(const Op op, int64_t all_rows, int cols, First* out, const Ins ins) {
  extern __shared__ __align__(16) unsigned char shared[];
  const int64_t first_row = int64_t{blockIdx.x} * blockDim.y;
  const int rows = static_cast<int>(std::min<int64_t>(all_rows - first_row, blockDim.y));
  const bool live = threadIdx.y < rows;

  int used = 0;
  const auto staged = [&](const auto* in) {
    auto* const tile = reinterpret_cast<std::decay_t<decltype(*in)>*>(shared + used);
    used += blockDim.y * cols * sizeof *in;
    return stage(in + first_row * cols, rows * cols, tile) + threadIdx.y * cols;
  };
  auto row = ins.apply(
      [&](const auto*... in) { return StagedRow<std::decay_t<decltype(*in)>...>{live ? cols : 0, {{staged(in)}...}}; });
  const auto context = op.at(first_row + (live ? threadIdx.y : 0));
  finish_staging();

  const auto finish = [&] { return op.finish(context, op.summarize(row), live && threadIdx.x == 0); };
  if constexpr (std::is_void_v<WriterOf<Op>>) {
    finish();
  } else {
    const auto writer = finish();
    if (!out) return;
    First* const results = row.inputs.first();
    row.each([&](int col, auto... values) { results[col] = static_cast<First>(writer(values...)); });
    with_exception(writer, 0, row.cols, [&](int col, auto value) {
      if ((col & (blockDim.x - 1)) == threadIdx.x) results[col] = static_cast<First>(value);
    });
    unstage(reinterpret_cast<const First*>(shared), rows * cols, out + first_row * cols);
  }
}

// Returns false, having launched nothing, if the matrices do not suit this kernel.
template <class Op, class First, class... In>
bool launch_narrow_rows(const Op& op, const View<First>& out, const View<const First>& first,
                        const View<const In>&... in) {
  constexpr int N = kVectorWidth<First>;
  const auto is_flat = [](const auto& m) { return is_dense(m) && reinterpret_cast<uintptr_t>(m.data) % 16 == 0; };
  if (first.cols % N == 0 || first.cols > kWarp * kStagedPerThread) return false;
  if (!((!out || is_flat(out)) && is_flat(first) && (is_flat(in) && ...))) return false;
  const int cols = static_cast<int>(first.cols), team = next_power_of_two(ceil_div(cols, kStagedPerThread));
  const dim3 block(team, std::max(kBlock / 2 / team, N));
  const size_t bytes = block.y * cols * (sizeof(First) + ... + sizeof(In));
  if (bytes > kStagedBytes) return false;
  using Ins = List<const First*, const In*...>;
  launch(narrow_rows_kernel<Op, First, Ins>, ceil_div(first.rows, block.y), block, bytes, op, first.rows, cols,
         out.data, list(first.data, in.data...));
  return true;
}

}  // namespace loops
}  // namespace nerv
