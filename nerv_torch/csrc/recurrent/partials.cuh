// How a block's MMA warps hand their partial accumulators to its cell warps: through one buffer in shared memory, with
// an mbarrier for "full" and one for "empty".
//
// Where a stage is wide and the GPU has clusters, blocks come in pairs. Each multiplies half of the vector for the
// units of both, and so reads half as much. Its cell threads then swap totals with their mates in the other block,
// through distributed shared memory.
#pragma once

#include "arch/cluster.cuh"
#include "recurrent/block.cuh"

namespace nerv::recurrent {

template <class S>
constexpr bool kPaired = S::kWide && kCompiled.has_clusters;

// Each MMA warp's accumulators, for each unit of each stream of a tile. In a pair, the second part is the mate's.
template <int kUnits, class S>
struct Partials {
  static constexpr int kParts = S::kAccumulators << kPaired<S>, kFloats = partial_floats(kUnits);
  float at[kMmaWarps][kParts][kFloats];

  static __device__ int place(int stream, int unit) { return stream * kUnits + stream / 2 * 8 + unit; }
};

// A pair uses its two mailboxes alternately: neither block can get two swaps ahead of the other.
struct alignas(16) Signals {
  Mbarrier full, empty, posted[2];
  float mail[2][cell_threads(32)];  // only with clusters

  template <int kUnits, class S>
  __device__ Partials<kUnits, S>& partials() {
    return *reinterpret_cast<Partials<kUnits, S>*>(reinterpret_cast<char*>(this) +
                                                   signal_bytes(kCompiled.has_clusters));
  }

  // By the whole block.
  template <int kUnits, bool kInPairs>
  __device__ __forceinline__ void init() {
    if (threadIdx.x == 0) {  // every thread arrives, because racecheck lets no lane arrive for its warp
      full.init(kMmaThreads), empty.init(cell_threads(kUnits));
      for (Mbarrier& barrier : posted) barrier.init(cell_threads(kUnits));
      if constexpr (kInPairs) fence_mbarrier_init();
    }
    __syncthreads();
    if constexpr (kInPairs) cluster_arrive(), cluster_wait();
  }
};
static_assert(sizeof(Signals) == signal_bytes(true));

// An MMA warp's side.
template <int kUnits>
class Producer {
 public:
  __device__ explicit Producer(Signals& signals) : signals_(signals) {}

  // Until the cell warps have finished with all that this warp has produced.
  __device__ __forceinline__ void wait_until_consumed() const { signals_.empty.wait(phase_ - 1); }

  // `accumulators` has the layout of `mma`, whose rows g and g + 8 are the units 2g and 2g + 1.
  template <class S, class Accumulators>
  __device__ __forceinline__ void produce(const Accumulators& accumulators) {
    using Buffer = Partials<kUnits, S>;
    constexpr int kTilesOfPart = kUnits / 16;
    const int lane = threadIdx.x % kWarp;
    float* const mine =
        &signals_.partials<kUnits, S>().at[threadIdx.x / kWarp][0][Buffer::place(lane % 4 * 2, lane / 4 * 2)];
    wait_until_consumed();
    NERV_UNROLL
    for (int i = 0; i < 2 * Buffer::kParts * kTilesOfPart; ++i) {
      const int tile = i / 2, stream = i % 2;
      float* const to = mine + tile / kTilesOfPart * Buffer::kFloats + stream * kUnits + tile % kTilesOfPart * 16;
      *reinterpret_cast<float2*>(to) = {accumulators(tile, stream), accumulators(tile, stream + 2)};
    }
    signals_.full.arrive();
    ++phase_;
  }

 private:
  Signals& signals_;
  uint32_t phase_ = 0;
};

// A cell thread's side.
template <int kUnits>
class Consumer : CellPlace<kUnits> {
 public:
  __device__ explicit Consumer(Signals& signals) : signals_(signals) {}

  // Adds up this thread's accumulators over the MMA warps.
  template <class S>
  __device__ __forceinline__ void consume(float* accumulators) {
    using Buffer = Partials<kUnits, S>;
    const float* const mine = &signals_.partials<kUnits, S>().at[0][0][Buffer::place(this->slot, this->unit)];
    const auto part = [&](int g) {
      return total<kMmaWarps, Buffer::kParts * Buffer::kFloats>(mine + g * Buffer::kFloats);
    };
    signals_.full.wait(phase_++);
    if constexpr (kPaired<S>) post(part(1));
    NERV_UNROLL
    for (int g = 0; g < S::kAccumulators; ++g) accumulators[g] = part(g);
    if constexpr (kPaired<S>) accumulators[0] += collect();
  }

  // After publishing, because it also tells the MMA warps when to start polling.
  __device__ __forceinline__ void release() const { signals_.empty.arrive(); }

 private:
  // As a tree, which is shorter than a chain.
  template <int kCount, int kStride>
  static __device__ __forceinline__ float total(const float* first) {
    if constexpr (kCount == 1) {
      return *first;
    } else {
      return total<kCount / 2, kStride>(first) + total<kCount / 2, kStride>(first + kCount / 2 * kStride);
    }
  }

  __device__ float& mailbox() const { return signals_.mail[swaps_ % 2][this->index]; }
  __device__ Mbarrier& posted() const { return signals_.posted[swaps_ % 2]; }

  __device__ __forceinline__ void post(float value) const {
    send_to_block(blockIdx.x % 2 ^ 1, value, &mailbox(), posted());
    posted().arrive_expecting(sizeof(float));
  }

  __device__ __forceinline__ float collect() {
    posted().wait_for_cluster(swaps_ / 2);
    const float value = mailbox();
    ++swaps_;
    return value;
  }

  Signals& signals_;
  uint32_t phase_ = 0, swaps_ = 0;
};

}  // namespace nerv::recurrent
