// The gradients of many parameters in two launches: one for the GEMMs, and one that adds up all partial sums.
#include "common/operands.h"
#include "gemm/gemm.h"
#include "loops/jobs.h"

#ifdef __CUDACC__
#include "optim/grouped_gemm.cuh"
#endif

namespace nerv {
namespace {

// `out` is the sum of `count` matrices that lie `stride` apart.
template <class A>
struct SumJob {
  static constexpr int N = kItemLanes<A>;
  using Sums = VectorSums<A, N>;
  const A* terms;
  A* out;
  int64_t stride, term_row_stride, out_row_stride, items;
  int count, cols;
  Sums sums;

  SumJob(const View<const A>& first, int64_t count, int64_t stride, const View<A>& out)
      : terms(first.data),
        out(out.data),
        stride(stride),
        term_row_stride(first.row_stride),
        out_row_stride(out.row_stride),
        items(out.rows * ceil_div(out.cols, N)),
        count(count),
        cols(out.cols),
        sums(count) {
    NERV_CHECK(first.col_stride == 1 && out.col_stride == 1 && std::max(items * N, count) <= INT32_MAX,
               "partial sums and their gradient need contiguous rows, and under 2^31 elements");
  }

  int64_t tiles() const { return ceil_div(items, sums.vectors()); }

  NERV_HD void operator()(int64_t tile, void* scratch) const {
    const int first = tile * sums.vectors(), per_row = ceil_div(cols, N);
    const auto row = [&](int v) { return (first + v) / per_row; };
    const auto col = [&](int v) { return (first + v) % per_row * N; };
    sums.run(
        std::min<int64_t>(items - first, sums.vectors()), count, stride, scratch,
        [&](int v) {
          return typename Sums::template Terms<A>{terms + row(v) * term_row_stride + col(v), cols - col(v)};
        },
        [&](int v, const auto& sum) { write(out + row(v) * out_row_stride + col(v), sum, cols - col(v)); });
  }
};

#ifdef __CUDACC__

// Launches the GEMMs of these indices, and adds the jobs that sum their splits. The result holds those splits.
template <class T>
loops::Workspace<float> multiply_together(const std::vector<size_t>& indices, const TensorList& xs,
                                          const TensorList& grads, const TensorList& outs,
                                          std::vector<SumJob<float>>& sums) {
  using Job = tiled::GradientGemm<T>;
  std::vector<Job> jobs;
  for (const size_t i : indices) {
    const View<float> out = outs[i].view<float>();
    jobs.push_back({Job::Operand::source(xs[i].view<const T>(), true),
                    Job::Operand::source(grads[i].view<const T>(), true), out, out.rows * out.row_stride});
  }
  tiled::choose_splits(jobs);
  int64_t size = 0;
  for (const Job& job : jobs) size += job.splits() > 1 ? job.splits() * job.split_stride : 0;
  loops::Workspace<float> workspace(size);
  float* next = workspace.data();
  for (Job& job : jobs) {
    if (job.splits() == 1) continue;
    const View<float> out = job.out;
    job.out.data = std::exchange(next, next + job.splits() * job.split_stride);
    sums.emplace_back(job.out, job.splits(), job.split_stride, out);
  }
  tiled::grouped_gemm(jobs);
  return workspace;
}

template <class T>
bool suits_grouped_gemm(const Tensor& x, const Tensor& grad, const Tensor& out) {
  return current_gpu().has_mma && x.dtype() == dtype_of<T>() && out.dtype() == Dtype::kFloat32 && x.numel() > 0 &&
         grad.numel() > 0 && tiled::has_aligned_rows(x.view<const T>()) &&
         tiled::has_aligned_rows(grad.view<const T>()) && tiled::has_aligned_rows(out.view<float>());
}

#endif

// outs[i] = xs[i]^T @ terms[i] or, where xs[i] is absent, the sum of the rows of terms[i].
void parameter_gradients(const TensorList& xs, const TensorList& terms, const TensorList& outs, bool tf32) {
  NERV_CHECK(xs.size() == outs.size() && terms.size() == outs.size(), "the three lists must be equally long");
  if (outs.empty()) return;
  dispatch<float, double>(outs[0], [&](auto type) {
    using A = typename decltype(type)::type;
    std::vector<SumJob<A>> sums;
    std::vector<size_t> in_tf32, in_bf16;
    for (size_t i = 0; i < outs.size(); ++i) {
      const Tensor &x = xs[i], &out = outs[i];
      const Shape shape = matrix_shape("terms", terms[i]);
      NERV_CHECK(out, "gradient ", i, " is absent");
      check_apart(out, {&x, &terms[i]});
      check_shape("x", x, {shape.rows, matrix_shape("out", out).rows});
      const View<A> result = matrix<A>("out", out, {x ? x.size(1) : 1, shape.cols});
      if (!x)
        sums.emplace_back(terms[i].view<const A>(), shape.rows, terms[i].stride(0), result);
#ifdef __CUDACC__
      else if (suits_grouped_gemm<BFloat16>(x, terms[i], out))
        in_bf16.push_back(i);
      else if (tf32 && suits_grouped_gemm<float>(x, terms[i], out))
        in_tf32.push_back(i);
#endif
      else
        gemm(x.transposed(), terms[i], out, 1, 0, tf32);
    }
#ifdef __CUDACC__
    if constexpr (std::is_same_v<A, float>) {
      const auto splits = std::pair(multiply_together<float>(in_tf32, xs, terms, outs, sums),
                                    multiply_together<BFloat16>(in_bf16, xs, terms, outs, sums));
      return for_jobs(sums, SumJob<A>::Sums::kScratchBytes);
    } else
#endif
      for_jobs(sums, SumJob<A>::Sums::kScratchBytes);
  });
}

}  // namespace

NERV_OP(parameter_gradients);

}  // namespace nerv
