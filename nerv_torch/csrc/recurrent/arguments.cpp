#include "recurrent/arguments.h"

#include <algorithm>
#include <climits>
#include <string>

namespace nerv::recurrent {

Arguments::Arguments(const Tensor& x, const Tensor& w_ih, const Tensor& w_hh, const Tensor& w_proj, const Tensor& b_ih,
                     const Tensor& b_hh, const Tensor& peepholes, const Tensor& lengths, const Tensor& reset,
                     const std::vector<int64_t>& settings, double cell_clip)
    : x(x), w_ih(w_ih), w_hh(w_hh), w_proj(w_proj), b_ih(b_ih), b_hh(b_hh), peepholes(peepholes), cell_clip(cell_clip) {
  constexpr int64_t kChoices[] = {5, 4, 4, 4, 2, 2, 2, 4};
  NERV_CHECK(settings.size() == std::size(kChoices), "expected ", std::size(kChoices), " settings, got ",
             settings.size());
  for (size_t i = 0; i < settings.size(); ++i) {
    NERV_CHECK(0 <= settings[i] && settings[i] < kChoices[i], "setting ", i, " cannot be ", settings[i]);
  }
  cell = static_cast<Cell>(settings[0]);
  gate_activation = settings[1], candidate_activation = settings[2], cell_activation = settings[3];
  gate_keeps_state = settings[4], tf32 = settings[6];
  path = static_cast<Path>(settings[7]);

  const bool lstm = cell == Cell::kLstm || cell == Cell::kLstmProjected;
  gates = lstm ? 4 : cell == Cell::kRnn ? 1 : 3;
  NERV_CHECK(x.dim() == 3, "x must be [steps, batch, width], got ", x);
  NERV_CHECK(w_hh.dim() == 2 && w_hh.numel() > 0 && w_hh.size(0) % gates == 0, "w_hh must be [", gates,
             " * hidden, outputs], got ", w_hh);
  NERV_CHECK(std::max({(x.size(0) + 1) * x.size(1), x.size(0), x.size(2), w_hh.size(0), w_hh.size(1)}) < INT_MAX / 2,
             "steps * batch and all widths must be below 2^30, got x ", x, " and w_hh ", w_hh);
  NERV_CHECK(static_cast<bool>(w_proj) == (cell == Cell::kLstmProjected) && (lstm || !peepholes),
             "w_proj and peepholes do not suit this cell");
  hidden = w_hh.size(0) / gates;
  outputs = w_proj ? w_hh.size(1) : hidden;

  const int64_t steps = x.size(0), batch = x.size(1), rows = w_hh.size(0);
  expect("x", x, {steps, batch, w_ih ? x.size(2) : rows});
  expect("w_ih", w_ih, {rows, x.size(2)});
  expect("w_hh", w_hh, {rows, outputs});
  expect("w_proj", w_proj, {outputs, hidden});
  expect("bias b_ih", b_ih, {rows});
  expect("bias b_hh", b_hh, {rows});
  expect("peepholes", peepholes, {3, hidden});
  NERV_CHECK(!lengths || (lengths.has_shape({batch}) && lengths.dtype() == Dtype::kInt64 && lengths.is_contiguous()),
             "lengths must be a contiguous int64[", batch, "], got ", lengths);
  NERV_CHECK(!reset || (reset.has_shape({steps, batch}) && reset.dtype() == Dtype::kBool && reset.is_contiguous()),
             "reset must be a contiguous bool[", steps, ", ", batch, "], got ", reset);
  schedule = {static_cast<int>(steps), static_cast<int>(batch), settings[5] != 0, lengths.data<int64_t>(),
              static_cast<const uint8_t*>(reset.address())};
}

void Arguments::expect(const char* name, const Tensor& tensor, std::initializer_list<int64_t> shape) const {
  if (!tensor || (tensor.has_shape(shape) && tensor.dtype() <= Dtype::kBFloat16)) return;
  std::string wanted;
  for (int64_t size : shape) wanted += (wanted.empty() ? "" : ", ") + std::to_string(size);
  fail({name, " must be a floating-point [", wanted.c_str(), "] for x ", x, " and w_hh ", w_hh, ", got ", tensor});
}

void Arguments::expect_like(const char* name, const Tensor& gradient, const Tensor& of) const {
  NERV_CHECK(!gradient || (of && gradient.same_shape(of) && gradient.dtype() <= Dtype::kBFloat16), name,
             " must be like ", of, ", got ", gradient);
}

}  // namespace nerv::recurrent
