// The persistent time loop.
//
// A block owns kUnits units for a few streams, and keeps their weights and states from the first step to the last.
// For each stage of a step its warps multiply their runs of the published vector (resident_product.cuh) and meet in
// shared memory. Then one thread for each unit and stream adds the eight partial products, runs the cell, and publishes
// the result (exchange.cuh). Streams are independent, so the batch is split over as many groups of blocks as the chip
// holds, and each group exchanges only its own rows.
#pragma once

#include <cstdlib>
#include <utility>

#include "common/device.h"
#include "recurrent/persistent.h"
#include "recurrent/resident_product.cuh"

namespace nerv::recurrent {

constexpr int kThreads = kWarps * 32, kTileRows = 8;
constexpr int kResidentFragments = 16;  // 128 registers of each thread

// What a thread keeps across the stages.
template <class T, int kUnits>
struct Seat {
  const Program<T>& program;
  const Placement& placement;
  char* shared;
  int slot = threadIdx.x / kUnits;                        // its stream within a tile
  int unit = blockIdx.x * kUnits + threadIdx.x % kUnits;  // its unit
  int warp = warp_index();
  float sums[kMaxSums] = {};

  static constexpr int kConstantBytes = kConstants * kUnits * sizeof(float);
  static constexpr int kStateBytes = kStates * kTileRows * kUnits * sizeof(float);  // of one tile

  __device__ int first_stream(int tile) const { return (blockIdx.y * placement.tiles + tile) * placement.rows; }
  __device__ bool has(int tile, int row) const {
    return row < placement.rows && first_stream(tile) + row < program.schedule.batch;
  }
  __device__ float& constant(int k) const {
    return reinterpret_cast<float*>(shared)[k * kUnits + threadIdx.x % kUnits];
  }
  __device__ float2& state(int tile) const {
    return reinterpret_cast<float2*>(shared + placement.states_at)[tile * kTileRows * kUnits + threadIdx.x];
  }
};

// One stage of the step.
template <class T, int kUnits, class S, int kBudget>
class Worker {
  static constexpr int kTilesPerGate = kUnits / 16, kLanes = S::kProducts == 3 ? 4 : S::kProducts;
  static constexpr int kPitch = kUnits + 4 / kLanes;  // spreads a warp's writes over all banks
  using Partial = Pack<float, kLanes>;                // one unit's products
  using Partials = Partial[kWarps][kTileRows][kPitch];

 public:
  using Product = ResidentProduct<T, S::kProducts * kTilesPerGate, kBudget>;
  static constexpr int kPartialBytes = sizeof(Partials);

  __device__ __forceinline__ Worker(const Seat<T, kUnits>& seat, int index)
      : phase_(seat.program.phases[index]),
        product_(
            [&](int m) {
              return phase_.weight.row(m / kTilesPerGate * phase_.width + blockIdx.x * kUnits + m % kTilesPerGate * 16);
            },
            phase_.weight.row_stride, takes_part() ? phase_.depth() : 0,
            reinterpret_cast<uint4*>(seat.shared + seat.placement.weights_at[index])) {}

  __device__ __forceinline__ void step(Seat<T, kUnits>& seat, int iteration) const {
    if (!takes_part()) return;
    const Program<T>& program = seat.program;
    const int t = program.time(iteration), first_row = t * program.schedule.batch, lane = threadIdx.x % 32;
    Partials& partials = *reinterpret_cast<Partials*>(seat.shared + seat.kConstantBytes);

    typename Product::Window window;
    const auto request = [&](int tile) {
      product_.request(window, phase_.operand.at(first_row + seat.first_stream(tile) + lane / 4, 0),
                       seat.has(tile, lane / 4));
    };
    for (int tile = 0; tile < seat.placement.tiles; ++tile) {
      const int stream = seat.first_stream(tile) + seat.slot, row = first_row + stream;
      const bool seated = seat.has(tile, seat.slot);
      T reads[kMaxReads];
      Schedule::Marks marks{};
      if (seated) {
        NERV_UNROLL
        for (int k = 0; k < S::kReads; ++k) reads[k] = *phase_.reads[k].at(row, seat.unit);
        marks = program.schedule.marks(t, stream);
      }
      if (seat.placement.pause && tile == 0) {
        const uint32_t start = clock();
        while (uint32_t(clock()) - start < seat.placement.pause);
      }
      if (tile == 0) request(0);

      float products[S::kProducts * kTilesPerGate][4];
      product_.multiply(window, products);
      if (tile + 1 < seat.placement.tiles) request(tile + 1);
      scatter(products, partials[threadIdx.x / 32]);
      __syncthreads();

      if (seat.has(tile, seat.warp * 32 / kUnits)) {  // the same for a whole warp
        Unit<float> unit;
        unit.flags = program.schedule.flags(t, marks);
        NERV_UNROLL
        for (int k = 0; k < S::kReads; ++k) unit.in[k] = unit.when_live(reads[k]);
        gather(partials, seat.slot, unit.product);
        run_cell(seat, tile, unit);
        NERV_UNROLL
        for (int k = 0; k < S::kWrites; ++k) {
          T* to = phase_.writes[k].at(row, seat.unit);
          if (k < S::kPublished) publish(to, unit.out[k], seated);
          if (k >= S::kPublished && seated && phase_.writes[k].data) *to = T(unit.out[k]);
        }
      }
      __syncthreads();
      if (seated) look_ahead(seat, iteration + seat.placement.ahead, stream);
    }
  }

  // Brings a later step's reads, and the words that it will publish, into L2, where a poll is cheap.
  __device__ __forceinline__ void look_ahead(const Seat<T, kUnits>& seat, int iteration, int stream) const {
    const Schedule& schedule = seat.program.schedule;
    if (iteration >= schedule.steps || !takes_part()) return;
    const int row = seat.program.time(iteration) * schedule.batch + stream;
    NERV_UNROLL
    for (int k = 0; k < S::kReads; ++k) prefetch(phase_.reads[k].at(row, seat.unit));
    NERV_UNROLL
    for (int k = 0; k < S::kPublished; ++k) prefetch(phase_.writes[k].at(row, seat.unit));
    if (schedule.reset) prefetch(schedule.reset + row);
  }

 private:
  __device__ bool takes_part() const { return blockIdx.x * kUnits < phase_.width; }

  static __device__ __forceinline__ void scatter(const float (&products)[S::kProducts * kTilesPerGate][4],
                                                 Partial (&to)[kTileRows][kPitch]) {
    const int lane = threadIdx.x % 32;
    NERV_UNROLL
    for (int i = 0; i < kTilesPerGate * 4; ++i) {
      Partial partial{};
      NERV_UNROLL
      for (int g = 0; g < S::kProducts; ++g) partial.at[g] = products[g * kTilesPerGate + i / 4][i % 4];
      to[lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = partial;
    }
  }

  static __device__ __forceinline__ void gather(const Partials& partials, int slot, float* products) {
    NERV_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      const Partial partial = partials[warp][slot][threadIdx.x % kUnits];
      NERV_UNROLL
      for (int g = 0; g < S::kProducts; ++g) products[g] = warp ? products[g] + partial.at[g] : partial.at[g];
    }
  }

  static __device__ __forceinline__ void run_cell(Seat<T, kUnits>& seat, int tile, Unit<float>& unit) {
    float2& state = seat.state(tile);
    unit.h = state.x, unit.c = state.y;
    NERV_UNROLL
    for (int k = 0; k < kConstants; ++k) unit.constant[k] = seat.constant(k);
    NERV_UNROLL
    for (int k = 0; k < S::kSums; ++k) unit.sum[k] = seat.sums[k];
    S::run(seat.program.options, unit);
    state = {unit.h, unit.c};
    NERV_UNROLL
    for (int k = 0; k < S::kSums; ++k) seat.sums[k] = unit.sum[k];
  }

  const Phase<T>& phase_;
  Product product_;
};

template <class T, int kUnits, class... S>
struct Loop {
  template <class Each>
  using WorkerOf = Worker<T, kUnits, Each, kResidentFragments / sizeof...(S)>;
  static constexpr int kSums = std::max({S::kSums...});

  template <size_t... kIndex>
  static __device__ __forceinline__ void run(Seat<T, kUnits>& seat, std::index_sequence<kIndex...>) {
    const Program<T>& program = seat.program;
    const auto each_stream = [&](auto body) {
      for (int tile = 0; tile < seat.placement.tiles && seat.slot < kTileRows; ++tile) {
        if (seat.has(tile, seat.slot)) body(seat.first_stream(tile) + seat.slot, seat.state(tile));
      }
    };
    for (int tile = 0; tile < seat.placement.tiles && seat.slot < kTileRows; ++tile) seat.state(tile) = {};
    each_stream(
        [&](int b, float2& state) { state = {program.carry(0, b, seat.unit), program.carry(1, b, seat.unit)}; });
    for (int k = seat.slot; k < kConstants; k += kThreads / kUnits)
      seat.constant(k) = program.constants[k * program.width + seat.unit];

    [&](const auto&... worker) {
      for (int i = 0; i < program.schedule.steps; ++i) (worker.step(seat, i), ...);
    }(WorkerOf<S>(seat, kIndex)...);

    each_stream([&](int b, float2& state) {
      program.carry(0, b, seat.unit) = state.x, program.carry(1, b, seat.unit) = state.y;
    });
    NERV_UNROLL
    for (int k = 0; k < kSums; ++k) {
      if (seat.has(0, seat.slot))
        program.carry(kStates + k, seat.first_stream(0) + seat.slot, seat.unit) = seat.sums[k];
    }
  }
};

template <class T, int kUnits, class... S>
__global__ void __launch_bounds__(kThreads, 1)
    persistent_kernel(const __grid_constant__ Program<T> program, const __grid_constant__ Placement placement) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(16) char shared[];
  Seat<T, kUnits> seat{program, placement, shared};
  Loop<T, kUnits, S...>::run(seat, std::index_sequence_for<S...>{});
#endif
}

}  // namespace nerv::recurrent
