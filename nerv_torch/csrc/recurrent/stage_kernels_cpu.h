// A stage's cells on the CPU, in loops over units that the compiler vectorises.
#pragma once

#include <algorithm>

#include "recurrent/kernels.h"

namespace nerv::recurrent {

// A task is kUnitMultiple units of up to this many streams. Its GEMM results are [accumulators, streams, units].
constexpr int kTaskStreams = 48, kTaskResults = kTaskStreams * kUnitMultiple;

// Unit u of stream b, which lies in `row`. Its accumulators are `stride` apart.
template <class S, class T>
NERV_HD void load_unit(Unit<T>& unit, const Program<T>& program, const Wiring<T>& io, int row, int b, int u,
                       const T* results, int stride, const T* totals) {
  unit.fixed = program.template constants_of<S>(u);
  NERV_UNROLL
  for (int k = 0; k < S::kStates; ++k) unit.state[k] = program.state(k, b, u);
  NERV_UNROLL
  for (int g = 0; g < S::kAccumulators; ++g) unit.accumulator[g] = results[g * stride];
  NERV_UNROLL
  for (int k = 0; k < S::kReads; ++k) unit.in[k] = unit.when_live(*io.reads[k].at(row, u));
  NERV_UNROLL
  for (int k = 0; k < S::kSums; ++k) unit.sum[k] = S::kOwnSums >> k & 1 ? program.sum(k, b / kTaskStreams, u) : 0;
  NERV_UNROLL
  for (int k = 0; k < S::kRounds * S::kTerms; ++k) unit.total[k] = totals[k];
}

// The sums over the units of a live stream b in `row`. `kCut` is a constant so that the loop vectorises.
template <class S, bool kCut, class T>
void sum_rounds(const Program<T>& program, const Wiring<T>& io, int row, int b, const T* results) {
  T totals[kMaxTotals] = {};
  each_constant<S::kRounds>([&](auto round) {
    alignas(64) T lanes[S::kTerms][kUnitMultiple] = {};
    for (int first = 0; first < io.width(); first += kUnitMultiple) {
#pragma GCC ivdep
      for (int j = 0; j < kUnitMultiple; ++j) {
        Unit<T> unit;
        unit.flags = {true, kCut};
        load_unit<S>(unit, program, io, row, b, first + j, results + first + j, io.width(), totals);
        S::run(program.options, unit);
        NERV_UNROLL
        for (int k = 0; k < S::kTerms; ++k)
          lanes[k][j] += first + j < io.units.real ? unit.term[round() * S::kTerms + k] : 0;
      }
    }
    for (int k = 0; k < S::kTerms; ++k) {
      for (const T lane : lanes[k]) totals[round() * S::kTerms + k] += lane;
    }
  });
  std::copy_n(totals, S::kRounds * S::kTerms, io.totals.at(b, 0));
}

// Puts stream b's sums into that row of `io.totals`. `results` is the stream's row of the GEMM.
template <class S, class T>
void find_totals(const Program<T>& program, const Wiring<T>& io, int i, int b, const T* results) {
  const Flags flags = program.schedule.flags(program.time(i), b);
  const auto sum = flags.cut ? sum_rounds<S, true, T> : sum_rounds<S, false, T>;
  if (flags.live) sum(program, io, program.rows(i).first + b, b, results);
}

// One task. With __restrict, the compiler knows that storing a result changes neither `program` nor `io`.
template <class S, class T>
void run_cells(const Program<T>& __restrict program, const Wiring<T>& __restrict io, int i, Rows streams, int first,
               const T* results) {
  const Rows own = program.rows(i), published = program.published_rows(i, S::kEmits);
  for (int b = streams.first; b < streams.first + streams.count; ++b, results += kUnitMultiple) {
    alignas(64) T out[kMaxWrites][kUnitMultiple];
    // With constant flags the loop has no branch left, and vectorises.
    const auto run = [&](Flags flags) __attribute__((always_inline)) {
#pragma GCC ivdep
      for (int j = 0; j < kUnitMultiple; ++j) {
        const int u = first + j;
        Unit<T> unit;
        unit.flags = flags;
        load_unit<S>(unit, program, io, own.first + b, b, u, results + j, kTaskResults, io.totals.at(b, 0));
        S::run(program.options, unit);
        NERV_UNROLL
        for (int k = 0; k < S::kStates; ++k) program.state(k, b, u) = unit.state[k];
        NERV_UNROLL
        for (int k = 0; k < S::kSums; ++k) {
          if (S::kOwnSums >> k & 1) program.sum(k, b / kTaskStreams, u) = unit.sum[k];
        }
        NERV_UNROLL
        for (int k = 0; k < S::kWrites; ++k) out[k][j] = unit.out[k];
      }
    };
    const Flags flags = program.schedule.flags(program.time(i), b);
    !flags.live ? run({false, false}) : flags.cut ? run({true, true}) : run({true, false});

    // The vectorised loop took padded units for live. Zeroing what they write has the same effect.
    const int real = io.units.real - first;
    for (int k = 0; k < S::kWrites; ++k) {
      const Rows to = k < S::kPublished ? published : own;
      if (!io.writes[k].data || b >= to.count) continue;
      T* const row = io.writes[k].at(to.first + b, first);
      std::copy_n(out[k], kUnitMultiple, row);
      if (real < kUnitMultiple) std::fill(row + real, row + kUnitMultiple, 0);
    }
  }
}

template <class T, class... S>
Kernels<T> stepped_kernels(Stages<S...> stages) {
  Kernels<T> kernels{};
  each_stage(stages, [&](auto stage, int s) {
    using Own = decltype(stage);
    kernels.stages[s] = {kTraitsOf<Own>, nullptr, run_cells<Own, T>};
    if constexpr (Own::kRounds > 0) kernels.stages[s].totals = find_totals<Own, T>;
  });
  return kernels;
}

}  // namespace nerv::recurrent
