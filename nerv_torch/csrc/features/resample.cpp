// Rows of audio gathered from a pool of samples, each at its own speed, through a polyphase filter.
//
// A row of `hop` samples is made of `taken` ones, a whole number, so an output's phase depends only on its column.
#include "common/operands.h"
#include "loops/gather.h"

namespace nerv {
namespace {

constexpr int kTaps = 32;

struct ResampleRows : GatherOp {
  static constexpr bool kLongSums = true;
  View<const float> samples, filters;
  View<const int64_t> index;
  int hop;
  Fault fault;

  struct Row {
    const float *samples, *filter;  // with no filter, the row is a copy. With no samples, it is `fill`
    int taken;
    float fill;
  };

  NERV_HD Row run(int64_t row, int64_t) const {
    const int64_t start = index(row, 0), taken = index(row, 1), filter = index(row, 2);
    if (taken == 0) return {};
    const int64_t last_start = samples.cols - taken - kTaps;
    if (!fault.within(taken, 4 * hop) || !fault.within(filter, filters.rows / hop) ||
        !fault.within(start - kTaps / 2, last_start > 0 ? last_start : 0)) {
      return {nullptr, nullptr, 0, not_a_number<float>()};
    }
    return {samples.data + start, taken == hop ? nullptr : filters.row(filter * hop), int(taken), 0};
  }

  NERV_HD float element(const Row& row, int64_t j) const {
    if (!row.filter) return row.samples ? row.samples[j] : row.fill;
    const float* const x = row.samples + int(j) * row.taken / hop - (kTaps / 2 - 1);
    const float* const weights = row.filter + j * filters.row_stride;
#ifdef __CUDACC__
    float sum = 0;
    NERV_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) sum += x[tap] * weights[tap * int(filters.col_stride)];
    return sum;
#else
    return simd_reduce<kSimdStep<float> >(
        kTaps, 0.f, [&](auto tap) { return x[tap] * weights[tap]; }, [](auto a, auto b) { return a + b; });
#endif
  }
};

// Each row of `index` is int64 (first sample, samples taken, filter); with none taken, the row is zeros. Row
// `filter * hop + j` of `filters` has column j's weights, for the 32 samples around its position. They must be adjacent
// on the CPU. A GPU reads them faster if the columns are.
void resample_rows(const Tensor& samples, const Tensor& index, const Tensor& filters, const Tensor& out) {
  const auto [rows, hop] = matrix_shape("out", out);
  const int64_t phases = matrix_shape("filters", filters).rows;
  NERV_CHECK(samples.dim() == 1 && samples.is_contiguous(), "expected a contiguous vector of samples, got ", samples);
  NERV_CHECK(0 < hop && hop <= 1 << 14 && phases % hop == 0, filters, " has no filters for ", out);
  NERV_CHECK(filters.device() >= 0 || filters.stride(1) == 1, "the taps of ", filters, " must be adjacent");
  check_apart(out, {&samples, &index, &filters});
  dispatch<float, double>(out, [&, rows = rows, hop = hop](auto type) {
    using T = typename decltype(type)::type;
    const ResampleRows op{{},
                          samples.view<const float>(),
                          matrix<const float>("filters", filters, {phases, kTaps}),
                          matrix<const int64_t>("index", index, {rows, 3}),
                          int(hop),
                          Fault("index")};
    gather(op, out.view<T>(), hop);
  });
}

}  // namespace

NERV_OP(resample_rows);

}  // namespace nerv
