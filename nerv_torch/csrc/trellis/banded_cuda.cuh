// The GPU side of banded.h: a block sweeps a tile, with a thread for each column and its cell in registers.
//
// Within a warp, a weight is passed on by a shuffle. Each warp runs one chunk behind the warp to its left, whose
// weights for that chunk are then waiting in shared memory. So the block meets at a barrier once a chunk, not a step.
#pragma once

namespace nerv::trellis {

// Ends with a barrier.
template <class Trellis>
NERV_INLINE void sweep(const Trellis& trellis, const Tile<Trellis>& tile) {
  using Weight = typename Trellis::Weight;
  using Weights = Pack<Weight, kChunk>;
  __shared__ Weights left_border[kTileSteps / kChunk], between_warps[2][kTileColumns / kWarp];

  const int warp = warp_index(), lane = threadIdx.x % kWarp, warps = ceil_div(tile.columns, kWarp);
  const int chunks = tile.steps / kChunk;
  const bool is_spare = threadIdx.x >= tile.columns;  // it repeats the last column's work, and stores nothing
  const int own = is_spare ? tile.columns - 1 : threadIdx.x, u = tile.first_column + own;
  const auto column = trellis.column(u);
  auto cell = tile.above ? tile.above[own] : trellis.start(u);

  typename Trellis::Input ahead[kChunk];
  NERV_UNROLL
  for (int k = 0; k < kChunk; ++k) ahead[k] = trellis.load(column, tile.first_step + k);
  Block().each_scalar(tile.left ? tile.steps : kChunk, [&](int step) {
    left_border[step / kChunk].at[step % kChunk] = tile.left ? tile.left[step] : Weight::zero();
  });
  __syncthreads();

  NERV_ROLLED
  for (int chunk = -warp; chunk < chunks + warps - 1 - warp; ++chunk) {
    if (warp < warps && 0 <= chunk && chunk < chunks) {
      const int first_step = tile.first_step + chunk * kChunk;
      typename Trellis::Input inputs[kChunk];
      NERV_UNROLL
      for (int k = 0; k < kChunk; ++k) inputs[k] = ahead[k], ahead[k] = trellis.load(column, first_step + kChunk + k);
      __syncwarp();  // keeps the compiler from putting those loads off

      const Weights received = warp > 0 ? between_warps[chunk % 2][warp - 1] : left_border[tile.left ? chunk : 0];
      Weights passed;
      typename Trellis::Record records[kChunk];
      NERV_UNROLL
      for (int k = 0; k < kChunk; ++k) {
        passed.at[k] = cell.passed();
        const Weight left =
            shuffle_words(passed.at[k], [](uint32_t word) { return __shfl_up_sync(kAllLanes, word, 1); });
        records[k] = trellis.advance(column, cell, choose(lane == 0, received.at[k], left), inputs[k], first_step + k);
      }
      cell = cell.normalized();

      if (lane == kWarp - 1) between_warps[chunk % 2][warp] = passed;
      if (threadIdx.x == kTileColumns - 1 && tile.right) reinterpret_cast<Weights*>(tile.right)[chunk] = passed;
      if (!is_spare) trellis.store(u, first_step, records);
    }
    __syncthreads();
  }

  if (tile.below && !is_spare) tile.below[own] = cell;
  if (tile.finishes && threadIdx.x == tile.columns - 1) trellis.finish(cell);
  __syncthreads();
}

}  // namespace nerv::trellis
