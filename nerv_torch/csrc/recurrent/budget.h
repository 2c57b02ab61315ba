// How a block of the persistent kernel spends its registers and shared memory. The kernel evaluates this at compile
// time for the architecture being compiled, and placement.cu at run time for the code that the GPU will run.
#pragma once

#include <algorithm>

#include "arch/traits.h"
#include "recurrent/stage.h"

namespace nerv::recurrent {

// The MMA warps come first. Each cell thread after them has one unit of one stream of every tile.
constexpr int kTileRows = 8, kMmaWarps = 8, kMmaThreads = kMmaWarps * 32;
constexpr int cell_threads(int units) { return kTileRows * units; }

constexpr int kFlagSteps = 64;  // steps whose flags are in shared memory at a time

// With setmaxnreg the cell warps give some of their registers to the weights. Without it, all threads get the same.
constexpr int mma_registers(const Traits& gpu, int units) {
  return gpu.has_wgmma ? (units == 16 ? 208 : 192) : 65536 / (kMmaThreads + cell_threads(units)) / 8 * 8;
}
constexpr int cell_registers(int units) { return units == 16 ? 88 : 64; }

// What an MMA warp has for one stage. A fragment is 16 rows of the weight by one chunk of K: see fragment.cuh.
struct Budget {
  int blocks;    // that share K. A wide stage has a cluster of two where there are clusters, so each reads half
  int parts;     // sets of accumulators for each unit: the stage's own, and in a pair the other block's
  int tiles;     // of 16 rows
  int longest;   // the most chunks of the vector that are in registers at a time, which is one round
  int work;      // sets of eight registers for those chunks and the accumulators
  int resident;  // fragments in registers
  bool compact;  // tf32 weights are kept as compact fragments, in four registers and not eight

  // The warps' share of K, in chunks. Up to `longest` it is a power of two, because each has its own copy of the loop.
  constexpr int run_for(int chunks) const {
    const int least = ceil_div(chunks, blocks * kMmaWarps);
    int run = 1;
    while (run < least && run < longest) run *= 2;
    return run < least ? round_up(least, blocks) : run;
  }

  constexpr int fragment_bytes() const { return compact ? 512 : 1024; }

  // The fragments of a run that are in shared memory.
  constexpr int slots(int run) const { return std::max(run * tiles - resident, 0); }
};

// The sets of eight registers that an MMA warp needs for addresses and counters: the fewest that keep spills out of
// the time loop. One more than needed would push a 1,024-unit LSTMP off a card with 99 KB of shared memory.
constexpr int address_sets(const Traits& gpu, int units, int stages, const StageTraits& first) {
  if (gpu.has_wgmma || (first.receives && units == 16 && (stages == 2 || !gpu.has_clusters))) return 3;
  return gpu.has_clusters && stages == 1 && first.accumulators * units > 96 ? 5 : 4;
}

// For a stage of a step of `stages`. About nine sets of registers go on the work. In tf32 the weights need all the room
// that they can get, except in a wide stage on Hopper, which gains more from having its long vector in flight.
constexpr Budget budget_for(const Traits& gpu, int element_bytes, int units, bool compact, int stages,
                            const StageTraits& first, const StageTraits& stage, bool is_first) {
  const int blocks = stage.wide && gpu.has_clusters ? 2 : 1, parts = stage.accumulators * blocks;
  const int tiles = parts * units / 16;
  const bool tight = element_bytes == 4 && units == 16, deep = tight && first.wide && gpu.has_wgmma;
  const int longest = deep && stage.wide ? 16 : tiles > (gpu.has_wgmma ? 4 : 1) ? 4 : 8;
  const int work = deep ? 12 + compact : stages == 2 ? 10 - compact : tight ? 8 : 9;
  const int sets = mma_registers(gpu, units) / 8 - address_sets(gpu, units, stages, first) - work;
  const int weights = compact ? 2 * (sets - 1) : sets;  // one set is for the scales
  const int later = std::min(2, weights / 2), own = is_first ? weights - later * (stages - 1) : later;
  return {blocks, parts, tiles, longest, work, std::min(own, (1 + compact) * longest * tiles), compact};
}

// One MMA warp's accumulators of one part, in floats. The gaps spread a warp's accesses over all banks.
constexpr int partial_floats(int units) { return kTileRows * (units + 4); }

// Shared memory starts with the mbarriers and a pair's mailboxes, and the partial accumulators follow.
constexpr int signal_bytes(bool paired) { return 32 + paired * 2 * cell_threads(32) * sizeof(float); }

}  // namespace nerv::recurrent
