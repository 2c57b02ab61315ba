// Segmented reductions: each column is reduced over each sequence of a ragged batch, however uneven the lengths. An op
// has the `State`, `none`, `add` and `merge` of loops/columns.h, and the inputs have packed rows.
//
// reduce_sequences(op, offsets, x) then stores each result:
//
//   void finish(int64_t b, Range rows, int64_t col, State) const;   `rows` has a negative size if the offsets are bad
//
// map_sequences(op, offsets, out, in...) instead computes each element of `out` from its column's result:
//
//   State settled(State) const;                                     prepares the result, once for all the rows
//   Value result(State, Value... in) const;
#pragma once

#include "loops/columns.h"

#ifdef __CUDACC__
#include "sequence/segmented_cuda.cuh"
#else
#include "sequence/segmented_cpu.h"
#endif
