// Dropout on its own. Its backward pass is the same call on the gradient.
#include "elementwise/dropout.h"

#include "loops/map.h"

namespace nerv {
namespace {

template <class A>
struct Dropout {
  DropoutMask<A> mask;

  NERV_HD void prepare() { mask.prepare(); }
  NERV_HD A operator()(FlatIndex index, A x) const { return x * mask.factor(index.value); }
};

void dropout(const Tensor& x, double rate, const Tensor& state, int64_t salt, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  check_same_or_apart(out, {&x});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    map(Dropout<Acc<T>>{{rate, state, salt}}, matrix<T>("out", out, shape), x.view<const T>());
  });
}

}  // namespace

NERV_OP(dropout);

}  // namespace nerv
