#include "recurrent/arguments.h"

#include <algorithm>
#include <climits>
#include <numeric>
#include <string>

namespace nerv::recurrent {
namespace {

bool is_int64_vector(const Tensor& tensor) {
  return tensor.dim() == 1 && tensor.dtype() == Dtype::kInt64 && tensor.is_contiguous();
}

}  // namespace

Schedule checked_schedule(int64_t steps, int64_t batch, int64_t rows, bool reverse, const Tensor& lengths,
                          const Tensor& reset, const Tensor& starts) {
  NERV_CHECK(!starts || (is_int64_vector(starts) && starts.numel() > 0 && lengths && !reset),
             "a packed batch needs int64 starts and lengths, and takes no reset");
  NERV_CHECK(std::max(rows + batch, steps) < INT_MAX / 2, "steps * batch must be below 2^30, got ", steps, " steps of ",
             batch, " streams");
  NERV_CHECK(!lengths || (is_int64_vector(lengths) && lengths.numel() == batch), "lengths must be a contiguous int64[",
             batch, "], got ", lengths);
  NERV_CHECK(!reset || (reset.has_shape({steps, batch}) && reset.dtype() == Dtype::kBool && reset.is_contiguous()),
             "reset must be a contiguous bool[", steps, ", ", batch, "], got ", reset);
  return {static_cast<int>(steps), static_cast<int>(batch),
          static_cast<int>(rows),  reverse,
          lengths.data<int64_t>(), static_cast<const uint8_t*>(reset.address()),
          starts.data<int64_t>()};
}

Arguments::Arguments(const Tensor& x, const TensorList& weights, const Tensor& lengths, const Tensor& reset,
                     const Tensor& starts, const std::vector<int64_t>& settings, double cell_clip, int64_t run)
    : x(x), weights(weights), cell_clip(cell_clip), directions(weights.size() / Weights::kCount), run(run) {
  constexpr int64_t kChoices[] = {5, 4, 4, 4, 2, 2, 2, 7};
  NERV_CHECK(settings.size() == std::size(kChoices), "expected ", std::size(kChoices), " settings, got ",
             settings.size());
  for (size_t i = 0; i < settings.size(); ++i) {
    NERV_CHECK(0 <= settings[i] && settings[i] < kChoices[i], "setting ", i, " cannot be ", settings[i]);
  }
  cell = static_cast<Cell>(settings[0]);
  gate_activation = settings[1], candidate_activation = settings[2], cell_activation = settings[3];
  gate_keeps_state = settings[4], tf32 = settings[6];
  path = static_cast<Path>(settings[7]);
  NERV_CHECK(weights.size() == Weights::kCount || (weights.size() == 2 * Weights::kCount && run >= 0),
             "expected the weights of one direction, or of two with stacked states");

  const bool lstm = cell == Cell::kLstm || cell == Cell::kLstmProjected;
  const Weights first = Weights::of(weights, 0);
  gates = lstm ? 4 : cell == Cell::kRnn ? 1 : 3;
  NERV_CHECK(x.dim() == (starts ? 2 : 3), "x must be ", starts ? "[rows, width]" : "[steps, batch, width]", ", got ",
             x);
  NERV_CHECK(first.w_hh.dim() == 2 && first.w_hh.numel() > 0 && first.w_hh.size(0) % gates == 0, "w_hh must be [",
             gates, " * hidden, outputs], got ", first.w_hh);
  const int64_t steps = starts ? starts.numel() - 1 : x.size(0), batch = starts ? lengths.numel() : x.size(1);
  const int64_t rows = starts ? x.size(0) : steps * batch, width = x.size(x.dim() - 1), all = first.w_hh.size(0);
  NERV_CHECK(std::max({width, all, first.w_hh.size(1)}) < INT_MAX / 2, "all widths must be below 2^30, got x ", x,
             " and w_hh ", first.w_hh);
  schedule = checked_schedule(steps, batch, rows, settings[5], lengths, reset, starts);
  inputs = width, hidden = all / gates, outputs = first.w_proj ? first.w_hh.size(1) : hidden;

  expect_sequence("x", x, first.w_ih ? width : all);
  for (int direction = 0; direction < directions; ++direction) {
    const Weights own = Weights::of(weights, direction);
    NERV_CHECK(own.w_hh && (own.w_ih || directions == 1), "each of two directions needs w_ih and w_hh");
    NERV_CHECK(static_cast<bool>(own.w_proj) == (cell == Cell::kLstmProjected) && (lstm || !own.peepholes),
               "w_proj and peepholes do not suit this cell");
    expect("w_ih", own.w_ih, {all, width});
    expect("w_hh", own.w_hh, {all, outputs});
    expect("w_proj", own.w_proj, {outputs, hidden});
    expect("bias b_ih", own.b_ih, {all});
    expect("bias b_hh", own.b_hh, {all});
    expect("peepholes", own.peepholes, {3, hidden});
  }
}

void Arguments::allow_segments(const std::vector<int64_t>& sizes) {
  allows_segments = !schedule.packed() || !sizes.empty();
  if (sizes.empty()) return;
  const auto fits = [&](int64_t size) { return 0 <= size && size <= schedule.batch; };
  NERV_CHECK(static_cast<int64_t>(sizes.size()) == schedule.steps && std::all_of(sizes.begin(), sizes.end(), fits) &&
                 std::reduce(sizes.begin(), sizes.end()) == schedule.rows,
             "batch_sizes must share out ", schedule.rows, " rows over ", schedule.steps, " steps");
  batch_sizes = sizes;
}

void Arguments::expect(const char* name, const Tensor& tensor, std::initializer_list<int64_t> shape) const {
  if (!tensor || (tensor.has_shape(shape) && tensor.dtype() <= Dtype::kBFloat16)) return;
  std::string wanted;
  for (int64_t size : shape) wanted += (wanted.empty() ? "" : ", ") + std::to_string(size);
  fail(
      {name, " must be a floating-point [", wanted.c_str(), "] for x ", x, " and w_hh ", weights[1], ", got ", tensor});
}

void Arguments::expect_like(const char* name, const Tensor& gradient, const Tensor& of) const {
  NERV_CHECK(!gradient || (of && gradient.same_shape(of) && gradient.dtype() <= Dtype::kBFloat16), name,
             " must be like ", of, ", got ", gradient);
}

void Arguments::expect_sequence(const char* name, const Tensor& tensor, int64_t width) const {
  if (schedule.packed()) return expect(name, tensor, {schedule.rows, width});
  expect(name, tensor, {schedule.steps, schedule.batch, width});
}

void Arguments::expect_state(const char* name, const Tensor& tensor, int64_t width) const {
  if (run < 0) return expect(name, tensor, {schedule.batch, width});
  const int64_t runs = std::max<int64_t>(tensor.dim() == 3 ? tensor.size(0) : 0, run + directions);
  expect(name, tensor, {runs, schedule.batch, width});
}

}  // namespace nerv::recurrent
