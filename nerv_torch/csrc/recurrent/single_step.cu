// One step of inference on a few streams. The host's time is nearly all of it, so one launch does everything: both
// GEMMs and the cell, for both directions, straight from the caller's tensors. A projection takes a second launch.
//
// A block has 16 units of 16 streams. Its warps split K, and then each thread runs one cell.
#include "arch/mma.cuh"
#include "arch/warps.cuh"
#include "loops/launch.cuh"
#include "recurrent/single_step.h"

namespace nerv::recurrent {
namespace {

constexpr int kUnits = 16, kStreams = 16, kWarps = 8, kThreads = kWarps * kWarp;
// Past these, cuBLAS's GEMMs save more time than its calls cost.
constexpr int kMostStreams = 64, kMostColumns = 2048;

// Contiguous rows of T or, under autocast, of float32. An absent one reads as zeros and drops what is written.
template <class T>
struct Matrix {
  void* data = nullptr;
  int64_t stride;
  int cols;
  bool is_float32, aligned;

  Matrix() = default;
  Matrix(const Grid& grid)
      : data(grid.data),
        stride(grid.stride[1]),
        cols(grid.size[2]),
        is_float32(grid.dtype == Dtype::kFloat32),
        aligned((reinterpret_cast<uintptr_t>(data) | stride * size_of(grid.dtype)) % 16 == 0) {}

  __device__ float get(int row, int col) const {
    return !data ? 0 : is_float32 ? *at<float>(row, col) : static_cast<float>(*at<T>(row, col));
  }

  __device__ void set(int row, int col, float value) const {
    if (data && is_float32) *at<float>(row, col) = value;
    if (data && !is_float32) *at<T>(row, col) = value;
  }

  // 16 bytes of tensor core operand from each `row(i)`, starting at `col`. Past the last column they are zero.
  template <int kCount, class Row>
  __device__ __forceinline__ void load(uint4 (&words)[kCount], Row row, int col) const {
    sizeof(T) == 4 || is_float32 ? load_as<float>(words, row, col) : load_as<T>(words, row, col);
  }

 private:
  template <class U>
  __device__ U* at(int row, int col) const {
    return static_cast<U*>(data) + (row * stride + col);
  }

  template <class U, int kCount, class Row>
  __device__ __forceinline__ void load_as(uint4 (&words)[kCount], Row row, int col) const {
    constexpr int N = 16 / sizeof(T);
    Pack<U, N> values[kCount];
    if (aligned && col + N <= cols) {
      NERV_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = *reinterpret_cast<const Pack<U, N>*>(at<U>(row(i), col));
    } else {
      NERV_UNROLL
      for (int n = 0; n < kCount * N; ++n)
        values[n / N].at[n % N] = col + n % N < cols ? *at<U>(row(n / N), col + n % N) : U(0);
    }
    NERV_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if constexpr (sizeof(U) == 2) {
        words[i] = nerv::bit_cast<uint4>(values[i]);
      } else {
        decltype(to_operand<T>(0, 0)) pairs[N / 2];
        NERV_UNROLL
        for (int j = 0; j < N; j += 2) pairs[j / 2] = to_operand<T>(values[i].at[j], values[i].at[j + 1]);
        words[i] = nerv::bit_cast<uint4>(pairs);
      }
    }
  }
};

// One stage of one direction. `h` and `h_n` have the stage's units only if it emits.
template <class T>
struct Step {
  Matrix<T> x, w_ih, h, w_hh, b_ih, b_hh, peepholes, c, y, h_n, c_n;
};

template <class T>
struct Steps {
  Options<float, true> options;
  int batch, units;
  Step<T> of[2];
};

// This thread's kGates elements of `rows @ weight^T`, or zeros if `rows` is absent.
template <int kGates, class T>
__device__ __forceinline__ void multiply(const Matrix<T>& weight, const Matrix<T>& rows, const Steps<T>& steps,
                                         float* results) {
  __shared__ float partials[kWarps][kGates][kStreams][kUnits + 4];
  constexpr int kChunk = 64 / sizeof(T);
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
  const int unit = blockIdx.y * kUnits + g, stream = blockIdx.x * kStreams + g;
  float accumulators[kGates][2][4] = {};
  // A lane reads 16 adjacent bytes of both operands. That permutes K, but alike in both.
  for (int k = warp * kChunk; rows.data && k < rows.cols; k += kWarps * kChunk) {
    uint4 a[2 * kGates], b[2];
    weight.load(
        a, [&](int i) { return i / 2 * steps.units + min(unit + i % 2 * 8, steps.units - 1); }, k + q * kChunk / 4);
    rows.load(b, [&](int i) { return min(stream + i * 8, steps.batch - 1); }, k + q * kChunk / 4);
    NERV_UNROLL
    for (int i = 0; i < 2 * kGates; ++i) {
      const uint4 &upper = a[i / 2 * 2], &lower = a[i / 2 * 2 + 1], &of_streams = b[i % 2];
      mma<T>(accumulators[i / 2][i % 2], {upper.x, lower.x, upper.y, lower.y}, of_streams.x, of_streams.y);
      mma<T>(accumulators[i / 2][i % 2], {upper.z, lower.z, upper.w, lower.w}, of_streams.z, of_streams.w);
    }
  }
  __syncthreads();
  NERV_UNROLL
  for (int i = 0; i < 8 * kGates; ++i)
    partials[warp][i / 8][i / 4 % 2 * 8 + 2 * q + i % 2][g + i / 2 % 2 * 8] = accumulators[i / 8][i / 4 % 2][i % 4];
  __syncthreads();
  NERV_UNROLL
  for (int gate = 0; gate < kGates; ++gate) {
    results[gate] = 0;
    NERV_UNROLL
    for (int w = 0; w < kWarps; ++w) results[gate] += partials[w][gate][threadIdx.x / kUnits][threadIdx.x % kUnits];
  }
}

// The grid is streams, by units, by directions.
template <class S, class T>
__global__ void __launch_bounds__(kThreads) single_step_kernel(const __grid_constant__ Steps<T> steps) {
  if constexpr (kCompiled.has_mma) {
    const Step<T>& step = steps.of[blockIdx.z];
    const int b = blockIdx.x * kStreams + threadIdx.x / kUnits, u = blockIdx.y * kUnits + threadIdx.x % kUnits;
    Unit<float> unit = {{true, false}};
    wait_for_prior_grid();
    if constexpr (S::kReads > 0) multiply<S::kAccumulators>(step.w_ih, step.x, steps, unit.in);
    multiply<S::kAccumulators>(step.w_hh, step.h, steps, unit.accumulator);
    if (b >= steps.batch || u >= steps.units) return;

    unit.fixed = Constants<float>::from<0>([&](int k) {
      if (k >= kPeephole) return step.peepholes.get(k - kPeephole, u);
      return k % 4 < S::kAccumulators ? (k < kStateBias ? step.b_ih : step.b_hh).get(k % 4, u) : 0;
    });
    if constexpr (std::is_same_v<S, GruForward>) unit.h() = step.h.get(b, u);
    unit.c() = step.c.get(b, u);
    S::run(steps.options, unit);
    step.y.set(b, u, unit.out[1]), step.h_n.set(b, u, unit.h()), step.c_n.set(b, u, unit.c());
  }
}

template <class S, class T>
void launch(const Steps<T>& steps, int directions) {
  const dim3 grid(ceil_div(steps.batch, kStreams), ceil_div(steps.units, kUnits), directions);
  loops::Launch(grid, kThreads).programmatic_dependent().run(single_step_kernel<S, T>, steps);
}

template <class T>
bool try_in(const Arguments& in, const States& initial, const Tensor& y, const States& final) {
  bool suits = true;
  const auto matrix = [&](const Grid& grid) {
    suits &= !grid.data || (grid.stride[2] == 1 && (grid.dtype == dtype_of<T>() || grid.dtype == Dtype::kFloat32));
    return Matrix<T>(grid);
  };
  const auto by_gates = [&](const Tensor& bias) {
    Matrix<T> rows = matrix(Grid::of(bias));
    rows.stride = in.hidden;
    return rows;
  };
  const bool projected = in.cell == Cell::kLstmProjected;
  const int batch = in.schedule.batch;
  const loops::Workspace<T> middle(projected * int64_t{in.directions} * batch * in.hidden);
  Steps<T> cells{in.options<float, true>(), batch, in.hidden}, projections{cells.options, batch, in.outputs};
  for (int d = 0; d < in.directions; ++d) {
    const Weights own = Weights::of(in.weights, d);
    Step<T>& cell = cells.of[d];
    cell.x = matrix(Grid::of(in.x)), cell.w_ih = matrix(Grid::of(own.w_ih)), cell.w_hh = matrix(Grid::of(own.w_hh));
    cell.b_ih = by_gates(own.b_ih), cell.b_hh = by_gates(own.b_hh), cell.peepholes = matrix(Grid::of(own.peepholes));
    cell.h = matrix(in.state(initial.h, d)), cell.c = matrix(in.state(initial.c, d));
    cell.c_n = matrix(in.state(final.c, d));
    Step<T>& last = projected ? projections.of[d] : cell;
    last.y = matrix(in.output(y, d)), last.h_n = matrix(in.state(final.h, d));
    if (!projected) continue;
    cell.y = last.h = Grid::of(View<T>{middle.data() + d * batch * in.hidden, batch, in.hidden, in.hidden});
    last.w_hh = matrix(Grid::of(own.w_proj));
  }
  if (!suits) return false;
  if (in.cell == Cell::kRnn) launch<RnnForward>(cells, in.directions);
  if (in.cell == Cell::kGru) launch<GruForward>(cells, in.directions);
  if (in.gates == 4) launch<LstmForward<false>>(cells, in.directions);
  if (projected) launch<ProjectionForward>(projections, in.directions);
  return true;
}

}  // namespace

bool try_single_step(const Arguments& in, const States& initial, const Tensor& y, const States& final) {
  const Schedule& schedule = in.schedule;
  const bool plain = in.path == Path::kFastest && !schedule.lengths && !schedule.reset &&
                     in.cell != Cell::kGruResetBefore && Weights::of(in.weights, 0).w_ih;
  const bool small = schedule.steps == 1 && 0 < schedule.batch && schedule.batch <= kMostStreams &&
                     std::max(in.inputs, in.hidden) <= kMostColumns;
  const bool in_place = initial.h.address() == final.h.address();  // other blocks would still be reading it
  if (!plain || !small || in_place || !current_gpu().has_mma) return false;
  if (y.dtype() == Dtype::kFloat16) return try_in<Half>(in, initial, y, final);
  if (y.dtype() == Dtype::kBFloat16) return try_in<BFloat16>(in, initial, y, final);
  return y.dtype() == Dtype::kFloat32 && in.tf32 && try_in<float>(in, initial, y, final);
}

}  // namespace nerv::recurrent
