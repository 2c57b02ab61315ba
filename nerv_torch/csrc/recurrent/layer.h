// One recurrent layer over a whole sequence. Whatever does not depend on the previous step is one large library
// product; the rest is wired into a Program for a time loop. cells.h lists what each stage reads and writes.
#pragma once

#include "recurrent/arguments.h"
#include "recurrent/stepped.h"
#include "recurrent/workspace.h"

namespace nerv::recurrent {

struct Gradients {
  const Tensor &x, &w_ih, &w_hh, &w_proj, &b_ih, &b_hh, &peepholes, &h0, &c0;
};

template <class T>
class Layer {
  using F = Acc<T>;

 public:
  // `saved` is written by the forward pass and read by the backward one. Without it, only the output is kept.
  Layer(const Arguments& arguments, const Tensor& saved, bool backward)
      : in_(arguments), space_(arguments.x, arguments.schedule) {
    const int extras = in_.cell == Cell::kLstmProjected ? 2 : in_.cell == Cell::kRnn ? 0 : 1;
    const int64_t size = int64_t{rows_} * (in_.gates + extras) * hidden_ + int64_t{rows_ + batch_} * outputs_;
    NERV_CHECK(!saved || (saved.numel() == size && saved.is_contiguous() &&
                          reinterpret_cast<uintptr_t>(saved.address()) % 16 == 0),
               "saved must hold ", size, " aligned elements, got ", saved);
    T* free = saved ? saved.data<T>() : nullptr;
    const auto carve = [&](int rows, int cols, bool needed = true) {
      if (!saved) return needed ? plane(space_.allocate(rows, cols)) : Plane<T>{};
      return Plane<T>{std::exchange(free, free + int64_t{rows} * cols), cols};
    };
    gates_ = carve(rows_, in_.gates * hidden_);
    states_ = carve(rows_ + batch_, outputs_);
    if (in_.cell == Cell::kLstmProjected || in_.cell == Cell::kGruResetBefore) middle_ = carve(rows_, hidden_);
    if (in_.cell != Cell::kRnn && in_.cell != Cell::kGruResetBefore) extra_ = carve(rows_, hidden_, false);
    training_ = static_cast<bool>(saved);
    start_program(backward);
  }

  void forward(const Tensor& h0, const Tensor& c0, const Tensor& y_out, const Tensor& h_n, const Tensor& c_n) {
    const Plane<T> previous = entering(states_), next = leaving(states_);
    const Plane<T> y = plane(space_.ordered_output(Grid::of(y_out), batch_, outputs_));
    const View<T> w_hh = state_weight();
    const auto x = [&](int g) { return gate(gates_, g); };
    const auto kept = [&](int g) {
      return training_ ? x(g) : Plane<T>{};
    };  // activated gates replace the input product
    switch (in_.cell) {
      case Cell::kRnn:
        wire({hidden_, w_hh, previous, {x(0)}, {next, y, kept(0)}});
        break;
      case Cell::kLstm:
        wire(
            {hidden_, w_hh, previous, {x(0), x(1), x(2), x(3)}, {next, y, kept(0), kept(1), kept(2), kept(3), extra_}});
        break;
      case Cell::kLstmProjected:
        wire({hidden_,
              w_hh,
              previous,
              {x(0), x(1), x(2), x(3)},
              {middle_, {}, kept(0), kept(1), kept(2), kept(3), extra_}},
             {outputs_, projection(), middle_, {}, {next, y}});
        break;
      case Cell::kGru:
        wire({hidden_, w_hh, previous, {x(0), x(1), x(2)}, {next, y, kept(0), kept(1), kept(2), extra_}});
        break;
      case Cell::kGruResetBefore:
        wire({hidden_, gate_rows(w_hh, 0, 2), previous, {x(0), x(1)}, {middle_, kept(0), kept(1)}},
             {hidden_, gate_rows(w_hh, 2, 1), middle_, {x(2)}, {next, y, kept(2)}});
        break;
    }
    choose_loop({next.view(rows_, outputs_), middle_.view(rows_, hidden_)});

    space_.before.add(Grid::of(outermost(states_, in_.schedule.reverse).view(batch_, outputs_)), Grid::of(h0),
                      Rule::kInitialState);
    space_.before.add(carried(0), Grid::of(h0), Rule::kInitialState);
    space_.before.add(carried(1), Grid::of(c0), Rule::kInitialState);
    if (in_.w_ih) {
      const View<T> inputs = space_.input(Grid::of(in_.x), batch_, inputs_), w_ih = input_weight();
      space_.before.run();
      multiply(inputs, w_ih.transposed(), all_gates(gates_));
    } else {
      for (int g = 0; g < in_.gates; ++g) space_.before.add(sequence(gate(gates_, g)), gate_of(in_.x, g));
      space_.before.run();
    }
    run_loop();
    space_.after.add(Grid::of(h_n), carried(0));
    space_.after.add(Grid::of(c_n), carried(1));
    space_.deliver();
  }

  void backward(const Tensor& dy_in, const Tensor& dh_n, const Tensor& dc_n, const Gradients& d) {
    const Plane<T> previous = entering(states_);
    const Plane<T> dy = plane(space_.ordered_input(Grid::of(dy_in), batch_, outputs_));
    const View<T> w_hh = state_weight();
    const auto temporary = [&](int rows, int cols) { return plane(space_.allocate(rows, cols)); };

    // The gradients of the gates' recurrent terms, then of their input terms. They differ only in the usual GRU.
    const Plane<T> history = temporary(rows_ + batch_, in_.gates * hidden_), d_state = entering(history),
                   later = leaving(history);
    const Plane<T> d_input = in_.cell == Cell::kGru ? temporary(rows_, in_.gates * hidden_) : d_state;
    const Plane<T> d_output = in_.w_proj ? temporary(rows_, outputs_) : Plane<T>{};
    const auto s = [&](int g) { return gate(gates_, g); };
    const auto ds = [&](int g) { return gate(d_state, g); };
    switch (in_.cell) {
      case Cell::kRnn:
        wire({hidden_, w_hh.transposed(), later, {dy, s(0)}, {ds(0)}});
        break;
      case Cell::kLstm:
        wire({hidden_, w_hh.transposed(), later, {dy, s(0), s(1), s(2), s(3), extra_}, {ds(0), ds(1), ds(2), ds(3)}});
        break;
      case Cell::kLstmProjected:
        wire({outputs_, w_hh.transposed(), later, {dy}, {d_output}}, {hidden_,
                                                                      projection().transposed(),
                                                                      d_output,
                                                                      {s(0), s(1), s(2), s(3), extra_},
                                                                      {ds(0), ds(1), ds(2), ds(3)}});
        break;
      case Cell::kGru:
        wire({hidden_,
              w_hh.transposed(),
              later,
              {dy, s(0), s(1), s(2), extra_, previous},
              {ds(0), ds(1), ds(2), gate(d_input, 0), gate(d_input, 1), gate(d_input, 2)}});
        break;
      case Cell::kGruResetBefore:
        wire({hidden_, gate_rows(w_hh, 0, 2).transposed(), later, {dy, s(1), s(2), previous}, {ds(1), ds(2)}},
             {hidden_, gate_rows(w_hh, 2, 1).transposed(), ds(2), {s(0), previous}, {ds(0)}});
        break;
    }
    choose_loop({all_gates(d_state), d_output.view(rows_, outputs_)});

    space_.before.fill(outermost(history, !in_.schedule.reverse).view(batch_, history.stride), Rule::kZeros);
    space_.before.add(carried(0), Grid::of(dh_n), Rule::kFinalState);
    space_.before.add(carried(1), Grid::of(dc_n), Rule::kFinalState);
    space_.before.fill(
        View<F>{&program_.carry(kStates, 0, 0), kMaxSums * int64_t{batch_}, program_.width, program_.width},
        Rule::kZeros);
    // The padding's gradient is zero, but zero times a NaN in x is not.
    const Rule masked = in_.schedule.lengths ? Rule::kLiveSteps : Rule::kCopy;
    const View<T> inputs = d.w_ih ? space_.input(Grid::of(in_.x), batch_, inputs_, masked) : View<T>{};
    const View<T> w_ih = d.x && in_.w_ih ? input_weight() : View<T>{};
    space_.before.run();
    run_loop();

    if (d.h0) {  // the first stage's product, once more
      const Phase<T>& first = program_.phases[0];
      multiply(outermost(history, in_.schedule.reverse).view(batch_, first.k()), first.weight.transposed(),
               View<F>{program_.carried, batch_, outputs_, program_.width}, 1);
    }
    space_.release(w_hh);
    if (d.x && in_.w_ih) multiply(all_gates(d_input), w_ih, space_.output(Grid::of(d.x), batch_, inputs_));
    for (int g = 0; d.x && !in_.w_ih && g < in_.gates; ++g)
      space_.after.add(gate_of(d.x, g), sequence(gate(d_input, g)));
    space_.release(w_ih);
    if (d.w_ih)
      multiply(all_gates(d_input).transposed(), inputs, space_.output(Grid::of(d.w_ih, in_.gates), hidden_, inputs_));
    space_.make_room();
    if (d.w_proj)
      multiply(d_output.view(rows_, outputs_).transposed(), middle_.view(rows_, hidden_),
               space_.output(Grid::of(d.w_proj), outputs_, hidden_));
    if (d.w_hh) {
      const AnyView d_w_hh = space_.output(Grid::of(d.w_hh, in_.gates), hidden_, outputs_);
      const int from_state = program_.phases[0].k();  // the rows that multiply the previous output
      multiply(d_state.view(rows_, from_state).transposed(), previous.view(rows_, outputs_),
               d_w_hh.some_rows(0, from_state));
      if (in_.cell == Cell::kGruResetBefore) {
        multiply(ds(2).view(rows_, hidden_).transposed(), middle_.view(rows_, hidden_),
                 d_w_hh.some_rows(from_state, hidden_));
      }
    }
    space_.after.add(Grid::of(d.h0), carried(0), Rule::kInitialState);
    space_.after.add(Grid::of(d.c0), carried(1), Rule::kInitialState);
    space_.after.add(Grid::of(d.b_ih, in_.gates), carried(kStates, in_.gates), Rule::kSumOfRows);
    space_.after.add(Grid::of(d.b_hh, in_.gates), carried(kStates + (in_.cell == Cell::kGru ? 3 : 0), in_.gates),
                     Rule::kSumOfRows);
    space_.after.add(Grid::of(d.peepholes, 3), carried(kStates + kPeepholeSum, 3), Rule::kSumOfRows);
    space_.deliver();
  }

 private:
  void start_program(bool backward) {
    const auto activation = [](int kind) {  // sigmoid, tanh, relu, identity
      return Activation<F, false>{kind < 2 ? F(kind + 1) : F(0), kind == 2 ? F(0) : -F(INFINITY)};
    };
    program_.cell = in_.cell, program_.backward = backward, program_.schedule = in_.schedule;
    program_.options = {activation(in_.gate_activation), activation(in_.candidate_activation),
                        activation(in_.cell_activation), F(in_.cell_clip),
                        F(!in_.gate_keeps_state),        F(in_.gate_keeps_state ? 1 : -1)};
    program_.width = std::max(hidden_, outputs_);

    const View<F> memory =
        space_.template allocate<F>(kConstants + (kStates + backward * kMaxSums) * int64_t{batch_}, program_.width);
    program_.constants = memory.data, program_.carried = memory.row(kConstants);
    const auto constants = [&](int first, int count) {
      return Grid::of(View<F>{memory.row(first), count, memory.cols, memory.cols}, count);
    };
    space_.before.add(constants(kInputBias, 4), Grid::of(in_.b_ih, in_.gates));
    space_.before.add(constants(kStateBias, 4), Grid::of(in_.b_hh, in_.gates));
    space_.before.add(constants(kPeephole, 3), Grid::of(in_.peepholes, 3));
  }

  void wire(const Phase<T>& first, const Phase<T>& second = {}) {
    program_.phases[0] = first, program_.phases[1] = second;
  }

  static constexpr bool kHasPersistentLoop = kOnGpu && sizeof(T) <= 4;

  void choose_loop(std::initializer_list<View<T>> published) {
    if constexpr (kHasPersistentLoop) {
      if (rows_ > 0 && (in_.tf32 || sizeof(T) == 2)) placement_ = place(program_, in_.path);
    }
    NERV_CHECK(placement_ || in_.path <= Path::kStepped, "the persistent kernel cannot run x ", in_.x, " with w_hh ",
               in_.w_hh);
    for (const View<T>& history : published) {
      if (placement_ && history) space_.before.fill(history, Rule::kUnwritten);
    }
  }

  void run_loop() const {
    if constexpr (kHasPersistentLoop) {
      if (placement_) return run_persistent(program_, *placement_);
    }
    if (rows_ > 0)
      with_stages(in_.cell, program_.backward, [&](auto stages) { run_stepped(program_, stages, in_.x, in_.tf32); });
  }

  void multiply(const AnyView& a, const AnyView& b, const AnyView& out, double beta = 0) const {
    gemm(a, b, out, 1, beta, in_.tf32);
  }

  View<T> state_weight() { return space_.input(Grid::of(in_.w_hh, in_.gates), hidden_, outputs_); }
  View<T> projection() { return space_.input(Grid::of(in_.w_proj), outputs_, hidden_); }
  View<T> input_weight() { return space_.input(Grid::of(in_.w_ih, in_.gates), hidden_, inputs_); }

  // A history has one slot more than there are steps. Step t finds its own in `entering` and its successor's in
  // `leaving`.
  Plane<T> entering(Plane<T> history) const { return history.from(in_.schedule.reverse ? batch_ : 0, 0); }
  Plane<T> leaving(Plane<T> history) const { return history.from(in_.schedule.reverse ? 0 : batch_, 0); }
  Plane<T> outermost(Plane<T> history, bool last) const { return history.from(last ? rows_ : 0, 0); }

  static Plane<T> plane(const View<T>& m) { return {m.data, static_cast<int>(m.row_stride)}; }
  Plane<T> gate(Plane<T> all, int g) const { return all.from(0, g * hidden_); }
  View<T> all_gates(Plane<T> all) const { return all.view(rows_, in_.gates * hidden_); }
  View<T> gate_rows(View<T> weight, int first, int count) const {
    weight.data = weight.row(first * hidden_), weight.rows = count * hidden_;
    return weight;
  }
  Grid sequence(Plane<T> one_gate) const { return Grid::of(one_gate.view(rows_, hidden_), in_.schedule.steps); }
  Grid gate_of(const Tensor& ready_made, int g) const {
    Grid grid = Grid::of(ready_made);
    grid.size[2] = in_.hidden;
    grid.data = static_cast<char*>(grid.data) + g * in_.hidden * grid.stride[2] * ready_made.element_size();
    return grid;
  }
  Grid carried(int slot, int count = 1) const {
    return Grid::of(View<F>{&program_.carry(slot, 0, 0), int64_t{count} * batch_, program_.width, program_.width},
                    count);
  }

  const Arguments& in_;
  const int batch_ = in_.schedule.batch, rows_ = in_.schedule.steps * batch_;
  const int hidden_ = round_up(in_.hidden, kUnitMultiple), outputs_ = round_up(in_.outputs, kUnitMultiple);  // padded
  const int inputs_ = round_up(in_.x.size(2), kOnGpu ? 16 / sizeof(T) : 1);
  Workspace<T> space_;
  bool training_;
  Plane<T> gates_;   // the input product, and then the activated gates
  Plane<T> states_;  // the history of the recurrent input
  Plane<T> middle_;  // what the first of two stages publishes
  Plane<T> extra_;   // an LSTM's previous cell, or the recurrent term of a GRU's candidate
  Program<T> program_;
  std::optional<Placement> placement_;
};

}  // namespace nerv::recurrent
