// A mini-batch from a pool of unspliced frames: gathered, spliced, rearranged and normalised in one pass.
#include "common/operands.h"
#include "loops/gather.h"

namespace nerv {
namespace {

// A run is one frame or, rearranged, one feature through all the frames.
template <class S, bool kRearranged>
struct Splice : GatherOp {
  using A = Acc<S>;
  View<const S> frames;
  Cells index;
  int64_t context;
  const A *shift, *scale;
  Fault fault;

  // Offsets from the centre are clamped to [back, ahead].
  struct Run {
    const S* centre;  // null if the index is bad
    int back, ahead;
    int64_t first_col;
  };

  NERV_HD Run row(int64_t r) const {
    const int64_t centre = index.index(r, 0), first = index.index(r, 1), last = index.index(r, 2);
    if (!fault.within(first, frames.rows) || !fault.within(last, frames.rows)) return {};
    if (centre < first || centre > last) return fault.report(centre, first, last + 1), Run{};
    return {frames.row(centre), static_cast<int>(std::max(first - centre, -context)),
            static_cast<int>(std::min(last - centre, context)), 0};
  }

  NERV_HD const S* frame(const Run& run, int64_t number) const {
    return run.centre + clamp(static_cast<int>(number - context), run.back, run.ahead) * frames.row_stride;
  }

  NERV_HD Run run(Run row, int64_t j) const {
    if (row.centre) row.centre = kRearranged ? row.centre + j : frame(row, j);
    row.first_col = j * (kRearranged ? 2 * context + 1 : frames.cols);
    return row;
  }

  NERV_HD A element(const Run& run, int64_t i) const {
    if (!run.centre) return not_a_number<A>();
    A value = static_cast<A>(kRearranged ? *frame(run, i) : run.centre[i]);
    if (shift) value += shift[run.first_col + i];
    return scale ? value * scale[run.first_col + i] : value;
  }
};

void splice_batch(const Tensor& frames, const Tensor& index, int64_t context, bool rearrange,
                  const OptionalTensor& shift, const OptionalTensor& scale, const Tensor& out) {
  NERV_CHECK(0 <= context && context < 1 << 30, "context must be in [0, 2^30), got ", context);
  const int64_t features = matrix_shape("frames", frames).cols;
  const Shape shape{matrix_shape("index", index).rows, features * (2 * context + 1)};
  const Cells rows = matrix_cells("index", index, {shape.rows, 3});
  vector_stride("shift", shift, shape.cols), vector_stride("scale", scale, shape.cols);
  NERV_CHECK(shift.is_contiguous() && scale.is_contiguous(), "shift and scale must be contiguous");
  check_apart(out, {&frames, &index, &shift, &scale});
  const PackedRows pool(frames);
  dispatch_mixed(out, frames, [&](auto type, auto frame_type) {
    using S = typename decltype(frame_type)::type;
    const auto run = [&](auto rearranged) {
      const Splice<S, decltype(rearranged)::value> op{
          {}, pool.view<S>(), rows, context, shift.data<Acc<S>>(), scale.data<Acc<S>>(), Fault("frame")};
      gather(op, matrix<typename decltype(type)::type>("out", out, shape), rearrange ? 2 * context + 1 : features);
    };
    rearrange ? run(std::true_type{}) : run(std::false_type{});
  });
}

}  // namespace

NERV_OP(splice_batch);

}  // namespace nerv
