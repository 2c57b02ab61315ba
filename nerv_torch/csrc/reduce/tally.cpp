// Adds a mini-batch's loss, correct frames and frame count to totals that stay on the device. The weight updates wait
// for this, so it is a single block: each thread sums some rows, and a two-level tree adds the threads' sums.
#include "common/operands.h"
#include "loops/tiles.h"

namespace nerv {
namespace {

constexpr int kFanIn = 16, kCounters = kFanIn * kFanIn;

struct Counts {
  double loss;
  int correct, frames, bad_labels;

  NERV_HD void operator+=(Counts more) {
    loss += more.loss, correct += more.correct, frames += more.frames, bad_labels += more.bad_labels;
  }
};

template <class A>
struct Tally {
  View<const A> loss;
  View<const int64_t> argmax, labels;
  View<const bool> mask;
  double *totals, *step_loss;

  NERV_HD Counts of_row(int64_t row) const {
    const int64_t best = argmax ? argmax(row, 0) : 0, label = argmax ? labels(row, 0) : -1;
    const Counts counts{loss(row, 0), best == label, 1, best < 0};
    return !mask || mask(row, 0) ? counts : Counts{};
  }

  template <class Scratch>
  NERV_HD void operator()(int64_t, Scratch* scratch) const {
    Counts* const counters = reinterpret_cast<Counts*>(scratch);
    const auto sum = [counters](int first, int step) {
      Counts total{};
      for (int k = 0; k < kFanIn; ++k) total += counters[first + k * step];
      return total;
    };
    block_for(kCounters, [&](int counter) {
      Counts total{};
      for (int64_t row = counter; row < loss.rows; row += kCounters) total += of_row(row);
      counters[counter] = total;
    });
    block_for(kFanIn, [&](int counter) { counters[counter] = sum(counter, kFanIn); });
    block_for(3, [&](int which) {
      const Counts total = sum(0, 1);
      if (which == 0) *step_loss = total.loss;
      if (total.bad_labels == 0) totals[which] += which == 0 ? total.loss : which == 1 ? total.correct : total.frames;
    });
  }
};

// An argmax of -1 marks a bad label. Such a step is left out of the totals.
void tally(const Tensor& loss, const OptionalTensor& argmax, const OptionalTensor& labels, const OptionalTensor& mask,
           const Tensor& totals, const Tensor& step_loss) {
  const Shape column{loss.numel(), 1};
  NERV_CHECK(column.rows <= INT32_MAX, "a step can have at most 2^31 - 1 rows, got ", loss);
  NERV_CHECK(bool(argmax) == bool(labels), "argmax and labels go together, got ", argmax, " and ", labels);
  NERV_CHECK(totals.has_shape({3}) && totals.is_contiguous() && step_loss.numel() == 1,
             "expected 3 contiguous totals and one step loss, got ", totals, " and ", step_loss);
  check_apart(totals, {&loss, &step_loss});
  dispatch<float, double>(loss, [&](auto type) {
    using A = typename decltype(type)::type;
    const Tally<A> op{every_col<A>("loss", loss, column),
                      every_col<int64_t>("argmax", argmax, column),
                      every_col<int64_t>("labels", labels, column),
                      every_col<bool>("mask", mask, column),
                      totals.data<double>(),
                      step_loss.data<double>()};
    for_tiles(op, 1, kCounters * sizeof(Counts));
  });
}

}  // namespace

NERV_OP(tally);

}  // namespace nerv
