// torch.optim.Adam and AdamW for many weights in one launch, with the gradient's scaling and the bfloat16 copies.
#include <array>

#include "common/logarithm.h"
#include "loops/jobs.h"
#include "optim/verdict.h"

namespace nerv {
namespace {

// The elements of `settings`, a float64 vector. The betas are given as -log(beta), so beta^n is one `decay`.
// kPenalty is Adam's weight decay, which joins the gradient, and kDecay is AdamW's.
enum Setting { kRate, kLogBeta1, kLogBeta2, kEpsilon, kPenalty, kDecay, kSettings };

template <class A>
struct Adam {
  A scale, epsilon, penalty, keep, fresh1, fresh2, step, root_correction;

  NERV_HD Adam(const double* settings, const double* verdict) {
    const A steps = verdict[kSteps], log1 = settings[kLogBeta1], log2 = settings[kLogBeta2];
    scale = verdict[kScale], epsilon = settings[kEpsilon], penalty = settings[kPenalty];
    keep = 1 - settings[kRate] * settings[kDecay];
    fresh1 = decay(log1).gone, fresh2 = decay(log2).gone;
    step = A(settings[kRate]) / decay(steps * log1).gone;
    root_correction = 1 / sqrt(decay(steps * log2).gone);
  }

  NERV_HD bool skips() const { return scale != scale; }

  NERV_HD void apply(A grad, A& weight, A& mean, A& square) const {
    const A g = grad * scale + penalty * weight;
    mean += fresh1 * (g - mean), square += fresh2 * (g * g - square);
    weight = weight * keep - step * mean / (sqrt(square) * root_correction + epsilon);
  }
};

template <class A>
struct AdamJob {
  static constexpr int N = kItemLanes<A>, kItemsPerThread = 2;
  ItemGrid<N, kItemsPerThread> grid;
  const double *settings, *verdict;
  const A* grad;
  A *weight, *mean, *square;  // all four have the same strides
  BFloat16* copy;
  int64_t stride, copy_stride;

  int64_t tiles() const { return grid.tiles(); }

  NERV_HD void operator()(int64_t tile, void*) const {
    const Adam<A> adam(settings, verdict);
    const auto load = [&](int number) {
      const auto item = grid.item(tile, number);
      const auto of = [&](const A* matrix) { return read<N>(matrix + item.row * stride + item.col, item.count); };
      return std::array{of(grad), of(weight), of(mean), of(square)};
    };
    block_for<kItemsPerThread>(grid.items(tile), load, [&](int number, const auto& old) {
      if (adam.skips()) return;
      const auto item = grid.item(tile, number);
      const int64_t at = item.row * stride + item.col;
      Lanes<A, N> w, m, v;
      each_lane<N>([&](int k) {
        w.at[k] = old[1][k], m.at[k] = old[2][k], v.at[k] = old[3][k];
        adam.apply(old[0][k], w.at[k], m.at[k], v.at[k]);
      });
      write(weight + at, w, item.count), write(mean + at, m, item.count), write(square + at, v, item.count);
      if constexpr (std::is_same_v<A, float>) {
        if (copy) write(copy + item.row * copy_stride + item.col, w, item.count);
      }
    });
  }
};

void adam_update(const TensorList& grads, const TensorList& weights, const TensorList& means, const TensorList& squares,
                 const TensorList& copies, const Tensor& settings, const Tensor& verdict) {
  for (const TensorList* list : {&grads, &means, &squares, &copies})
    NERV_CHECK(list->size() == weights.size(), "there are ", weights.size(), " weights, but a list of ", list->size());
  if (weights.empty()) return;
  dispatch<float, double>(weights[0], [&](auto type) {
    using A = typename decltype(type)::type;
    std::vector<AdamJob<A>> jobs;
    for (size_t i = 0; i < weights.size(); ++i) {
      const Shape shape = matrix_shape("weight", weights[i]);
      const int64_t stride = weights[i].stride(0);
      const auto data = [&](const char* name, const Tensor& tensor) {
        const View<A> m = matrix<A>(name, tensor, shape);
        NERV_CHECK(tensor && m.col_stride == 1 && (m.rows <= 1 || m.row_stride == stride), name,
                   " needs its weight's layout");
        return m.data;
      };
      const auto copy = matrix<BFloat16>("copy", copies[i], shape);
      NERV_CHECK(!copy || (copy.col_stride == 1 && sizeof(A) == 4), "a copy has contiguous rows and a float32 weight");
      jobs.push_back({{shape.rows, shape.cols},
                      numbers("settings", settings, kSettings),
                      numbers("verdict", verdict, kVerdictSize),
                      data("grad", grads[i]),
                      data("weight", weights[i]),
                      data("mean", means[i]),
                      data("square", squares[i]),
                      copy.data,
                      stride,
                      copy.row_stride});
    }
    for_jobs(jobs);
  });
}

}  // namespace

NERV_OP(adam_update);

}  // namespace nerv
