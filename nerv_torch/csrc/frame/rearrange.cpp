// Transposes each row from [step, features] to [features, step], so that a feature's neighbours in time lie together.
#include "common/operands.h"
#include "loops/gather.h"

namespace nerv {
namespace {

template <class T>
struct Rearrange : GatherOp {
  View<const T> x;
  int64_t frame_stride;

  NERV_HD const T* run(int64_t row, int64_t feature) const { return &x(row, feature); }
  NERV_HD T element(const T* first, int64_t frame) const { return first[frame * frame_stride]; }
};

void rearrange_frm(const Tensor& x, int64_t step, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  NERV_CHECK(step > 0 && shape.cols % step == 0, "step ", step, " does not divide the columns of ", x);
  check_apart(out, {&x});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const View<const T> in = x.view<const T>();
    gather(Rearrange<T>{{}, in, shape.cols / step * in.col_stride}, matrix<T>("out", out, shape), step);
  });
}

}  // namespace

NERV_OP(rearrange_frm);

}  // namespace nerv
