// Momentum, decay, update and the low-precision copy, in one pass over a weight.
#include "update/momentum.h"

#include "loops/map.h"

namespace nerv {
namespace {

template <class A>
struct Momentum {
  StoredRule stored;
  Rule<A> rule;

  NERV_HD void prepare() { rule = stored.fetch<A>(); }

  NERV_HD std::array<A, 3> operator()(A grad, A weight, A velocity) const {
    const A v = rule.velocity(velocity, grad), w = rule.active ? rule.weight(weight, v) : weight;
    return {w, rule.active ? v : velocity, w};
  }
};

}  // namespace

void momentum_update(const Tensor& grad, const Tensor& weight, const Tensor& velocity, const OptionalTensor& copy,
                     const Tensor& rule, bool decay, const OptionalTensor& guard) {
  const Shape shape = matrix_shape("weight", weight);
  check_apart(weight, {&grad, &velocity, &copy});
  check_apart(velocity, {&grad, &copy});
  check_apart(copy, {&grad});
  dispatch_mixed(grad, weight, [&](auto grad_type, auto type) {
    using T = typename decltype(type)::type;
    map(Momentum<Acc<T>>{StoredRule(rule, guard, decay), {}},
        list(weight.view<T>(), matrix<T>("velocity", velocity, shape), matrix<BFloat16>("copy", copy, shape)),
        matrix<const typename decltype(grad_type)::type>("grad", grad, shape), weight.view<const T>(),
        velocity.view<const T>());
  });
}

NERV_OP(momentum_update);

}  // namespace nerv
