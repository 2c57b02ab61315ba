// Momentum, decay, update and the low-precision copy, in one pass over a weight.
#include "update/momentum.h"

#include "common/fault.h"
#include "loops/map.h"

namespace nerv {
namespace {

template <class A, bool kSetsFlag = true>
struct Momentum {
  StoredRule stored;
  Rule<A> rule;

  NERV_HD void prepare() { rule = stored.fetch<A>(); }

  NERV_HD std::array<A, 3> operator()(A grad, A weight, A velocity) const {
    const A v = rule.template velocity<kSetsFlag>(velocity, grad);
    const A w = rule.active ? rule.weight(weight, v) : weight;
    return {w, rule.active ? v : velocity, w};
  }
};

template <class G>
bool all_finite(const G* values, int64_t count) {
  using Bits = std::conditional_t<sizeof(Acc<G>) == 8, int64_t, int32_t>;
  Bits nans = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Acc<G> x = values[i];
    nans |= nerv::bit_cast<Bits>(x - x);  // +0, or NaN
  }
  return nans == 0;
}

template <class G, class T>
void apply(const StoredRule& rule, View<const G> grad, View<T> weight, View<T> velocity, View<BFloat16> copy) {
  const auto run = [&](const auto& f, int64_t row, int64_t count) {
    const auto rows = [&](auto view) { return view ? view.block(row, 0, count, view.cols) : view; };
    map(f, list(rows(weight), rows(velocity), rows(copy)), rows(grad), View<const T>(rows(weight)),
        View<const T>(rows(velocity)));
  };
#ifdef __CUDACC__
  run(Momentum<Acc<T>>{rule, {}}, 0, grad.rows);
#else
  if (grad.col_stride != 1) return run(Momentum<Acc<T>>{rule, {}}, 0, grad.rows);
  // A loop that may set the flag is not vectorised. So each block of the gradient is checked afterwards, in the cache.
  const int64_t block = ceil_div(kGrain / 2, std::max<int64_t>(grad.cols, 1));
  parallel_for(grad.rows, 2 * block, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += block) {
      const int64_t count = std::min(block, end - first);
      run(Momentum<Acc<T>, false>{rule, {}}, first, count);
      for (int64_t row = first; row < first + count; ++row) {
        if (!all_finite(grad.row(row), grad.cols)) rule.fetch<Acc<T>>().set_flag();
      }
    }
  });
#endif
}

struct Report {
  Fault fault;

  NERV_HD double operator()(double flag) const {
    fault.within(flag != 0, 1);
    return 0;
  }
};

// Raises the flag of a rule as an error, with no wait for the GPU, and clears it.
void check_gradient_flag(const Tensor& flag) {
  map(Report{Fault("a gradient was not finite, and counted as zero: the flag")}, flag.view<double>(),
      flag.view<const double>());
}

}  // namespace

void momentum_update(const Tensor& grad, const Tensor& weight, const Tensor& velocity, const OptionalTensor& copy,
                     const Tensor& rule, bool decay, const OptionalTensor& guard) {
  const Shape shape = matrix_shape("weight", weight);
  check_apart(weight, {&grad, &velocity, &copy});
  check_apart(velocity, {&grad, &copy});
  check_apart(copy, {&grad});
  dispatch_mixed(grad, weight, [&](auto grad_type, auto type) {
    using T = typename decltype(type)::type;
    apply(StoredRule(rule, guard, decay), matrix<const typename decltype(grad_type)::type>("grad", grad, shape),
          weight.view<T>(), matrix<T>("velocity", velocity, shape), matrix<BFloat16>("copy", copy, shape));
  });
}

NERV_OP(momentum_update);
NERV_OP(check_gradient_flag);

}  // namespace nerv
