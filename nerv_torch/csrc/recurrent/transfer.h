// The copies around a time loop: casting, padding, transposing, masking, filling and summing, all in one launch.
#pragma once

#include <array>

#include "common/fault.h"
#include "common/tensor.h"
#include "recurrent/schedule.h"

namespace nerv::recurrent {

// [slabs, rows, cols] of any floating type with any strides. A slab is a gate or a time step.
struct Grid {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  std::array<int64_t, 3> size{}, stride{};

  // A sequence [T, B, D] as it is, and a matrix or vector with its first axis cut into `slabs`. Absent gives empty.
  static Grid of(const Tensor& tensor, int64_t slabs = 1);

  template <class T>
  static Grid of(const View<T>& m, int64_t slabs = 1) {
    const int64_t rows = slabs ? m.rows / slabs : 0;
    return {m.data, dtype_of<T>(), {slabs, rows, m.cols}, {rows * m.row_stride, m.row_stride, m.col_stride}};
  }

  Grid slab(int64_t index) const { return part(0, index, 1); }
  Grid columns(int64_t first, int64_t count) const { return part(2, first, count); }
  Grid part(int axis, int64_t first, int64_t count) const;

  // The same memory, with the slabs stacked as one matrix. False if no one row stride describes it.
  bool stacks() const { return size[0] == 1 || size[1] == 1 || stride[0] == size[1] * stride[1]; }
  View<char> stacked() const {
    return {static_cast<char*>(data), size[0] * size[1], size[2], stride[size[1] == 1 ? 0 : 1], stride[2]};
  }
};

enum class Rule {
  kCopy,          // zero where the source has no such element
  kLiveSteps,     // also zero at the steps past a stream's length
  kState,         // a plain copy, but a stream with a bad length is reported and becomes NaN
  kInitialState,  // the same, and zero for a stream that starts afresh
  kSumOfRows,     // the target's one row is the sum of the source's
  kZeros,         // for `Transfers::fill`
  kUnwritten,     // the same with every bit set, which the persistent kernel takes for "not yet published"
};

struct Transfer {
  Grid to, from;
  Rule rule;
  bool transposes, aligned_to, aligned_from;  // aligned: every row is contiguous and starts on 16 bytes
  uint32_t tiles_across, tiles_down;          // of a slab
};

// Transfers that are independent of each other, and whose sources are ready: `add` may already run some.
struct Transfers {
  static constexpr int kCapacity = 16;

  explicit Transfers(const Schedule& schedule) : schedule(schedule) {}
  void add(Grid to, Grid from, Rule rule = Rule::kCopy);
  // For a whole buffer of the loops' own.
  template <class T>
  void fill(const View<T>& buffer, Rule rule) {
    const int64_t size = buffer.rows * buffer.cols;
    add(Grid::of(View<T>{buffer.data, 1, size, size}), Grid(), rule);
  }
  // Launches what has been added, and starts an empty list.
  void run();

  uint32_t ends[kCapacity] = {};  // the number of tiles up to and including each job
  int count = 0;
  bool wide = false;  // some job has float64
  Schedule schedule;
  Fault bad_length{"length"};
  Transfer jobs[kCapacity];
};

enum class Toward { kSteps, kSpare };

// For a packed batch: copies between a history's spare rows and the row of each stream's first step. A stream of
// length zero has none, and keeps its spare row.
void copy_first_rows(const Schedule& schedule, void* history, int64_t row_bytes, Toward toward);

}  // namespace nerv::recurrent
