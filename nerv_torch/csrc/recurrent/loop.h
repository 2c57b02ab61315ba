// The time loops that are one launch on tensor cores, as the host sees them. Each has a `plan_` function, which gives
// nothing if the loop cannot run the program, and a `run_` function.
#pragma once

#include <optional>

#include "recurrent/program.h"

namespace nerv::recurrent {

// Which loop runs. Users get kFastest; tests and benchmarks ask for the others. In the order of ops/recurrent_pass.py.
enum class Path { kFastest, kStepped, kPersistent16, kPersistent32, kCompact, kNarrow, kStreamed };

// The estimates are fitted to an H200, and only have to rank the loops. They depend on nothing but the shapes and the
// card's facts, so a card always makes the same choice, and gives the same bits.
struct Estimate {
  double microseconds;  // for each direction
  int directions;       // in one launch
  int sum_rows;         // for Program::sum_rows
};

template <class T>
struct Kernels;

// persistent.cuh: the weights stay on the chip, spread over many SMs.
//
// Each group of blocks serves its own streams. A stage needs `width / units` blocks, or whole pairs, to hold its
// weights once. A narrow one, such as a projection, fits in a group several times over, and those copies share out the
// group's streams.
struct Placement : Estimate {
  int units, blocks, groups, streams;  // units of a block, blocks of a group, groups of a direction, streams of a group
  struct Stage {
    int blocks, streams;       // of one copy
    int copies, rows;          // rows: how many streams it takes at a time, at most 8
    int weights_at, flags_at;  // offsets in shared memory
  } stages[2];
  int states_at, shared_bytes;
  bool paired;       // blocks come in clusters of two
  bool in_lockstep;  // some stage has one tile of streams, so a stage's first GEMM has no other work to overlap
  int pause;         // in that case, the cycles that the other blocks' words need to reach L2
};

template <class T>
using PersistentKernel = void (*)(Programs<T>, Placement);

// kCompact is for Path::kCompact, in which tf32 weights take half the space: see fragment.cuh.
template <class T, bool kCompact = false>
PersistentKernel<T> stock_persistent_kernel(Cell cell, bool backward, int units);

template <class T>
std::optional<Placement> plan_persistent(const Program<T>& program, const Kernels<T>& kernels, int directions,
                                         Path path);

// Every word that a stage will publish must have been set by Rule::kUnwritten.
template <class T>
void run_persistent(PersistentKernel<T> kernel, const Programs<T>& programs, const Placement& placement);

// For a stage's `totals`: how many floats each block publishes in a round.
constexpr int published_terms(int terms) { return round_up(terms, 4); }

// narrow.cu: one block holds all the weights. It and the streamed loop run only the stock cells.
template <class T>
std::optional<Estimate> plan_narrow(const Program<T>& program, int directions);

template <class T>
void run_narrow(const Programs<T>& programs);

// streamed.cuh: the weights are too large for the chip, and are read from L2 or memory at every step.
struct Tiling : Estimate {
  int streams;  // of a GEMM tile
  struct Stage {
    int splits, k_tiles;  // of split-K, and how many K tiles each but the last has
  } stages[2];
};

template <class T>
std::optional<Tiling> plan_streamed(const Program<T>& program);

template <class T>
void run_streamed(const Program<T>& program, const Tiling& tiling);

}  // namespace nerv::recurrent
