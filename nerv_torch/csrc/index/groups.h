// Inverts an index: for each row of a table, the positions that refer to it, in rising order. It is a counting sort.
#pragma once

#include "common/offsets.h"
#include "loops/values.h"

namespace nerv {

// The positions that name row r are `order[groups[r].begin]` to `order[groups[r].end - 1]`.
struct Groups {
  Range* groups;
  int64_t* order;
};

// An index of `count` positions into `height` rows.
struct RowIndex {
  Cells idx;
  int64_t count, height;
  Fault fault;

  // Calls `body(row)`, unless the row is a bad one, which is reported.
  template <class Body>
  NERV_HD void with_row(int64_t position, const Body& body) const {
    const int64_t row = idx.index(position);
    if (fault.within(row, height)) body(row);
  }
};

}  // namespace nerv

#ifdef __CUDACC__
#include "index/groups_cuda.cuh"
#else

namespace nerv {

inline int64_t order_size(const RowIndex& index) { return index.count; }

inline void fill_groups(const RowIndex& index, Groups out) {
  std::fill_n(out.groups, index.height, Range{0, 0});
  for (int64_t at = 0; at < index.count; ++at) index.with_row(at, [&](int64_t row) { ++out.groups[row].end; });
  for (int64_t row = 0, used = 0; row < index.height; ++row) used += std::exchange(out.groups[row], {used, used}).end;
  for (int64_t at = 0; at < index.count; ++at)
    index.with_row(at, [&](int64_t row) { out.order[out.groups[row].end++] = at; });
}

}  // namespace nerv

#endif

namespace nerv {

class GroupedIndex {
 public:
  GroupedIndex(const Tensor& idx, int64_t count, int64_t height) {
    const RowIndex index{index_cells("idx", idx, count), count, height, Fault("index")};
    storage_ = idx.new_empty({2 * height + order_size(index)}, Dtype::kInt64);
    view_ = {static_cast<Range*>(storage_.address()), storage_.data<int64_t>() + 2 * height};
    fill_groups(index, view_);
  }

  Groups view() const { return view_; }

 private:
  Tensor storage_;
  Groups view_;
};

}  // namespace nerv
