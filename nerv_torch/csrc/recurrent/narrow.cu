// The time loop for layers of up to 128 units, where one block holds all the weights and blocks exchange nothing.
//
// A block takes eight streams from their first step to their last. A warp owns 16 units with all their gates, so
// mma.sync leaves each lane with everything that two units of two streams need, and the cell runs in registers. The
// published vector goes through shared memory, and a step has one __syncthreads.
#include "loops/launch.cuh"
#include "recurrent/fragment.cuh"
#include "recurrent/loop.h"
#include "recurrent/unit_group.cuh"

namespace nerv::recurrent {
namespace {

constexpr int kMostUnits = 128, kWarpUnits = 16, kStreams = 8;
constexpr int kAhead = 4;  // steps between a prefetch into L2 and its use

// A warp's weights are a fragment for each chunk and gate. Forward, the gates are different rows of the weight, and
// have an accumulator each. Backward they are different ranges of K, and their accumulators are added up.
template <class S, class T>
struct Layout {
  static constexpr int kGates = std::max(S::kAccumulators, S::kPublished), kChunks = kMostUnits / kChunk<T>;
  static constexpr int kInRegisters = std::min(kGates * kChunks, sizeof(T) == 2 && !S::kReceives ? 16 : 12);

  // The published vectors of the block's streams, for this step and the next.
  static constexpr int kVectorBytes = S::kPublished * kMostUnits * sizeof(T) + 256;
  static constexpr int kStepBytes = kStreams * kVectorBytes;
  // The skew spreads both the loads of operands and the stores of results over all banks.
  static __device__ int vector_offset(int slot) { return slot * kVectorBytes + slot % 2 * 64 + slot / 2 * 32; }

  static NERV_HD int in_shared(int width) { return std::max(width / kChunk<T> * kGates - kInRegisters, 0); }
  static int shared_bytes(int width) { return 2 * kStepBytes + width / kWarpUnits * in_shared(width) * kFragmentBytes; }
};

template <class S, class T>
class WarpWeights {
  using L = Layout<S, T>;

 public:
  __device__ __forceinline__ WarpWeights(const Wiring<T>& io, int warp, char* memory)
      : chunks_(io.width() / kChunk<T>),
        shared_(reinterpret_cast<uint4*>(memory + warp * L::in_shared(io.width()) * kFragmentBytes) +
                threadIdx.x % kWarp) {
    io.weight.col_stride == 1 ? load<true>(io, warp) : load<false>(io, warp);
  }

  // `vector` is this lane's part of its stream's. The accumulators have the layout of `mma`.
  __device__ __forceinline__ void multiply(const char* vector, float (&accumulators)[L::kGates][4]) const {
    NERV_UNROLL
    for (int chunk = 0; chunk < L::kChunks; ++chunk) {
      if (chunk >= chunks_) break;
      NERV_UNROLL
      for (int i = 0; i < 2 * L::kGates; ++i) {
        const int half = i / L::kGates, g = i % L::kGates, f = chunk * L::kGates + g;
        const uint4 b =
            *reinterpret_cast<const uint4*>(vector + S::kReceives * g * kMostUnits * sizeof(T) + chunk * 64);
        mma<T>(accumulators[g], f < L::kInRegisters ? registers_[f % L::kInRegisters][half] : in_shared(f, half),
               half ? b.z : b.x, half ? b.w : b.y);
      }
    }
  }

 private:
  template <bool kByRows>
  __device__ __forceinline__ void load(const Wiring<T>& io, int warp) {
    const auto fetch = [&](int f, Fragment& fragment) {
      const int g = f % L::kGates, chunk = f / L::kGates;
      load_fragment<kByRows>(io.weight, warp * kWarpUnits + !S::kReceives * g * io.width(),
                             chunk + S::kReceives * g * chunks_, fragment);
    };
#pragma unroll 4
    for (int f = L::kInRegisters; f < chunks_ * L::kGates; ++f) {
      Fragment fragment;
      fetch(f, fragment);
      in_shared(f, 0) = fragment[0], in_shared(f, 1) = fragment[1];
    }
    NERV_UNROLL
    for (int f = 0; f < L::kInRegisters; ++f) fetch(f, registers_[f]);
  }

  __device__ uint4& in_shared(int f, int half) const { return shared_[((f - L::kInRegisters) * 2 + half) * kWarp]; }

  const int chunks_;
  uint4* const shared_;
  Fragment registers_[L::kInRegisters];
};

template <class S, class T>
__device__ __forceinline__ void time_loop(const Program<T>& program) {
  using L = Layout<S, T>;
  using Group = UnitGroup<S, T, 2, true>;
  extern __shared__ __align__(128) char memory[];
  const Schedule& schedule = program.schedule;
  const Wiring<T>& io = program.stages[0];
  const int warp = warp_index(), lane = threadIdx.x % kWarp, unit = warp * kWarpUnits + lane / 4 * 2;
  const int first_stream = blockIdx.x * kStreams, slot = lane % 4 * 2, stream = first_stream + slot;
  const int last_stream = schedule.batch - 1, last_row = schedule.rows - 1;

  // In a packed batch the block's first stream is its longest, and no other iteration has anything to do.
  const int count = schedule.packed() ? schedule.length(first_stream) : schedule.steps;
  const int begin = program.time(0) == 0 ? 0 : schedule.steps - count, end = begin + count;
  if (count == 0) return;

  const WarpWeights<S, T> weights(io, warp, memory + 2 * L::kStepBytes);
  Group units(program, io, unit);
  const auto publish = [&](int i, int s, int k, const typename Group::Values& values) {
    const auto words = to_operand<T>(values.at[0], values.at[1]);
    char* const vector = memory + i % 2 * L::kStepBytes + L::vector_offset(slot + s);
    *reinterpret_cast<std::decay_t<decltype(words)>*>(vector + (k * kMostUnits + unit) * sizeof(T)) = words;
  };

  // A stream that has no row in a step reads some other row, and is not live.
  typename Group::Reads reads[2];
  Flags flags[2];
  const auto fetch = [&](int i, int s) {
    reads[s] = units.read(min(program.rows(i).first + stream + s, last_row));
    flags[s] = schedule.flags(program.time(i), min(stream + s, last_stream));
    flags[s].live &= stream + s <= last_stream;
  };
  // Each thread prefetches one cache line of one read of one stream.
  const int lines = ceil_div(io.width() * static_cast<int>(sizeof(T)), 128), line = threadIdx.x / kStreams;
  const Plane<T> read = io.reads[min(line / lines, S::kReads - 1)];
  const Plane<T> distant{read.data + line % lines * (128 / sizeof(T)), read.stride};

  typename Group::State states[2];
  NERV_UNROLL
  for (int s = 0; s < 2; ++s) {
    states[s] = units.load_state(min(stream + s, last_stream));
    NERV_UNROLL
    for (int k = 0; k < S::kPublished; ++k) publish(begin, s, k, S::kEmits ? states[s].h : typename Group::Values{});
    fetch(begin, s);
  }

#pragma unroll 1
  for (int i = begin; i < end; ++i) {
    const Rows own = program.rows(i), published = program.published_rows(i, S::kEmits);
    const int fed = program.operand_rows(i, S::kReceives).count;
    if (line < lines * S::kReads)
      prefetch_line(
          distant.at(min(program.rows(min(i + kAhead, end - 1)).first + first_stream + lane % kStreams, last_row), 0));
    __syncthreads();
    float accumulators[L::kGates][4] = {};
    weights.multiply(memory + i % 2 * L::kStepBytes + L::vector_offset(lane / 4) + lane % 4 * 16, accumulators);
    NERV_UNROLL
    for (int s = 0; s < 2; ++s) {
      const auto accumulator = [&](int g, int j) {
        float total = accumulators[g][2 * j + s];
        NERV_UNROLL
        for (int other = 1; other < S::kPublished; ++other) total += accumulators[other][2 * j + s];
        return S::kReceives && stream + s >= fed ? 0 : total;
      };
      const auto writes = units.run(flags[s], reads[s], accumulator, states[s]);
      NERV_UNROLL
      for (int k = 0; k < S::kPublished; ++k) publish(i + 1, s, k, writes.of[k]);
      fetch(min(i + 1, end - 1), s);
      units.write(writes, stream + s, published, own);
    }
  }

  NERV_UNROLL
  for (int s = 0; s < 2; ++s) {
    if (stream + s <= last_stream) units.store_state(stream + s, states[s]);
  }
  NERV_UNROLL
  for (int n = 0; n < 2 * S::kSums; ++n) {  // over the four lanes that have these units
    float& sum = units.sums[n / 2].at[n % 2];
    sum += __shfl_xor_sync(kAllLanes, sum, 1), sum += __shfl_xor_sync(kAllLanes, sum, 2);
  }
  if (slot == 0) units.store_sums(blockIdx.x);
}

// The grid is streams by directions.
template <class S, class T>
__global__ void __launch_bounds__(kMostUnits / kWarpUnits * kWarp)
    narrow_kernel(const __grid_constant__ Programs<T> programs) {
  if constexpr (kCompiled.has_mma) time_loop<S>(programs.of[blockIdx.y]);
}

// Calls `body(S{})` if the program has one stage.
template <class T, class Body>
void with_only_stage(const Program<T>& program, Body body) {
  with_stages(program.cell, program.backward, [&](auto stages) {
    each_stage(stages, [&](auto stage, int) {
      if constexpr (decltype(stages)::kCount == 1) body(stage);
    });
  });
}

}  // namespace

template <class T>
std::optional<Estimate> plan_narrow(const Program<T>& program, int directions) {
  std::optional<Estimate> estimate;
  const Gpu& gpu = current_gpu();
  const int width = program.width, blocks = ceil_div(program.schedule.batch, kStreams);
  if (width > kMostUnits || !offsets_fit_32_bits(program.stages[0].weight)) return {};
  with_only_stage(program, [&](auto stage) {
    using L = Layout<decltype(stage), T>;
    if (L::shared_bytes(width) > gpu.shared_bytes_per_block) return;
    const double weights = L::kGates * width * width * sizeof(T), step = 0.4 + weights / 4e5;
    const int waves = ceil_div(blocks * directions, gpu.sm_count * (kMostUnits / width));
    estimate = {waves * (3 + weights / 6e4 + program.schedule.steps * step) / directions, directions, blocks};
  });
  return estimate;
}

template <class T>
void run_narrow(const Programs<T>& programs) {
  const Program<T>& first = programs.of[0];
  with_only_stage(first, [&](auto stage) {
    using S = decltype(stage);
    loops::Launch(dim3(ceil_div(first.schedule.batch, kStreams), programs.count), first.width / kWarpUnits * kWarp,
                  Layout<S, T>::shared_bytes(first.width))
        .run(narrow_kernel<S, T>, programs);
  });
}

#define NERV_INSTANTIATE(T)                                             \
  template std::optional<Estimate> plan_narrow(const Program<T>&, int); \
  template void run_narrow(const Programs<T>&)
NERV_INSTANTIATE(float);
NERV_INSTANTIATE(Half);
NERV_INSTANTIATE(BFloat16);

}  // namespace nerv::recurrent
