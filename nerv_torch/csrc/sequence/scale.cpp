// Every frame of sequence b times scale[b].
#include "common/offsets.h"
#include "sequence/scaled.h"

namespace nerv {
namespace {

template <class T>
struct ScaleSequences : ScaledGather {
  View<const T> x;
  Offsets offsets;
  Cells scale;

  NERV_HD Scaled<T> run(int64_t row, int64_t) const {
    const Owner own = offsets.owner(row);
    return own.size() < 0 ? Scaled<T>::bad() : Scaled<T>{x.row(row), scale.get<Acc<T>>(own.number)};
  }
};

void sequence_scale(const Tensor& x, const Tensor& offsets, const Tensor& scale, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  const Offsets sequences(offsets, shape.rows);
  NERV_CHECK(is_floating(scale), "scale must be floating, got ", scale);
  const Cells factors = column_cells("scale", scale, sequences.count());
  check_apart(out, {&x, &offsets, &scale});
  const PackedRows frames(x);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    gather(ScaleSequences<T>{{}, frames.view<T>(), sequences, factors}, matrix<T>("out", out, shape), shape.cols);
  });
}

}  // namespace

NERV_OP(sequence_scale);

}  // namespace nerv
