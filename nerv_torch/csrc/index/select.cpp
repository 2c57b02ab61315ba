// Rows chosen by number: from a matrix, or from the identity.
#include "common/operands.h"
#include "loops/gather.h"

namespace nerv {
namespace {

template <class T>
struct SelectRows : GatherOp {
  View<const T> x;
  Cells idx;
  Fault fault;

  NERV_HD Span<T> run(int64_t row, int64_t) const {
    const int64_t source = idx.index(row);
    return fault.within(source, x.rows) ? Span<T>::of(x.row(source)) : Span<T>::bad();
  }
};

template <class T>
struct OneHot : GatherOp {
  Cells labels, values;
  int64_t classes;
  Fault fault;

  struct Run {
    int64_t col;
    int short_col;  // or -1, for positions that come as an int
    T hot, cold;
  };

  NERV_HD Run run(int64_t row, int64_t) const {
    const int64_t label = labels.index(row);
    if (!fault.within(label, classes)) return {-1, -1, not_a_number<T>(), not_a_number<T>()};
    return {label, label <= INT32_MAX ? static_cast<int>(label) : -1,
            static_cast<T>(values ? values.get<Value<T>>(row) : 1), T(0)};
  }
  NERV_HD T element(const Run& run, int64_t col) const { return col == run.col ? run.hot : run.cold; }
  NERV_HD T element(const Run& run, int col) const { return col == run.short_col ? run.hot : run.cold; }
};

template <class T, class S>
void select_rows(const Tensor& x, const Tensor& idx, const Tensor& out) {
  const Shape shape{idx.numel(), matrix_shape("x", x).cols};
  check_apart(out, {&x, &idx});
  const PackedRows source(x);
  const SelectRows<S> op{{}, source.view<S>(), index_cells("idx", idx, shape.rows), Fault("index")};
  gather(op, matrix<T>("out", out, shape), shape.cols);
}

void copy_rows_by_idx(const Tensor& x, const Tensor& idx, const Tensor& out) {
  if (x.dtype() == Dtype::kInt64) return select_rows<int64_t, int64_t>(x, idx, out);
  if (x.dtype() == Dtype::kInt32) return select_rows<int32_t, int32_t>(x, idx, out);
  dispatch_mixed(out, x, [&](auto type, auto source_type) {
    select_rows<typename decltype(type)::type, typename decltype(source_type)::type>(x, idx, out);
  });
}

// Row r is zero but for `values[r]`, or 1, in column `labels[r]`.
void decompress(const Tensor& labels, const OptionalTensor& values, const Tensor& out) {
  const Shape shape = matrix_shape("out", out);
  NERV_CHECK(shape.cols > 0 || shape.rows == 0, "there are no classes for the labels ", labels);
  const Cells ids = index_cells("labels", labels, shape.rows), hot = column_cells("values", values, shape.rows);
  check_apart(out, {&labels, &values});
  dispatch<float, double, Half, BFloat16, int64_t>(out, [&](auto type) {
    using T = typename decltype(type)::type;
    gather(OneHot<T>{{}, ids, hot, shape.cols, Fault("label")}, out.view<T>(), shape.cols);
  });
}

}  // namespace

NERV_OP(copy_rows_by_idx);
NERV_OP(decompress);

}  // namespace nerv
