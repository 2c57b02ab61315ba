#include "trellis/batch.h"

namespace nerv::trellis {
namespace {

const Tensor& checked(const Tensor& scores) {
  NERV_CHECK(scores.dim() == 3, "expected [frames, batch, classes], got ", scores);
  NERV_CHECK(scores.size(2) > 0, "there are no classes in ", scores);
  NERV_CHECK(scores.size(0) <= kLongest && scores.size(2) <= kLongest, scores, " has too many frames or classes");
  return scores;
}

NERV_INLINE int exchange(int* place, int value) {
#ifdef __CUDACC__
  return atomicExch(place, value);
#else
  return __atomic_exchange_n(place, value, __ATOMIC_RELAXED);
#endif
}

}  // namespace

Integers::Integers(const char* name, Cells cells)
    : data_(cells.data),
      row_stride_(cells.row_stride),
      col_stride_(cells.col_stride),
      is_int64_(cells.dtype == Dtype::kInt64) {
  NERV_CHECK(!cells || is_int64_ || cells.dtype == Dtype::kInt32, name, " must be int32 or int64, got ",
             name_of(cells.dtype));
}

Batch::Batch(const Tensor& scores, const Tensor& lengths, const Tensor& starts)
    : steps_(checked(scores).size(0)),
      streams_(scores.size(1)),
      width_(scores.size(2)),
      has_streams_(scores.size(1) > 0),
      is_ragged_(starts && !lengths),
      offsets_(is_ragged_ ? Offsets(starts, steps_) : Offsets(Tensor(), steps_)),
      bad_length_("input length"),
      bad_start_("start") {
  NERV_CHECK(!is_ragged_ || scores.size(1) == 1, "offsets need a single stream, got ", scores);
  count_ = is_ragged_ ? offsets_.count() : starts ? starts.numel() : scores.size(1);
  NERV_CHECK(count_ <= kLongest, "there are too many sequences: ", count_);
  lengths_ = Integers("the input lengths", lengths, count_);
  starts_ = Integers("starts", starts, starts.numel());
}

Scratch<int> Batch::find_owners(const Tensor& beside) {
  Scratch<int> scratch(beside, count_ > 0 && is_padded() ? 0 : rows());
  int* const owners = scratch.data();
  if (!owners) return scratch;
  fill_bytes(owners, 0xff, rows() * sizeof(int));
  const Fault overlap("the number of sequences that hold a frame:");
  for_each_group(count_, kWarp, [=, batch = *this] NERV_DEVICE(const Group& group, int64_t b) {
    const Sequence sequence = batch.sequence(b);
    group.each_scalar(sequence.frames, [&](int t) {
      if (exchange(owners + batch.slot(sequence) + t, b) >= 0 && !batch.is_ragged_) overlap.report(2, 0, 2);
    });
  });
  owners_ = owners;
  return scratch;
}

void Batch::check_rows(const char* name, const Tensor& tensor) const {
  const int64_t streams = streams_.value() * has_streams_;
  NERV_CHECK(tensor.has_shape({steps_, streams, width_}), name, " must have the shape [", steps_, ", ", streams, ", ",
             width_, "], got ", tensor);
  NERV_CHECK(tensor.stride(2) == 1 || width_ == 1 || rows() == 0, "the last axis of ", name, " must have stride 1");
}

AdjacentClasses::AdjacentClasses(const Tensor& x) : scores_(x) {
  if (x.stride(x.dim() - 1) == 1) return;
  copy_ = x.dim() == 3 ? x.new_empty({x.size(0), x.size(1), x.size(2)}, x.dtype())
                       : x.new_empty({x.size(0), x.size(1), x.size(2), x.size(3)}, x.dtype());
  NERV_CHECK(aoti_torch_copy_(copy_.handle(), x.handle(), 0) == 0, "torch could not copy ", x);
}

// Brings lengths from the host as a kernel's arguments. Unlike a copy from pageable memory, that waits for nothing, and
// can be captured in a CUDA graph.
void upload(const std::vector<int64_t>& values, const Tensor& out) {
  constexpr int64_t kAtOnce = 448;  // a kernel takes 4 KB of arguments
  NERV_CHECK(out.is_contiguous() && out.numel() == static_cast<int64_t>(values.size()), out, " cannot take ",
             values.size(), " values");
  for (int64_t first = 0; first < out.numel(); first += kAtOnce) {
    Pack<int64_t, kAtOnce> some{};
    const int64_t count = std::min(out.numel() - first, kAtOnce);
    std::copy_n(&values[first], count, some.at);
    int64_t* const to = out.data<int64_t>() + first;
    for_each_group(count, 1, [=] NERV_DEVICE(const Group&, int64_t i) { to[i] = some.at[i]; });
  }
}

NERV_OP(upload);

}  // namespace nerv::trellis
