// Checks indices on their device, for the ATen kernels that would end the CUDA context on a bad one.
#include "common/operands.h"
#include "loops/map.h"

namespace nerv {
namespace {

struct Checked {
  int64_t count;
  Fault fault;

  NERV_HD int64_t operator()(int64_t index) const { return fault.within(index, count) ? index : -1; }
};

// A copy in which an index outside [0, count) is reported and becomes -1.
void check(const char* what, const Tensor& indices, int64_t count, const Tensor& out) {
  NERV_CHECK(indices.dim() == 1 && out.same_shape(indices), "expected two equal vectors, got ", indices, " and ", out);
  map(Checked{count, Fault(what)}, out.view<int64_t>(), indices.view<const int64_t>());
}

void check_indices(const Tensor& indices, int64_t count, const Tensor& out) { check("index", indices, count, out); }

void check_lengths(const Tensor& lengths, int64_t count, const Tensor& out) { check("length", lengths, count, out); }

void check_taps(const Tensor& taps, int64_t count, const Tensor& out) {
  check("max_unpool needs `size`, since with the default an index misses its window: tap", taps, count, out);
}

}  // namespace

NERV_OP(check_indices);
NERV_OP(check_lengths);
NERV_OP(check_taps);

}  // namespace nerv
