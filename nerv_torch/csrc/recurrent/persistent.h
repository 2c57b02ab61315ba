// The time loop as one cooperative launch on tensor cores. See persistent.cuh.
#pragma once

#include <optional>

#include "recurrent/program.h"

namespace nerv::recurrent {

// Which loop runs. Users get kFastest; tests and benchmarks ask for the others. In the order of ops/recurrent.py.
enum class Path { kFastest, kStepped, kPersistent16, kPersistent32 };

// How a program is spread over the chip. Each group of blocks holds all the weights and serves its own streams.
struct Placement {
  int units;                             // of each block
  int blocks, groups;                    // blocks in a group, and groups
  int tiles, rows;                       // a group takes its streams in `tiles` turns of `rows`, at most 8
  int weights_at[2], states_at, shared;  // bytes of shared memory: offsets, and the total
  int pause;
};

// Nothing if the program does not fit, or if the stepped loop is expected to be faster.
template <class T>
std::optional<Placement> place(const Program<T>& program, Path path);

// Every word that a stage will publish must have been set by Rule::kUnwritten.
template <class T>
void run_persistent(const Program<T>& program, const Placement& placement);

}  // namespace nerv::recurrent
