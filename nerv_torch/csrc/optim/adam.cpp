// Updates that see the whole gradient first. Their numbers live on the device, so a captured graph follows them.
#include "common/logarithm.h"
#include "common/operands.h"
#include "loops/map.h"
#include "loops/tiles.h"

namespace nerv {
namespace {

// The elements of `verdict`, a float64 vector.
enum Verdict {
  kScale,  // what the gradient is multiplied by; NaN in a step that must change nothing
  kSteps,  // how many steps have been taken, this one included
  kVerdictSize,
};

NERV_HD bool finite(double x) { return x - x == 0; }

struct JudgeGradient {
  Cells norm;
  View<const double> guard;
  const double *rows, *clip_norm;
  double *verdict, *flag;

  NERV_HD void operator()(int64_t, void*) const {
    block_for(1, [&](int) {
      bool good_loss = true;
      for (int64_t i = 0; i < guard.rows; ++i) good_loss &= finite(guard(i, 0));
      const double divisor = rows && *rows > 1 ? *rows : 1, length = norm.get<double>(0) / divisor;
      const double shrink = *clip_norm / (length + 1e-6);  // as in torch.nn.utils.clip_grad_norm_
      const bool good = good_loss && finite(length);
      if (good_loss && !good) *flag = 1;
      verdict[kScale] = good ? (shrink < 1 ? shrink : 1) / divisor : not_a_number<double>();
      verdict[kSteps] += good;
    });
  }
};

// The elements of `settings`, a float64 vector. The betas are given as -log(beta), so beta^n is one `decay`.
enum Setting { kRate, kLogBeta1, kLogBeta2, kEpsilon, kPenalty, kKeep, kSettings };

template <class A>
struct Adam {
  const double *settings, *verdict;
  A scale, step, root_correction, fresh1, fresh2, epsilon, penalty, keep;

  NERV_HD void prepare() {
    const A steps = verdict[kSteps], log1 = settings[kLogBeta1], log2 = settings[kLogBeta2];
    scale = verdict[kScale], epsilon = settings[kEpsilon], penalty = settings[kPenalty], keep = settings[kKeep];
    fresh1 = decay(log1).gone, fresh2 = decay(log2).gone;
    step = A(settings[kRate]) / decay(steps * log1).gone;
    root_correction = 1 / sqrt(decay(steps * log2).gone);
  }

  NERV_HD std::array<A, 4> operator()(A grad, A weight, A mean, A square) const {
    const A g = grad * scale + penalty * weight;
    const A m = mean + fresh1 * (g - mean), v = square + fresh2 * (g * g - square);
    const A w = weight * keep - step * m / (sqrt(v) * root_correction + epsilon);
    const bool active = scale == scale;
    return {active ? w : weight, active ? m : mean, active ? v : square, active ? w : weight};
  }
};

double* numbers(const char* name, const Tensor& tensor, int64_t count) {
  NERV_CHECK(!tensor || (tensor.numel() == count && tensor.is_contiguous()), name, " must be ", count,
             " contiguous numbers, got ", tensor);
  return tensor.data<double>();
}

// From the norm of the summed gradient, finds the factor that makes it a mean over `rows` and clips it. A step is
// skipped if a value of `guard` is not finite. So is one whose norm is not, and that sets `flag`.
void judge_gradient(const Tensor& norm, const Tensor& guard, const OptionalTensor& rows, const Tensor& clip_norm,
                    const Tensor& verdict, const Tensor& flag) {
  const JudgeGradient op{column_cells("norm", norm, 1),
                         every_col<double>("guard", guard, {guard.numel(), 1}),
                         numbers("rows", rows, 1),
                         numbers("clip_norm", clip_norm, 1),
                         numbers("verdict", verdict, kVerdictSize),
                         numbers("flag", flag, 1)};
  for_tiles(op, 1);
}

// torch.optim.Adam and AdamW, with the gradient's scaling and the bfloat16 copy in the same pass.
void adam_update(const Tensor& grad, const Tensor& weight, const Tensor& mean, const Tensor& square,
                 const OptionalTensor& copy, const Tensor& settings, const Tensor& verdict) {
  const Shape shape = matrix_shape("weight", weight);
  check_apart(weight, {&grad, &mean, &square, &copy});
  check_apart(mean, {&grad, &square, &copy});
  check_apart(square, {&grad, &copy});
  dispatch<float, double>(weight, [&](auto type) {
    using T = typename decltype(type)::type;
    const View<T> w = weight.view<T>(), m = matrix<T>("mean", mean, shape), v = matrix<T>("square", square, shape);
    Adam<T> adam{};
    adam.settings = numbers("settings", settings, kSettings), adam.verdict = numbers("verdict", verdict, kVerdictSize);
    map(adam, list(w, m, v, matrix<BFloat16>("copy", copy, shape)), matrix<const T>("grad", grad, shape),
        View<const T>(w), View<const T>(m), View<const T>(v));
  });
}

}  // namespace

NERV_OP(judge_gradient);
NERV_OP(adam_update);

}  // namespace nerv
