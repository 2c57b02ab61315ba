// An embedding's rows, with its padding and the dropout after it.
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

}  // namespace

NERV_OP(look_up_rows);

}  // namespace nerv
