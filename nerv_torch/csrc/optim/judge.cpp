// Decides from the whole gradient how an update scales it, and whether there is an update at all.
#include "loops/jobs.h"
#include "optim/verdict.h"

namespace nerv {
namespace {

constexpr int kSquaresPerTile = 4096;

template <class A>
struct SumSquares {
  const A* gradient;
  int64_t size;
  double* sums;  // one for each tile

  int64_t tiles() const { return ceil_div(size, kSquaresPerTile); }

  NERV_HD void operator()(int64_t tile, void*) const {
    const A* const values = gradient + tile * kSquaresPerTile;
    const int count = static_cast<int>(std::min<int64_t>(size - tile * kSquaresPerTile, +kSquaresPerTile));
    const A sum = block_sum<A>(count, [&](auto i) { return values[i] * values[i]; });
    block_for(1, [&](int) { sums[tile] = sum; });
  }
};

NERV_HD bool finite(double x) { return x - x == 0; }

struct Judge {
  const double* sums;
  int sum_count;
  View<const double> guard;
  const double *rows, *clip_norm;
  double *verdict, *flag;

  int64_t tiles() const { return 1; }

  NERV_HD void operator()(int64_t, void*) const {
    // These loads are in flight during the sum.
    const double count = rows ? *rows : 1, most = *clip_norm, steps = verdict[kSteps];
    const double squares = block_sum<double>(sum_count, [&](auto i) { return sums[i]; });
    block_for(1, [&](int) {
      bool good_loss = true;
      for (int64_t i = 0; i < guard.rows; ++i) good_loss &= finite(guard(i, 0));
      const double divisor = count > 1 ? count : 1, length = ::sqrt(squares) / divisor;
      const double shrink = most / (length + 1e-6);  // as in torch.nn.utils.clip_grad_norm_
      const bool good = good_loss && finite(length);
      if (good_loss && !good) *flag = 1;
      verdict[kScale] = good ? (shrink < 1 ? shrink : 1) / divisor : not_a_number<double>();
      verdict[kSteps] = steps + good;
    });
  }
};

// Finds the factor that makes the summed `gradient` a mean over `rows` and clips its norm. A step is skipped if a value
// of `guard` is not finite. So is one whose norm is not, and that sets `flag`.
void judge_gradient(const Tensor& gradient, const Tensor& guard, const OptionalTensor& rows, const Tensor& clip_norm,
                    const Tensor& verdict, const Tensor& flag) {
  NERV_CHECK(gradient.is_contiguous(), "the gradient must be contiguous, got ", gradient);
  const int64_t tiles = ceil_div(gradient.numel(), kSquaresPerTile);
  const Tensor sums = gradient.new_empty({tiles}, Dtype::kFloat64);
  const Judge judge{sums.data<double>(),
                    static_cast<int>(tiles),
                    every_col<double>("guard", guard, {guard.numel(), 1}),
                    numbers("rows", rows, 1),
                    numbers("clip_norm", clip_norm, 1),
                    numbers("verdict", verdict, kVerdictSize),
                    numbers("flag", flag, 1)};
  dispatch<float, double>(gradient, [&](auto type) {
    using A = typename decltype(type)::type;
    for_job(SumSquares<A>{gradient.data<const A>(), gradient.numel(), sums.data<double>()});
  });
  for_job(judge);
}

}  // namespace

NERV_OP(judge_gradient);

}  // namespace nerv
