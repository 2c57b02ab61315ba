// What the two kinds of warp in a block of the persistent kernel agree on.
#pragma once

#include "recurrent/persistent.h"

namespace nerv::recurrent {

constexpr int kTileRows = 8, kMmaWarps = 8, kMmaThreads = kMmaWarps * 32;

// The cell threads come after the product threads. Each has one unit of one stream of every tile.
constexpr NERV_HD int cell_threads(int units) { return kTileRows * units; }

template <int kUnits>
struct Seat {
  const int index = threadIdx.x - kMmaThreads, slot = index / kUnits, unit = index % kUnits;
};

// A block's part in one stage: the units from `unit` on, for the streams [first, end) in tiles of `rows`.
struct Share {
  int unit, mates_unit, first, end, rows;
  bool spare;  // it only completes a pair. It reads its mate's units and writes nothing

  __device__ Share(const Placement& at, int index, int width, int batch) {
    const Placement::Stage& stage = at.stages[index];
    // From a shuffle, so that each kind of warp works this out for itself, in its own registers.
    const int x = __shfl_sync(kAllLanes, blockIdx.x, 0), group = blockIdx.y * at.streams;
    const int copy = x / stage.blocks, block = x % stage.blocks;
    unit = min(block * at.units, width - at.units), mates_unit = min((block ^ 1) * at.units, width - at.units);
    spare = block * at.units >= width;
    rows = stage.rows, first = group + copy * stage.streams;
    end = min(min(first + stage.streams, group + at.streams), batch);
  }

  __device__ bool empty() const { return first >= end; }

  template <class Body>
  __device__ __forceinline__ void each_tile(Body body) const {
#pragma unroll 1
    for (int tile = first; tile < end; tile += rows) body(tile);
  }

  // The stream in a tile's slot. A slot that has none repeats the tile's last, which costs no more traffic.
  __device__ int stream(int tile, int slot) const { return min(tile + min(slot, rows - 1), end - 1); }
  __device__ bool has(int tile, int slot) const { return !spare && slot < rows && tile + slot < end; }
};

}  // namespace nerv::recurrent
