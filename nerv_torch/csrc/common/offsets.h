// The sequences of a ragged batch: sequence b is rows [offsets[b], offsets[b + 1]).
#pragma once

#include <algorithm>

#include "common/operands.h"

namespace nerv {

struct Range {
  int64_t begin, end;
  NERV_HD int64_t size() const { return end - begin; }
};

// The sequence that holds some row.
struct Owner : Range {
  int64_t number;
};

// The first position in [low, high) at which `below(position)` is false, or `high`.
template <class Below>
NERV_HD int64_t partition_point(int64_t low, int64_t high, const Below& below) {
  while (low < high) {
    const int64_t middle = (low + high) >> 1;
    if (below(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Caches the result of a search. A CPU thread goes through rows in order, with its own copy of the op, so a row nearly
// always lies in the same interval as the previous row, or in the next. A GPU always searches.
class LastFound {
 public:
  // The last of `count` intervals for which `started` is true. `search()` finds it with no help from the cache.
  template <class Started, class Search>
  NERV_HD int64_t find(int64_t count, const Started& started, const Search& search) const {
#ifdef __CUDACC__
    return search();
#else
    const auto ended = [&] { return last_ + 1 < count && started(last_ + 1); };
    if (ended() ? (++last_, ended()) : !started(last_)) last_ = search();
    return last_;
#endif
  }

#ifndef __CUDACC__
 private:
  mutable int64_t last_ = 0;
#endif
};

// Offsets live on the device, so it is the kernels that check them: they must rise from 0 to the number of rows.
class Offsets {
 public:
  // With no tensor, all rows are one sequence.
  Offsets(const Tensor& offsets, int64_t rows)
      : data_(offsets.data<const int64_t>()), rows_(rows), count_(offsets ? offsets.numel() - 1 : 1), fault_("offset") {
    NERV_CHECK(!offsets || (offsets.dim() == 1 && count_ >= (rows > 0)),
               "offsets must be a vector that runs from 0 to ", rows, ", got ", offsets);
    stride_ = offsets ? offsets.stride(0) : 0;
    sequences_per_row_ = float(count_) / std::max<int64_t>(rows, 1);
    if (offsets && rows == 0) check_all_zero(offsets);
  }

  NERV_HD int64_t rows() const { return rows_; }
  NERV_HD int64_t count() const { return count_; }
  NERV_HD int64_t operator[](int64_t b) const { return data_ ? data_[b * stride_] : b * rows_; }

  // The rows of sequence b. If its offsets are bad, reports that and gives a range of negative size.
  NERV_HD Range sequence(int64_t b) const {
    const Range range{(*this)[b], (*this)[b + 1]};
    const bool good =
        within(range.begin, 0, b == 0 ? 0 : rows_) && within(range.end, b == count_ - 1 ? rows_ : range.begin, rows_);
    return good ? range : Range{0, -1};
  }

  // The number of the sequence that holds `row`, if the offsets are good.
  NERV_HD int64_t find(int64_t row) const {
    return last_.find(count_, [&](int64_t b) { return (*this)[b] <= row; }, [&] { return search(row); });
  }

  // The sequence that holds `row`, or a range of negative size. Calling this for every row checks every offset.
  NERV_HD Range around(int64_t row) const { return owner(row); }

  NERV_HD Owner owner(int64_t row) const {
    bool good = true;
    for (int64_t b = row; b < count_; b += rows_) good &= sequence(b).size() >= 0;
    const int64_t number = find(row);
    const Range range = sequence(number);
    return {good && range.begin <= row && row < range.end ? range : Range{0, -1}, number};
  }

 private:
  // With no rows, no kernel would look at the offsets.
  static void check_all_zero(const Tensor& offsets);

  // An interpolation search, since a GPU block stalls on this chain of dependent loads. A guess from the mean length is
  // corrected twice, and a galloping search goes on from there. At worst that takes twice the loads of a binary search.
  NERV_HD int64_t search(int64_t row) const {
    const auto moved = [&](int64_t b, float frames) {
      const auto step = static_cast<int64_t>(clamp(frames * sequences_per_row_, -0x1p60f, 0x1p60f));
      return std::max<int64_t>(std::min(b + step, count_ - 1), 0);
    };
    const auto starts_by_row = [&](int64_t b) { return (*this)[b] <= row; };
    int64_t low = moved(0, row);
    for (int correction = 0; correction < 2; ++correction) low = moved(low, float(row) - float((*this)[low]));
    int64_t high = low + 1;
    for (int64_t step = 1; low > 0 && !starts_by_row(low); step *= 2)
      high = low, low = std::max<int64_t>(low - step, 0);
    for (int64_t step = 1; high < count_ && starts_by_row(high); step *= 2)
      low = high, high = std::min(high + step, count_);
    return partition_point(low + 1, high, starts_by_row) - 1;
  }

  NERV_HD bool within(int64_t offset, int64_t lowest, int64_t highest) const {
    const bool good = lowest <= offset && offset <= highest;
    if (!good) fault_.report(offset, lowest, highest + 1);
    return good;
  }

  const int64_t* data_;
  int64_t stride_, rows_, count_;
  float sequences_per_row_;
  Fault fault_;
  LastFound last_;
};

}  // namespace nerv
