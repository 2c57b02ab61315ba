// One recurrent layer over a whole sequence, in one direction or in both.
#pragma once

#include "recurrent/direction.h"

namespace nerv::recurrent {

template <class T>
class Layer {
 public:
  // `saved` is written by the forward pass and read by the backward one. Without it, only the output is kept.
  Layer(const Arguments& arguments, const Tensor& saved, bool expendable)
      : in_(arguments), space_(arguments.x, arguments.schedule) {
    if (!saved) return;
    const auto size = [&](bool with_spare) { return in_.directions * Direction<T>::saved_size(in_, with_spare); };
    saved_ = {saved.data<T>(), saved.numel() == size(true), expendable};
    NERV_CHECK(saved.numel() == size(saved_->gates_have_spare) && saved.is_contiguous() &&
                   reinterpret_cast<uintptr_t>(saved.address()) % 16 == 0,
               "saved must hold ", size(false), " or ", size(true), " aligned elements, got ", saved);
  }

  void forward(const States& initial, const Tensor& y, const States& final) {
    const View<T> inputs = has_input_gemm() ? load_inputs(Rule::kCopy) : View<T>{};
    run([&](Direction<T>& direction) { direction.start_forward(initial, y); },
        [&](Direction<T>& direction) { direction.prime(inputs); },
        [&](Direction<T>& direction, int) { direction.finish_forward(y, final); });
  }

  void backward(const Tensor& dy, const States& d_final, const Tensor& dx, const TensorList& gradients,
                const States& d_initial) {
    // The padding's gradient is zero, but zero times a NaN in x is not.
    const Rule masked = in_.schedule.lengths && !in_.schedule.packed() ? Rule::kLiveSteps : Rule::kCopy;
    const bool needs_inputs = Weights::of(gradients, 0).w_ih || Weights::of(gradients, in_.directions - 1).w_ih;
    const Grid dx_grid = Grid::of(dx);
    const bool multiplies_dx = dx && has_input_gemm();
    View<T> inputs;
    AnyView dx_target = View<T>{};
    const auto prepare_inputs = [&] { inputs = needs_inputs ? load_inputs(masked) : View<T>{}; };
    const auto prepare_dx = [&] {
      if (multiplies_dx) dx_target = space_.output(dx_grid, dx_grid.size[1], Workspace<T>::aligned(in_.inputs));
    };
    // A large pass makes each copy for its input's GEMMs only when it is needed, in memory that the last has freed.
    const bool late = direction_bytes() > kLargeBytes;
    const bool x_is_late = late && in_.directions == 1 && in_.x.numel() * int64_t{sizeof(T)} > 2 * kSmallBytes;
    if (!x_is_late) prepare_inputs(), prepare_dx();
    run(
        [&](Direction<T>& direction) {
          direction.start_backward(dy, d_final);
          if (multiplies_dx && !late) direction.load_input_weight();
        },
        [](Direction<T>&) {},
        [&](Direction<T>& direction, int index) {
          direction.state_gradient(d_initial);
          direction.recurrent_weight_gradients(Weights::of(gradients, index));
          if (x_is_late) prepare_inputs();
          space_.before.run();
          direction.input_weight_gradient(inputs, Weights::of(gradients, index).w_ih);
          if (late) space_.make_room();
          if (x_is_late) space_.release(inputs), prepare_dx();
          if (multiplies_dx && late) direction.load_input_weight(), space_.before.run();
          if (dx) direction.input_gradient(dx, dx_target);
          if (multiplies_dx && index + 1 == in_.directions) space_.store(dx_grid, dx_target);
        });
  }

 private:
  // Up to the first size, launches matter more than memory. Above the second, one more launch does not.
  static constexpr int64_t kSmallBytes = 1 << 20, kLargeBytes = kOnGpu ? 16 << 20 : kSmallBytes;

  int64_t direction_bytes() const {
    return (Direction<T>::saved_size(in_, false) + in_.weights[1].numel()) * sizeof(T);
  }

  // Two directions go through the pass together if one launch runs both loops, or if they are small: they then share
  // their transfers' launches too. Otherwise the second reuses the first's memory.
  template <class Start, class Prime, class Finish>
  void run(Start start, Prime prime, Finish finish) {
    for (int first = 0, count; first < in_.directions; first += count) {
      const size_t lasting = space_.buffer_count();
      std::optional<Direction<T>> directions[2];
      const auto add = [&](int slot) { start(directions[slot].emplace(in_, first + slot, space_, saved_)); };
      add(0);
      const Choice<T> loop(directions[0]->program(), directions[0]->kernels(), in_.directions - first, in_.path,
                           in_.tf32);
      NERV_CHECK(loop, "the time loop that was asked for cannot run x ", in_.x, " with w_hh ", in_.weights[1]);
      const int at_once = loop.estimate().directions;
      count = direction_bytes() <= kSmallBytes ? in_.directions : at_once;
      if (count == 2) add(1);

      for (int i = 0; i < count; ++i) directions[i]->prepare(loop);
      space_.before.run();
      for (int i = 0; i < count; i += at_once) {
        for (int j = i; j < i + at_once; ++j) prime(*directions[j]);
        run_segments(loop, directions + i, at_once);
      }
      for (int i = 0; i < count; ++i) finish(*directions[i], first + i);
      space_.deliver();
      space_.release_all_after(lasting);
    }
  }

  // The time loop of `count` directions side by side, which is usually one segment.
  void run_segments(const Choice<T>& loop, std::optional<Direction<T>>* directions, int count) {
    for (int done = 0; done < in_.schedule.steps;) {
      Segment segment{done, in_.schedule.steps - done};
      for (int i = 0; i < count; ++i) segment = directions[i]->fit(segment);
      Programs<T> programs(segment);
      for (int i = 0; i < count; ++i) directions[i]->start_segment(segment), programs.add(directions[i]->program());
      space_.before.run();
      loop.run(programs, in_.x);
      done += segment.count;
    }
  }

  bool has_input_gemm() const { return static_cast<bool>(Weights::of(in_.weights, 0).w_ih); }

  View<T> load_inputs(Rule rule) {
    const Grid x = Grid::of(in_.x);
    return space_.input(x, x.size[1], Workspace<T>::aligned(in_.inputs), rule);
  }

  const Arguments& in_;
  std::optional<Saved<T>> saved_;
  Workspace<T> space_;
};

}  // namespace nerv::recurrent
