// What the two kinds of warp in a block of the persistent kernel agree on.
#pragma once

#include "recurrent/persistent.h"
#include "recurrent/resident_product.cuh"

namespace nerv::recurrent {

constexpr int kTileRows = 8, kProductThreads = kProductWarps * 32, kCellThreads = kTileRows * 16;
constexpr int kThreads = kProductThreads + kCellThreads;

// The product warps fill the buffer of partial products, and the cell warps drain it.
using Filled = Barrier<1, kThreads>;
using Drained = Barrier<2, kThreads>;

// That buffer, at the start of shared memory. Unit u is in place u % kDepth * 16 + u / kDepth: each of a stream's 16
// cell threads has kDepth adjacent units, one in each 16-row tile of a gate.
template <int kUnits, class S>
struct Partials {
  static constexpr int kDepth = kUnits / 16, kLanes = S::kProducts == 3 ? 4 : S::kProducts;
  static constexpr int kPitch = kUnits + 4 / kLanes;  // spreads a warp's writes over all banks
  using Products = Pack<float, kLanes>;
  Products at[kProductWarps][kTileRows][kPitch];
};

// A block's part in one stage: the units from `unit` on, for the streams [first, end) in tiles of `rows`.
struct Share {
  int unit, first, end, rows;

  __device__ Share(const Placement& at, int index, int batch) {
    const Placement::Stage& stage = at.stages[index];
    const int group = blockIdx.y * at.streams, copy = blockIdx.x / stage.blocks;
    unit = blockIdx.x % stage.blocks * at.units, rows = stage.rows, first = group + copy * stage.streams;
    end = min(min(first + stage.streams, group + at.streams), batch);
  }

  __device__ bool empty() const { return first >= end; }
};

}  // namespace nerv::recurrent
