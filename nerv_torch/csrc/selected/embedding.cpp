// An embedding's rows, with its padding and the dropout after it, and the sort of a few ids for update_selected.
#include "elementwise/dropout.h"
#include "loops/jobs.h"

namespace nerv {
namespace {

template <class T, class W, class A = Acc<T>>
struct LookUp {
  static constexpr int N = kItemLanes<W>;
  ItemGrid<N, 1> grid;
  View<const W> table;
  View<const int64_t> ids;
  View<const bool> valid;
  DropoutMask<A> dropout;
  View<T> out;
  Fault fault;

  int64_t tiles() const { return grid.tiles(); }

  NERV_HD void operator()(int64_t tile, void*) const {
    DropoutMask<A> mask = dropout;
    mask.prepare();
    block_for(grid.items(tile), [&](int number) {
      const auto at = grid.item(tile, number);
      const int64_t id = ids(at.row, 0);
      const bool is_padding = !valid(at.row, 0);
      T* const to = out.row(at.row) + at.col;
      if (is_padding || !fault.within(id, table.rows))
        return write(to, all_lanes<N>(is_padding ? 0 : not_a_number<A>()), at.count);
      const auto row = read<N>(table.row(id) + at.col, at.count);
      auto values = lanes<N>([&](int k) { return A(row[k]); });
      if (mask) each_lane<N>([&](int k) { values.at[k] *= mask.factor(at.row * out.cols + at.col + k); });
      write(to, values, at.count);
    });
  }
};

// A rank sort: an id's place is the number of those that come before it. A tile ranks kRanked of them, each in parts.
struct RankIds {
  static constexpr int kMostIds = 4096, kRanked = 32, kParts = kTileItems / kRanked;
  View<const int64_t> ids;
  View<const bool> valid;
  int count, per_row;
  int32_t* sorted;
  int64_t* order;

  struct Scratch {
    int32_t keys[kMostIds];
    int earlier[kParts][kRanked];
  };

  int64_t tiles() const { return ceil_div(count, +kRanked); }

  NERV_HD void operator()(int64_t tile, void* memory) const {
    Scratch& scratch = *static_cast<Scratch*>(memory);
    const int first = tile * kRanked, each = ceil_div(count, +kParts);
    block_for<8>(
        count,
        [&](int at) {
          const int row = per_row == 1 ? at : at / per_row;
          const int64_t id = ids(row, at - row * per_row);
          return valid(row, 0) & (0 <= id) & (id < INT32_MAX) ? int(id) : -1;
        },
        [&](int at, int key) { scratch.keys[at] = key; });
    block_for(kTileItems, [&](int item) {
      const int part = item / kRanked, own = std::min(first + item % kRanked, count - 1), key = scratch.keys[own];
      const int stop = std::min((part + 1) * each, count);
      int earlier = 0;
      for (int at = part * each; at < stop; ++at) earlier += scratch.keys[at] < key + (at < own);
      scratch.earlier[part][item % kRanked] = earlier;
    });
    block_for(std::min(count - first, +kRanked), [&](int i) {
      int place = 0;
      for (int part = 0; part < kParts; ++part) place += scratch.earlier[part][i];
      sorted[place] = scratch.keys[first + i], order[place] = first + i;
    });
  }
};

// Row r of `out` is row ids[r] of the table, or zeros where `valid` is false.
void look_up_rows(const Tensor& table, const Tensor& ids, const Tensor& valid, double rate, const OptionalTensor& state,
                  int64_t salt, const Tensor& out) {
  const Shape shape = matrix_shape("out", out), column{shape.rows, 1};
  check_shape("weight", table, {matrix_shape("weight", table).rows, shape.cols});
  check_apart(out, {&table, &ids});
  const PackedRows rows(table);
  dispatch_mixed(out, table, [&](auto type, auto table_type) {
    using T = typename decltype(type)::type;
    using W = typename decltype(table_type)::type;
    NERV_CHECK(out.view<T>().col_stride == 1, "the result needs contiguous rows, got ", out);
    for_job(LookUp<T, W>{{shape.rows, shape.cols},
                         rows.view<W>(),
                         every_col<int64_t>("ids", ids, column),
                         every_col<bool>("valid", valid, column),
                         {rate, state, salt},
                         out.view<T>(),
                         Fault("index")});
  });
}

// A stable sort of up to 4,096 ids [R, K] in one launch. Those of a row that is not `valid` become -1.
void sort_few_ids(const Tensor& ids, const Tensor& valid, const Tensor& sorted, const Tensor& order) {
  const Shape shape = matrix_shape("ids", ids);
  const int64_t count = ids.numel();
  NERV_CHECK(count <= RankIds::kMostIds, "there are too many ids in ", ids);
  NERV_CHECK(sorted.has_shape({count}) && order.has_shape({count}) && sorted.is_contiguous() && order.is_contiguous(),
             "expected two contiguous vectors as long as ", ids, ", got ", sorted, " and ", order);
  for_job(RankIds{ids.view<const int64_t>(), every_col<bool>("valid", valid, {shape.rows, 1}), int(count),
                  int(shape.cols), sorted.data<int32_t>(), order.data<int64_t>()},
          sizeof(RankIds::Scratch));
}

}  // namespace

NERV_OP(look_up_rows);
NERV_OP(sort_few_ids);

}  // namespace nerv
