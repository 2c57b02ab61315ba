// One pass over time, as data. The forward and backward pass of every cell in either direction is such a program, so
// each of the loops that run them is written once.
#pragma once

#include <algorithm>

#include "common/view.h"
#include "recurrent/schedule.h"

namespace nerv::recurrent {

// Layers are padded to a multiple of this many units, so no loop has a ragged edge. Padded units have zero weights and
// are never live, so they publish zeros even where an infinite input has made their gates NaN.
constexpr int kUnitMultiple = 32;

// Some columns of a matrix that has the schedule's rows.
template <class T>
struct Plane {
  T* data = nullptr;  // a write to a null plane is dropped
  int stride = 0;     // zero in a null plane, which is how kernels know one

  NERV_HD T* at(int row, int column) const { return data + (int64_t{row} * stride + column); }
  // The same for planes of under 2^32 elements, in half the instructions.
  NERV_HD T* at32(uint32_t row, uint32_t column) const { return data + (row * stride + column); }
  Plane from(int row, int column) const { return {data ? at(row, column) : nullptr, stride}; }
  View<T> view(int rows, int cols) const { return {data, rows, cols, stride}; }
};

// A number of units, and the same after padding.
struct Width {
  int real = 0, padded = round_up(real, kUnitMultiple);
};

// What one stage reads and writes. Accumulator g of unit u is row g * width() + u of `weight` times a row of `operand`.
// In a packed batch, `operand` has `batch` spare rows after the schedule's, which streams without a row may read.
template <class T>
struct Wiring {
  Width units;
  View<const T> weight;
  Plane<T> operand, reads[kMaxReads], writes[kMaxWrites];
  Plane<Acc<T>> totals;  // scratch memory for sums over units, in the layout that the loop chooses

  NERV_HD int width() const { return units.padded; }
  NERV_HD int k() const { return static_cast<int>(weight.cols); }
};

template <class T>
struct Program {
  using F = Acc<T>;

  Cell cell;
  bool backward;
  Schedule schedule;
  Options<F> options;
  Wiring<T> stages[2];
  int width;           // of the wider stage
  int sum_rows;        // the loop chooses it: threads that run at the same time add to different rows
  const F* constants;  // [constants, width]
  F* states;           // [states, batch, width]: such as h and c, or their gradients, in and out
  F* sums;             // [sums, sum_rows, width], starting at zero

  NERV_HD int stage_count() const { return stages[1].width() ? 2 : 1; }
  NERV_HD F& state(int which, int b, int u) const { return states[(int64_t{which} * schedule.batch + b) * width + u]; }
  NERV_HD F& sum(int k, int row, int u) const { return sums[(int64_t{k} * sum_rows + row) * width + u]; }
  template <class S>
  NERV_HD Constants<F> constants_of(int u) const {
    return Constants<F>::template from<S::kConstants>([&](int k) { return constants[k * width + u]; });
  }

  // The time step that iteration i runs, and its rows.
  NERV_HD int time(int i) const { return backward != schedule.reverse ? schedule.steps - 1 - i : i; }
  NERV_HD Rows rows(int i) const { return schedule.rows_of(time(i)); }

  // Two things cross from one step to another: what a stage receives, and what it emits. In a padded batch their planes
  // are simply shifted by a step. In a packed one they lie in the other step's rows, for the streams that have both.
  // A stream that has no row to receive from gets accumulators of zero.
  NERV_HD Rows operand_rows(int i, bool receives) const { return receives ? shared_rows(i, i - 1) : rows(i); }
  NERV_HD Rows published_rows(int i, bool emits) const { return emits ? shared_rows(i, i + 1) : rows(i); }

  // The history of what crosses between steps has one block of `batch` rows more than the schedule. In a padded batch,
  // step t finds its own rows in `entering` and its successor's in `leaving`, and the first step's come from the
  // initial block. In a packed one nothing is shifted, and the block is spare rows at the end.
  Plane<T> entering(Plane<T> history) const { return shifted(history, schedule.reverse); }
  Plane<T> leaving(Plane<T> history) const { return shifted(history, !schedule.reverse); }
  View<T> initial_block(Plane<T> history) const { return block(history, schedule.packed() || schedule.reverse); }
  View<T> final_block(Plane<T> history) const { return block(history, schedule.packed() || !schedule.reverse); }
  View<T> spare_block(Plane<T> history) const { return block(history, true); }

 private:
  Plane<T> shifted(Plane<T> history, bool yes) const {
    return history.from(yes && !schedule.packed() ? schedule.batch : 0, 0);
  }

  View<T> block(Plane<T> history, bool last) const {
    return history.from(last ? schedule.rows : 0, 0).view(schedule.batch, history.stride);
  }

  NERV_HD Rows shared_rows(int i, int other) const {
    const Rows own = rows(i);
    if (!schedule.packed()) return own;
    if (other < 0 || other == schedule.steps) return {0, 0};
    const Rows theirs = rows(other);
    return {theirs.first, theirs.count < own.count ? theirs.count : own.count};
  }
};

// What a loop needs to know of one stream in one step, a bit each. Kernels keep tables of these in shared memory.
enum StepBit { kLive = 1, kCut = 2, kHasRow = 4, kPublishes = 8, kFed = 16 };

template <class S, class T>
NERV_HD int step_bits(const Program<T>& program, int i, int b) {
  const Flags flags = program.schedule.flags(program.time(i), b);
  return flags.live * kLive | flags.cut * kCut | (b < program.rows(i).count) * kHasRow |
         (b < program.published_rows(i, S::kEmits).count) * kPublishes |
         (b < program.operand_rows(i, S::kReceives).count) * kFed;
}

// Whether `Plane::at32` reaches all of the program's planes and weights.
template <class T>
bool offsets_fit_32_bits(const Program<T>& program) {
  int64_t stride = 0, weights = 0;
  for (const Wiring<T>& io : program.stages) {
    stride = std::max<int64_t>(stride, io.operand.stride);
    for (const Plane<T>& plane : io.reads) stride = std::max<int64_t>(stride, plane.stride);
    for (const Plane<T>& plane : io.writes) stride = std::max<int64_t>(stride, plane.stride);
    weights = std::max({weights, io.weight.rows * io.weight.row_stride, io.weight.cols * io.weight.col_stride});
  }
  return std::max(weights, (program.schedule.rows + program.schedule.batch) * stride) <= UINT32_MAX;
}

// The iterations that one launch runs. Only a backward pass of the persistent kernel can have several: see segments.h.
struct Segment {
  int first, count;
};

// The directions of a layer that one launch runs side by side. They differ only in their memory and in `reverse`.
// Kernels take the rest from the first, because a constant at a fixed address needs no load.
template <class T>
struct Programs {
  explicit Programs(Segment segment) : segment(segment) {}

  Segment segment;
  int count = 0;
  Program<T> of[2];
  // In a padded batch, the segment's iteration i starts at row `first + i * step`. Constants take no registers.
  struct Walk {
    int first, step;
  } walks[2];

  void add(const Program<T>& program) {
    const int batch = program.schedule.batch;
    walks[count] = {program.time(segment.first) * batch, (program.time(1) - program.time(0)) * batch};
    of[count++] = program;
  }
};

}  // namespace nerv::recurrent
