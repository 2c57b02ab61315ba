// for_rows(op, shape, aligned, partial_sums) makes several passes over each row while it is in registers or the cache,
// and can add up columns on the way. It suits a chain of steps that rows.h would need several launches for.
//
// A row belongs to a team: some threads of a GPU, or one thread of a CPU.
//
//   struct Op {
//     static constexpr int kSums, kArrays;    how many column sums it adds to, and how many arrays it asks for
//     void operator()(Team&, int row, Sums& sums) const;      a template; sums[n] is an array
//   };
//
// An array has an element for each column. A team has these methods, whose `f(i, col)` finds column `col` at index `i`:
//
//   array(n)       temporary array number n            read(from)     a row of a matrix, as a constant array
//   each(f)        calls f for every column            write(to, f)   stores f's results as a row of a matrix
//   sum(f)         the sum of f's results              leads()        true in one thread, which stores a row's scalars
//
// So that it needs no branches, `each` may also visit columns beyond the row, where all that was read is zero.
//
// `partial_sums` is [blocks, kSums * columns]. Each of its rows gets the sums of an equal share of the matrix's rows.
#pragma once

#include <array>
#include <vector>

#include "common/operands.h"
#include "loops/lanes.h"

#ifdef __CUDACC__
#include "loops/block_reduce.cuh"
#endif

namespace nerv {
namespace loops {

template <class T>
struct RowInMemory {
  const T* data;
  NERV_HD Value<T> operator[](int64_t i) const { return value_of(data[i]); }
};

#ifdef __CUDACC__

constexpr int kTeamBlock = 640;  // the most threads that can have 96 registers each
constexpr int kTeamLanes = 4, kTeamVectors = 2, kColumnsPerThread = kTeamLanes * kTeamVectors;

// A team is the threads of one threadIdx.y. With no row left it has a width of 0, and only joins the reductions.
template <class A>
struct GpuTeam {
  int width;
  A* memory;
  ThreadGroup group;

  __device__ __forceinline__ bool leads() const { return threadIdx.x == 0 && width > 0; }

  __device__ __forceinline__ A merge(A sum) {
    return group.reduce(sum, A(0), [](A a, A b) { return a + b; });
  }
};

// For aligned rows of whole vectors, of up to kColumnsPerThread columns for each thread.
template <class A>
struct RegisterTeam : GpuTeam<A> {
  using Array = std::array<A, kColumnsPerThread>;

  template <class T>
  struct Loaded {
    Vector<T, kTeamLanes> vectors[kTeamVectors];
    __device__ __forceinline__ A operator[](int i) const { return vectors[i / kTeamLanes][i % kTeamLanes]; }
  };

  __device__ __forceinline__ Array array(int) const { return {}; }

  template <class T>
  __device__ __forceinline__ Loaded<T> read(const T* from) const {
    Loaded<T> row{};
    each_vector([&](int v, int col) { row.vectors[v].load(from + col); });
    return row;
  }

  template <class F>
  __device__ __forceinline__ void each(const F& f) const {
    each_lane<kColumnsPerThread>([&](int i) { f(i, first_col(i / kTeamLanes) + i % kTeamLanes); });
  }

  template <class F>
  __device__ __forceinline__ A sum(const F& f) {
    A sum = 0;
    each_vector([&](int v, int col) { each_lane<kTeamLanes>([&](int k) { sum += f(v * kTeamLanes + k, col + k); }); });
    return this->merge(sum);
  }

  template <class T, class F>
  __device__ __forceinline__ void write(T* to, const F& f) const {
    each_vector([&](int v, int col) {
      Vector<T, kTeamLanes> vector;
      vector.generate([&](int k) { return f(v * kTeamLanes + k, col + k); });
      vector.store(to + col);
    });
  }

  // Like `write`, whose stores work only on global memory.
  __device__ __forceinline__ void write_shared(A* to, const Array& values) const {
    each_vector([&](int v, int col) {
      reinterpret_cast<Pack<A, kTeamLanes>&>(to[col]) =
          lanes<kTeamLanes>([&](int k) { return values[v * kTeamLanes + k]; });
    });
  }

 private:
  static __device__ __forceinline__ int first_col(int v) { return (v * blockDim.x + threadIdx.x) * kTeamLanes; }

  template <class F>
  __device__ __forceinline__ void each_vector(const F& f) const {
    each_lane<kTeamVectors>([&](int v) {
      if (first_col(v) < this->width) f(v, first_col(v));
    });
  }
};

// For any other rows. Its arrays are in a workspace.
template <class A>
struct MemoryTeam : GpuTeam<A> {
  using Array = A*;

  __device__ __forceinline__ Array array(int n) const { return this->memory + int64_t{n} * this->width; }

  template <class T>
  __device__ __forceinline__ RowInMemory<T> read(const T* from) const {
    return {from};
  }

  template <class F>
  __device__ __forceinline__ void each(const F& f) const {
#pragma unroll 1
    for (int col = threadIdx.x; col < this->width; col += blockDim.x) f(col, col);
  }

  template <class F>
  __device__ __forceinline__ A sum(const F& f) {
    A sum = 0;
    each([&](int i, int col) { sum += f(i, col); });
    return this->merge(sum);
  }

  template <class T, class F>
  __device__ __forceinline__ void write(T* to, const F& f) const {
    each([&](int i, int col) { to[col] = static_cast<T>(f(i, col)); });
  }
};

// Each team has `pitch` values of the workspace, or without one of shared memory. Its column sums end up there.
template <class Team, class Op, class A>
__global__ void __launch_bounds__(kTeamBlock, Op::kSums == 0 && kCompiled.threads_per_sm >= 2 * kTeamBlock ? 2 : 1)
    teams_kernel(const __grid_constant__ Op op, int rows, int rows_each, int width, A* workspace, int pitch,
                 const View<A> partial_sums) {
  extern __shared__ __align__(16) unsigned char shared[];
  constexpr bool kInRegisters = std::is_same_v<Team, RegisterTeam<A>>;
  A* const memory = kInRegisters ? reinterpret_cast<A*>(shared) : workspace + int64_t{pitch} * blockIdx.x * blockDim.y;
  Team team;
  team.width = width, team.memory = memory + threadIdx.y * pitch;
  wait_for_prior_grid();

  typename Team::Array sums[Op::kSums + 1];
  each_lane<Op::kSums>([&](int n) {
    sums[n] = team.array(n);
    team.each([&](int i, int) { sums[n][i] = 0; });
  });
  A* const own = team.memory;
  team.memory += int64_t{Op::kSums} * width;
  const int end = std::min<int>((blockIdx.x + 1) * rows_each, rows);
#pragma unroll 1
  for (int first = blockIdx.x * rows_each; first < end; first += blockDim.y) {
    const int row = first + threadIdx.y;
    team.width = row < end ? width : 0;
    op(team, row < end ? row : first, sums);
  }

  if constexpr (Op::kSums > 0) {
    team.width = width;
    if constexpr (kInRegisters) each_lane<Op::kSums>([&](int n) { team.write_shared(own + n * width, sums[n]); });
    __syncthreads();
    for (int col = threadIdx.y * blockDim.x + threadIdx.x; col < Op::kSums * width; col += blockDim.x * blockDim.y) {
      const A* term = memory + col;
      A sum = 0;
#pragma unroll 4
      for (int y = 0; y < blockDim.y; ++y, term += pitch) sum += *term;
      partial_sums(blockIdx.x, col) = sum;
    }
  }
}

#else

template <class A>
struct CpuTeam {
  int width;
  A* memory;

  NERV_HD bool leads() const { return true; }
  NERV_HD A* array(int n) const { return memory + int64_t{n} * width; }

  template <class T>
  NERV_HD RowInMemory<T> read(const T* from) const {
    return {from};
  }

  template <class F>
  NERV_HD void each(const F& f) const {
    const int count = width;
#pragma omp simd
    for (int i = 0; i < count; ++i) f(i, i);
  }

  template <class T, class F>
  NERV_HD void write(T* to, const F& f) const {
    each([&](int i, int col) { assign(to[col], A(f(i, col))); });
  }

  template <class F>
  NERV_HD A sum(const F& f) const {
    return simd_reduce<kSimdStep<A>>(
        width, A(0), [&](auto i) { return f(i, i); }, [](auto a, auto b) { return a + b; });
  }
};

#endif

}  // namespace loops

// A matrix with contiguous rows. With 32-bit factors, a row's address is one multiply-add.
template <class T>
struct Rows {
  T* data = nullptr;
  int stride = 0;

  Rows() = default;
  Rows(const char* name, const View<T>& m) : data(m.data), stride(m.rows > 1 ? m.row_stride : 0) {
    NERV_CHECK(m.col_stride == 1 && (m.rows <= 1 || m.row_stride <= INT32_MAX), name, " needs contiguous rows");
  }
  Rows(const char* name, const Tensor& tensor, Shape shape) : Rows(name, matrix<T>(name, tensor, shape)) {}

  NERV_HD explicit operator bool() const { return data != nullptr; }
  NERV_HD T* operator[](int row) const { return data + int64_t{row} * stride; }
};

// Whether every row of these matrices, of which some may be absent, starts on a vector of four elements.
template <class... T>
bool rows_are_aligned(const Rows<T>&... m) {
  return (((reinterpret_cast<uintptr_t>(m.data) | m.stride * sizeof(T)) % (4 * sizeof(T)) == 0) && ...);
}

// `aligned` says that `rows_are_aligned` for all that the op reads and writes. T is its matrices' type.
template <class T, class Op, class A = Acc<T>>
void for_rows(const Op& op, Shape shape, [[maybe_unused]] bool aligned, const View<A>& partial_sums = {}) {
  using namespace loops;
  NERV_CHECK(shape.rows <= 1 << 30 && shape.cols <= 1 << 26, "the limits are 2^30 rows and 2^26 columns");
  const int width = static_cast<int>(shape.cols);
#ifdef __CUDACC__
  const int wanted = ceil_div(width, kColumnsPerThread);
  const int threads = wanted > kWarp ? std::min(round_up(wanted, kWarp), kTeamBlock)  //
                                     : std::max(next_power_of_two(wanted), 8);
  const dim3 block(threads, kTeamBlock / threads);
  const int64_t blocks = Op::kSums ? partial_sums.rows  //
                                   : std::min<int64_t>(ceil_div(shape.rows, block.y), 2 * current_gpu().sm_count);
  if (blocks == 0) return;
  const auto launch = [&](auto kernel, size_t shared_bytes, A* workspace, int pitch) {
    Launch(grid_of(blocks), block, shared_bytes)
        .programmatic_dependent()
        .run(kernel, op, int(shape.rows), int(ceil_div(shape.rows, blocks)), width, workspace, pitch, partial_sums);
  };
  if constexpr (std::is_same_v<T, float> || std::is_same_v<T, BFloat16>) {
    if (const int pitch = Op::kSums * width; aligned && width % kTeamLanes == 0 && wanted <= kTeamBlock)
      return launch(teams_kernel<RegisterTeam<A>, Op, A>, block.y * pitch * sizeof(A), nullptr, pitch);
  }
  const int pitch = (Op::kSums + Op::kArrays) * width;
  const Workspace<A> workspace(blocks * block.y * pitch);
  launch(teams_kernel<MemoryTeam<A>, Op, A>, 0, workspace.data(), pitch);
#else
  constexpr int64_t kElementsWorthAThread = 1 << 14;
  const int64_t blocks = Op::kSums ? partial_sums.rows : shape.rows;
  const int64_t rows_each = blocks ? ceil_div(shape.rows, blocks) : 0;
  const int64_t grain = ceil_div(kElementsWorthAThread, rows_each * width + 1);
  parallel_for(blocks, grain, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    const Op own = op;  // a copy is known not to change as the output is written
    std::vector<A> memory(int64_t{Op::kArrays} * width);
    CpuTeam<A> team{width, memory.data()};
    for (int64_t block = begin; block < end; ++block) {
      std::array<A*, Op::kSums> sums;
      for (int n = 0; n < Op::kSums; ++n) std::fill_n(sums[n] = partial_sums.row(block) + n * width, width, A(0));
      for (int64_t row = block * rows_each; row < std::min((block + 1) * rows_each, shape.rows); ++row)
        own(team, row, sums);
    }
  });
#endif
}

}  // namespace nerv
