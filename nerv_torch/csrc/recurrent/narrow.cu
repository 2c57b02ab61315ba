// The time loop for layers of up to 128 units, where one block holds all the weights and blocks exchange nothing.
//
// A block takes eight streams from their first step to their last. A warp owns 16 units with all their gates, so
// mma.sync leaves each lane with all that two units of two streams need, and the cell runs in registers. The cell reads
// and writes only shared memory. Whole rows get there by cp.async, some steps ahead, and leave one step later, when
// they are also the GEMM's operand. A step has one __syncthreads.
#include "arch/cp_async.cuh"
#include "loops/launch.cuh"
#include "recurrent/fragment.cuh"
#include "recurrent/loop.h"
#include "recurrent/unit_group.cuh"

namespace nerv::recurrent {
namespace {

constexpr int kWarpUnits = 16, kStreams = 8, kTableSteps = 128;

// What a block needs to know of one step.
struct alignas(16) StepEntry {
  int own, published;      // first rows
  uint8_t bits[kStreams];  // StepBit
};

// One step's reads or writes in shared memory: for each stream, kPlanes rows of kUnits.
template <class T, int kUnits, int kPlanes>
struct alignas(128) StepBuffer {
  static constexpr int kStreamBytes = kPlanes * kUnits * sizeof(T) + 128;
  char bytes[kStreams * kStreamBytes];

  // The skew spreads the accesses of the GEMM and of the cell over all banks.
  template <class As>
  __device__ As& at(int slot, int plane, int unit) {
    const int skew = (slot % 2 * 64 + slot / 2 * 32) % 128;
    return *reinterpret_cast<As*>(bytes + slot * kStreamBytes + skew + (plane * kUnits + unit) * sizeof(T));
  }
};

// A warp's weights are a fragment for each chunk and gate. Forward, the gates are different rows of the weight, and
// have an accumulator each. Backward they are different ranges of K, and their accumulators are added up.
template <class S, class T, int kUnits>
struct Shared {
  static constexpr int kGates = std::max(S::kAccumulators, S::kPublished), kChunks = kUnits / kChunk<T>;
  static constexpr int kInRegisters = std::min(kGates * kChunks, S::kSums == kStockSums ? 15 : 16);
  static constexpr int kInShared = kGates * kChunks - kInRegisters;
  static constexpr int kRing = kInShared > 1 ? 2 : 4;  // steps whose reads are here or on their way

  StepBuffer<T, kUnits, S::kReads> reads[kRing];
  StepBuffer<T, kUnits, S::kWrites> writes[2];
  StepEntry table[1 + kTableSteps + kRing];  // from the step before the first of these on
  uint4 weights[kInShared ? kUnits / kWarpUnits * kInShared * 2 * kWarp : 1];
};

template <class S, class T, int kUnits>
class WarpWeights {
  using Memory = Shared<S, T, kUnits>;
  static constexpr int kGates = Memory::kGates, kInRegisters = Memory::kInRegisters;

 public:
  __device__ __forceinline__ WarpWeights(const Wiring<T>& io, int warp, Memory& shared)
      : shared_(shared.weights + warp * Memory::kInShared * 2 * kWarp + threadIdx.x % kWarp) {
    io.weight.col_stride == 1 ? load<true>(io, warp) : load<false>(io, warp);
  }

  // The accumulators have the layout of `mma`.
  template <class Vectors>
  __device__ __forceinline__ void multiply(Vectors& vectors, float (&accumulators)[kGates][4]) const {
    const int lane = threadIdx.x % kWarp;
    NERV_UNROLL
    for (int i = 0; i < Memory::kChunks * 2 * kGates; ++i) {
      const int chunk = i / (2 * kGates), half = i / kGates % 2, g = i % kGates, f = chunk * kGates + g;
      const auto b = vectors.template at<uint4>(lane / 4, S::kReceives * g, (chunk * 4 + lane % 4) * (kChunk<T> / 4));
      mma<T>(accumulators[g], f < kInRegisters ? registers_[f % kInRegisters][half] : in_shared(f, half),
             half ? b.z : b.x, half ? b.w : b.y);
    }
  }

 private:
  // A layer that is narrower than kUnits gets zeros for the rest.
  template <bool kByRows>
  __device__ __forceinline__ void load(const Wiring<T>& io, int warp) {
    const auto fetch = [&, chunks = io.width() / kChunk<T>](int f, Fragment& fragment) {
      const int g = f % kGates, chunk = f / kGates;
      load_fragment<kByRows>(io.weight, warp * kWarpUnits + !S::kReceives * g * io.width(),
                             chunk < chunks ? chunk + S::kReceives * g * chunks : INT32_MAX, fragment);
    };
#pragma unroll 8
    for (int f = kInRegisters; f < Memory::kChunks * kGates; ++f) {
      Fragment fragment;
      fetch(f, fragment);
      in_shared(f, 0) = fragment[0], in_shared(f, 1) = fragment[1];
    }
    NERV_UNROLL
    for (int f = 0; f < kInRegisters; ++f) fetch(f, registers_[f]);
  }

  __device__ uint4& in_shared(int f, int half) const { return shared_[((f - kInRegisters) * 2 + half) * kWarp]; }

  uint4* const shared_;
  Fragment registers_[kInRegisters];
};

// Moves a step's rows between global and shared memory. A thread has 16 bytes of one stream, in every plane or, in 16
// bits, in every other one.
template <class S, class T>
class Copier {
  static constexpr int kPiece = 16 / sizeof(T), kPlanesAtOnce = 4 / sizeof(T);

 public:
  __device__ __forceinline__ explicit Copier(const Wiring<T>& io) : io_(io) {
    const int pieces = io.width() / kPiece, row = threadIdx.x / pieces;
    unit_ = threadIdx.x % pieces * kPiece, slot_ = row % kStreams,
    first_plane_ = kPlanesAtOnce > 1 ? row / kStreams : 0;
  }

  // A stream that has no row in the step is not live, so what it finds in shared memory does not matter.
  template <class Rows>
  __device__ __forceinline__ void start_loading(const StepEntry& step, Rows& to) const {
    NERV_UNROLL
    for (int first = 0; first < S::kReads; first += kPlanesAtOnce) {
      const int k = first + first_plane_;
      if (k < S::kReads && step.bits[slot_] & kHasRow)
        cp_async(io_.reads[k].at32(step.own + slot_, unit_), &to.template at<T>(slot_, k, unit_));
    }
    cp_async_commit();
  }

  template <class Rows>
  __device__ __forceinline__ void store(const StepEntry& step, Rows& from) const {
    const int bits = step.bits[slot_], own = step.own, published = step.published;
    NERV_UNROLL
    for (int first = 0; first < S::kWrites; first += kPlanesAtOnce) {
      const int k = min(first + first_plane_, S::kWrites - 1);
      const bool wanted = first + first_plane_ < S::kWrites && bits & (k ? kHasRow : kPublishes);
      store_if(wanted && io_.writes[k].stride != 0, io_.writes[k].at32((k ? own : published) + slot_, unit_),
               from.template at<uint4>(slot_, k, unit_));
    }
  }

 private:
  const Wiring<T>& io_;
  int unit_, slot_, first_plane_;
};

// The entries of the iterations from `first - 1` on. Those outside [begin, end) have no bits.
template <class S, class T, int kCount>
__device__ __forceinline__ void fill_table(const Program<T>& program, int first, int begin, int end,
                                           StepEntry (&table)[kCount]) {
  const int first_stream = blockIdx.x * kStreams, slot = threadIdx.x % kStreams;
  const int b = min(first_stream + slot, program.schedule.batch - 1);
  for (int n = threadIdx.x / kStreams; n < min(kCount, end - first + kCount - kTableSteps);
       n += blockDim.x / kStreams) {
    const int i = clamp(first - 1 + n, begin, end - 1);
    table[n].bits[slot] = i == first - 1 + n && b == first_stream + slot ? step_bits<S>(program, i, b) : 0;
    if (slot > 0) continue;
    table[n].own = program.rows(i).first + first_stream;
    table[n].published = program.published_rows(i, S::kEmits).first + first_stream;
  }
}

template <class S, class T, int kUnits>
__device__ __forceinline__ void time_loop(const Program<T>& program, const Options<float>& options) {
  using Memory = Shared<S, T, kUnits>;
  using Group = UnitGroup<S, T, 2, true>;
  extern __shared__ __align__(128) char memory[];
  Memory& shared = *reinterpret_cast<Memory*>(memory);
  const Schedule& schedule = program.schedule;
  const Wiring<T>& io = program.stages[0];
  const int warp = warp_index(), lane = threadIdx.x % kWarp, unit = warp * kWarpUnits + lane / 4 * 2;
  const int slot = lane % 4 * 2, stream = blockIdx.x * kStreams + slot;

  // In a packed batch the block's first stream is its longest, and no other iteration has anything to do.
  const int count = schedule.packed() ? schedule.length(blockIdx.x * kStreams) : schedule.steps;
  const int begin = program.time(0) == 0 ? 0 : schedule.steps - count, end = begin + count;
  if (count == 0) return;

  for (int n = threadIdx.x; n < sizeof shared.writes / sizeof(uint4); n += blockDim.x)
    reinterpret_cast<uint4*>(shared.writes)[n] = {};
  fill_table<S>(program, begin, begin, end, shared.table);
  __syncthreads();
  const Copier<S, T> copier(io);
  for (int n = 0; n < Memory::kRing - 1; ++n) copier.start_loading(shared.table[1 + n], shared.reads[n]);

  const WarpWeights<S, T, kUnits> weights(io, warp, shared);
  Group units(program, io, options, unit);
  const auto write = [&](auto& rows, int s, int k, const typename Group::Values& values) {
    const auto put = [&](auto words) { rows.template at<decltype(words)>(slot + s, k, unit) = words; };
    k < S::kPublished ? put(to_operand<T>(values.at[0], values.at[1])) : put(Group::narrowed(values));
  };
  typename Group::State states[2];
  NERV_UNROLL
  for (int s = 0; s < 2; ++s) {
    states[s] = units.load_state(min(stream + s, schedule.batch - 1));
    if constexpr (S::kEmits) write(shared.writes[1], s, 0, states[s].of[0]);
  }

  const StepEntry* step = shared.table + 1;
#pragma unroll 1
  for (unsigned n = 0; n < count; ++n, ++step) {
    cp_async_wait_group<Memory::kRing - 2>();
    __syncthreads();
    if (n > 0 && n % kTableSteps == 0) {
      fill_table<S>(program, begin + n, begin, end, shared.table), step = shared.table + 1;
      __syncthreads();
    }
    auto& reads = shared.reads[n % Memory::kRing];
    auto& before = shared.writes[(n + 1) % 2];
    float accumulators[Memory::kGates][4] = {};
    weights.multiply(before, accumulators);
    typename Group::Reads operands[2];
    NERV_UNROLL
    for (int j = 0; j < 2 * S::kReads; ++j)
      operands[j % 2].of[j / 2] = reads.template at<Pack<T, 2>>(slot + j % 2, j / 2, unit);
    const int both = reinterpret_cast<const uint16_t*>(step->bits)[slot / 2];
    copier.start_loading(step[Memory::kRing - 1], shared.reads[(n + Memory::kRing - 1) % Memory::kRing]);
    copier.store(step[-1], before);

    NERV_UNROLL
    for (int s = 0; s < 2; ++s) {
      const int bits = both >> 8 * s;
      const auto accumulator = [&](int g, int j) {
        float total = accumulators[g][2 * j + s];
        NERV_UNROLL
        for (int other = 1; other < S::kPublished; ++other) total += accumulators[other][2 * j + s];
        return S::kReceives && !(bits & kFed) ? 0 : total;
      };
      const auto writes = units.run({(bits & kLive) != 0, (bits & kCut) != 0}, operands[s], accumulator, states[s]);
      NERV_UNROLL
      for (int k = 0; k < S::kWrites; ++k) write(shared.writes[n % 2], s, k, writes.of[k]);
    }
  }
  __syncthreads();
  copier.store(step[-1], shared.writes[(count + 1) % 2]);

  NERV_UNROLL
  for (int s = 0; s < 2; ++s) {
    if (stream + s < schedule.batch) units.store_state(stream + s, states[s]);
  }
  NERV_UNROLL
  for (int n = 0; n < 2 * S::kSums; ++n) {  // over the four lanes that have these units
    float& sum = units.sums[n / 2].at[n % 2];
    sum += __shfl_xor_sync(kAllLanes, sum, 1), sum += __shfl_xor_sync(kAllLanes, sum, 2);
  }
  if (slot == 0) units.store_sums(blockIdx.x);
}

// The grid is streams by directions, and a block has a warp for each 16 units of the layer.
template <class S, class T, int kUnits>
__global__ void __launch_bounds__(kUnits / kWarpUnits * kWarp)
    narrow_kernel(const __grid_constant__ Programs<T> programs) {
  if constexpr (kCompiled.has_mma) time_loop<S, T, kUnits>(programs.of[blockIdx.y], programs.of[0].options);
}

// Calls `body(kernel, shared bytes, gates)` if the program has one stage and is narrow enough.
template <class T, class Body>
void with_kernel(const Program<T>& program, Body body) {
  with_stages(program.cell, program.backward, [&](auto stages) {
    each_stage(stages, [&](auto stage, int) {
      using S = decltype(stage);
      if constexpr (decltype(stages)::kCount == 1) {
        constexpr int kGates = Shared<S, T, 64>::kGates;
        if (program.width <= 64) return body(narrow_kernel<S, T, 64>, sizeof(Shared<S, T, 64>), kGates);
        if (program.width <= 128) return body(narrow_kernel<S, T, 128>, sizeof(Shared<S, T, 128>), kGates);
      }
    });
  });
}

}  // namespace

template <class T>
std::optional<Estimate> plan_narrow(const Program<T>& program, int directions) {
  std::optional<Estimate> estimate;
  with_kernel(program, [&](auto, int shared_bytes, int gates) {
    const Gpu& gpu = current_gpu();
    if (shared_bytes > gpu.shared_bytes_per_block || !offsets_fit_32_bits(program)) return;
    const int blocks = ceil_div(program.schedule.batch, kStreams);
    const int per_sm = std::min(128 / program.width, gpu.shared_bytes_per_block / shared_bytes);
    const double weights = gates * program.width * program.width * sizeof(T), step = 1.05 + weights / 4e5;
    const int waves = ceil_div(blocks * directions, gpu.sm_count * per_sm);
    estimate = {waves * (4 + weights / 6e4 + program.schedule.steps * step) / directions, directions, blocks};
  });
  return estimate;
}

template <class T>
void run_narrow(const Programs<T>& programs) {
  const Program<T>& first = programs.of[0];
  const dim3 grid(ceil_div(first.schedule.batch, kStreams), programs.count);
  with_kernel(first, [&](auto kernel, int shared_bytes, int) {
    loops::Launch(grid, first.width / kWarpUnits * kWarp, shared_bytes).run(kernel, programs);
  });
}

#define NERV_INSTANTIATE(T)                                             \
  template std::optional<Estimate> plan_narrow(const Program<T>&, int); \
  template void run_narrow(const Programs<T>&)
NERV_INSTANTIATE(float);
NERV_INSTANTIATE(Half);
NERV_INSTANTIATE(BFloat16);

}  // namespace nerv::recurrent
