// How a block's MMA warps give their partial products to its cell warps: through one buffer, in turns.
//
// Where a stage is wide, blocks come in pairs. Each multiplies half of the vector for the units of both, and so reads
// half as much. Its cell threads then swap totals with their mates, through distributed shared memory.
#pragma once

#include "arch/cluster.cuh"
#include "recurrent/block.cuh"

namespace nerv::recurrent {

// Each MMA warp's sums, for each unit of each stream of a tile. A wide stage's second part is the mate's.
template <int kUnits, class S>
struct Partials {
  static constexpr int kParts = S::kProducts << S::kWide, kSlab = kTileRows * (kUnits + 4);
  float at[kMmaWarps][kParts][kSlab];

  // The gaps spread a warp's accesses over all banks.
  static __device__ int place(int stream, int unit) { return stream * kUnits + stream / 2 * 8 + unit; }
};

// At the start of shared memory, before the partials. A pair uses its two mailboxes in turn: neither block can
// get two swaps ahead of the other.
struct alignas(16) Signals {
  Mbarrier filled, drained, posted[2];
  float mail[2][cell_threads(32)];

  template <int kUnits, class S>
  __device__ Partials<kUnits, S>& partials() {
    return *reinterpret_cast<Partials<kUnits, S>*>(this + 1);
  }

  // By the whole block.
  template <int kUnits, bool kPaired>
  __device__ __forceinline__ void open() {
    if (threadIdx.x == 0) {  // every thread arrives, because racecheck lets no lane speak for its warp
      filled.init(kMmaThreads), drained.init(cell_threads(kUnits));
      for (Mbarrier& box : posted) box.init(cell_threads(kUnits));
      if constexpr (kPaired) fence_mbarrier_init();
    }
    __syncthreads();
    if constexpr (kPaired) cluster_arrive(), cluster_wait();
  }
};

// A MMA warp's side.
template <int kUnits>
class Producer {
 public:
  __device__ explicit Producer(Signals& signals) : signals_(signals) {}

  // Until the cells have finished with all that this warp has given.
  __device__ __forceinline__ void await_taken() const { signals_.drained.wait(turn_ - 1); }

  // `sums` has the layout of `mma`, whose rows g and g + 8 are the units 2g and 2g + 1.
  template <class S, class Sums>
  __device__ __forceinline__ void give(const Sums& sums) {
    using Buffer = Partials<kUnits, S>;
    constexpr int kDepth = kUnits / 16;
    const int lane = threadIdx.x % 32;
    float* const mine =
        &signals_.partials<kUnits, S>().at[threadIdx.x / 32][0][Buffer::place(lane % 4 * 2, lane / 4 * 2)];
    await_taken();
    NERV_UNROLL
    for (int i = 0; i < 2 * Buffer::kParts * kDepth; ++i) {
      const int tile = i / 2, stream = i % 2;
      float* const to = mine + tile / kDepth * Buffer::kSlab + stream * kUnits + tile % kDepth * 16;
      *reinterpret_cast<float2*>(to) = {sums(tile, stream), sums(tile, stream + 2)};
    }
    signals_.filled.arrive();
    ++turn_;
  }

 private:
  Signals& signals_;
  uint32_t turn_ = 0;
};

// A cell thread's side.
template <int kUnits>
class Consumer : Seat<kUnits> {
 public:
  __device__ explicit Consumer(Signals& signals) : signals_(signals) {}

  // Adds up this thread's products.
  template <class S>
  __device__ __forceinline__ void take(float* products) {
    using Buffer = Partials<kUnits, S>;
    const float* const mine = &signals_.partials<kUnits, S>().at[0][0][Buffer::place(this->slot, this->unit)];
    const auto part = [&](int g) { return total<kMmaWarps, Buffer::kParts * Buffer::kSlab>(mine + g * Buffer::kSlab); };
    signals_.filled.wait(turn_++);
    if constexpr (S::kWide) post(part(1));
    NERV_UNROLL
    for (int g = 0; g < S::kProducts; ++g) products[g] = part(g);
    if constexpr (S::kWide) products[0] += collect();
  }

  // After publishing, because it also tells the MMA warps when to start polling.
  __device__ __forceinline__ void release() const { signals_.drained.arrive(); }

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

  static __device__ uint32_t in_mate(const void* here) {
    uint32_t there;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(shared_address(here)), "r"(blockIdx.x % 2 ^ 1));
    return there;
  }

  __device__ float& mailbox() const { return signals_.mail[swaps_ % 2][this->index]; }
  __device__ Mbarrier& posted() const { return signals_.posted[swaps_ % 2]; }

  __device__ __forceinline__ void post(float value) const {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(in_mate(&mailbox())),
                 "f"(value), "r"(in_mate(&posted()))
                 : "memory");
    posted().arrive_expecting(sizeof(float));
  }

  __device__ __forceinline__ float collect() {
    posted().wait_for_cluster(swaps_ / 2);
    const float value = mailbox();
    ++swaps_;
    return value;
  }

  Signals& signals_;
  uint32_t turn_ = 0, swaps_ = 0;
};

}  // namespace nerv::recurrent
