// One pass over time, as data. The forward and backward pass of every cell in either direction is such a program, so
// each of the loops that run them is written once.
#pragma once

#include "common/view.h"
#include "recurrent/schedule.h"

namespace nerv::recurrent {

// Layers are padded to a multiple of this many units, so no loop has a ragged edge. Padded units have zero weights.
constexpr int kUnitMultiple = 32;

// Some columns of a matrix that has one row for each step t and stream b, at t * batch + b.
template <class T>
struct Plane {
  T* data = nullptr;  // a write to a null plane is dropped
  int stride = 0;     // zero in a null plane, which is how the persistent kernel knows one

  NERV_HD T* at(int row, int column) const { return data + (int64_t{row} * stride + column); }
  Plane from(int row, int column) const { return {data ? at(row, column) : nullptr, stride}; }
  View<T> view(int rows, int cols) const { return {data, rows, cols, stride}; }
};

// The operands of one stage. Product g of unit u is row g * width + u of `weight` times the step's row of `operand`.
template <class T>
struct Phase {
  int width = 0;
  View<const T> weight;
  Plane<T> operand, reads[kMaxReads], writes[kMaxWrites];

  NERV_HD int k() const { return static_cast<int>(weight.cols); }
};

template <class T>
struct Program {
  using F = Acc<T>;

  Cell cell;
  bool backward;
  Schedule schedule;
  Options<F> options;
  Phase<T> phases[2];
  int width;           // of the wider phase
  const F* constants;  // [kConstants, width]
  F* carried;          // [kStates + sums, batch, width]: h and c in and out, then sums that start at zero

  // The time step that iteration i runs.
  NERV_HD int time(int i) const { return backward != schedule.reverse ? schedule.steps - 1 - i : i; }
  NERV_HD F& carry(int slot, int b, int u) const { return carried[(int64_t{slot} * schedule.batch + b) * width + u]; }
};

// Runs a stage for unit u of stream b, with all that the unit carries kept in the program's memory.
// `product(g)` gives its products, `write(k, value)` takes its writes, and it adds to each `sum(k)`.
template <class S, class T, class Product, class Write, class Sum>
NERV_HD void run_unit(const Program<T>& program, const Phase<T>& phase, Flags flags, int t, int b, int u,
                      Product product, Write write, Sum sum) {
  using F = Acc<T>;
  Unit<F> unit;
  unit.flags = flags, unit.h = program.carry(0, b, u), unit.c = program.carry(1, b, u);
  NERV_UNROLL
  for (int g = 0; g < S::kProducts; ++g) unit.product[g] = product(g);
  NERV_UNROLL
  for (int k = 0; k < S::kReads; ++k)
    unit.in[k] = unit.when_live(F(*phase.reads[k].at(t * program.schedule.batch + b, u)));
  unit.fixed = Constants<F>::from([&](int k) { return program.constants[k * program.width + u]; });
  NERV_UNROLL
  for (int k = 0; k < S::kSums; ++k) unit.sum[k] = sum(k);

  S::run(program.options, unit);

  program.carry(0, b, u) = unit.h, program.carry(1, b, u) = unit.c;
  NERV_UNROLL
  for (int k = 0; k < S::kSums; ++k) sum(k) = unit.sum[k];
  NERV_UNROLL
  for (int k = 0; k < S::kWrites; ++k) write(k, unit.out[k]);
}

}  // namespace nerv::recurrent
