// What the two kinds of warp in a block of the persistent kernel agree on.
#pragma once

#include "arch/warps.cuh"
#include "recurrent/budget.h"
#include "recurrent/loop.h"

namespace nerv::recurrent {

// A cell thread's place: its stream's slot in a tile, and its unit in the block.
template <int kUnits>
struct CellPlace {
  const int index = threadIdx.x - kMmaThreads, slot = index / kUnits, unit = index % kUnits;
};

// Finds the rows of successive iterations. In a padded batch they lie a constant distance apart, and a step then takes
// two instructions here, where the general way of Program takes dozens.
template <class T>
class Cursor {
 public:
  __device__ explicit Cursor(const Programs<T>& programs)
      : program(programs.of[blockIdx.z]),
        common_(programs.of[0].schedule),
        segment_(programs.segment),
        walk_(programs.walks[blockIdx.z]) {}

  __device__ bool running() const { return i < segment_.count; }
  __device__ int iteration() const { return segment_.first + i; }
  __device__ void advance() { ++i; }
  __device__ bool packed() const { return __builtin_expect(common_.packed(), false); }
  __device__ int total_rows() const { return common_.rows; }

  // Of a padded batch, `ahead` iterations later, or in the segment's last if there are fewer.
  __device__ Rows padded_rows(int ahead = 0) const {
    return {walk_.first + (ahead ? min(i + ahead, segment_.count - 1) : i) * walk_.step, common_.batch};
  }

  __device__ Rows packed_rows(int ahead = 0) const {
    return program.rows(segment_.first + min(i + ahead, segment_.count - 1));
  }

  const Program<T>& program;
  int i = 0;  // counts from the start of the segment

 private:
  const Schedule& common_;
  const Segment& segment_;
  const typename Programs<T>::Walk& walk_;
};

// A block's part in one stage: the units from `unit` on, for the streams [first, end) in tiles of `rows`.
struct Share {
  int unit, mates_unit, first, end, rows;  // the mate is the other block of a pair
  int copy;                                // of the stage's weights, counted through all groups
  bool spare;                              // it only completes a pair. It reads its mate's units and writes nothing

  __device__ Share(const Placement& at, int index, int width, int batch) {
    const Placement::Stage& stage = at.stages[index];
    // From a shuffle, so that each kind of warp works this out for itself, in its own registers.
    const int x = __shfl_sync(kAllLanes, blockIdx.x, 0), group = blockIdx.y * at.streams;
    const int block = x % stage.blocks;
    unit = min(block * at.units, width - at.units), mates_unit = min((block ^ 1) * at.units, width - at.units);
    spare = block * at.units >= width;
    rows = stage.rows, first = group + x / stage.blocks * stage.streams;
    end = min(min(first + stage.streams, group + at.streams), batch);
    copy = blockIdx.y * stage.copies + x / stage.blocks;
  }

  __device__ bool empty() const { return first >= end; }

  // Where the tiles end in a step that has that many streams. The first tile always runs, even if none of its streams
  // does: that keeps it simple for a cell thread to load a step's reads during the step before.
  __device__ int end_with(int streams) const { return min(end, max(streams, first + 1)); }

  template <class Body>
  __device__ __forceinline__ void each_tile(int until, Body body) const {
#pragma unroll 1
    for (int tile = first; tile < until; tile += rows) body(tile);
  }

  // The stream in a tile's slot. A slot that has none repeats the tile's last, which costs no more traffic.
  __device__ int stream(int tile, int slot) const { return min(tile + min(slot, rows - 1), end - 1); }
  __device__ bool has(int tile, int slot) const { return !spare && slot < rows && tile + slot < end; }
};

}  // namespace nerv::recurrent
