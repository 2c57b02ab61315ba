// One direction of a recurrent layer. Whatever does not depend on the previous step is one large library GEMM; the rest
// is wired into a Program for a time loop. cells.h lists what each stage reads and writes.
//
// A pass is `start_forward` or `start_backward`, then `prepare`, the workspace's `before` transfers, `prime`,
// `start_segment` and the time loop for each segment, and `finish_forward` or the four kinds of gradient. layer.h calls
// them, for one direction or for two at a time.
#pragma once

#include "recurrent/arguments.h"
#include "recurrent/choice.h"
#include "recurrent/segments.h"

namespace nerv::recurrent {

// The activations that the forward pass writes and the backward pass reads, for all directions.
template <class T>
struct Saved {
  T* data = nullptr;
  bool gates_have_spare = false;  // a block of `batch` more rows, so that the gates' gradients fit in their place
  bool expendable = false;        // no later backward pass will read them, so this one may overwrite them
};

template <class T>
class Direction {
  using F = Acc<T>;

 public:
  // What the forward pass keeps for the backward one. ops/recurrent_pass.py allocates it.
  static int64_t saved_size(const Arguments& in, bool gates_have_spare) {
    const int64_t rows = in.schedule.rows, with_spare = rows + in.schedule.batch;
    const int64_t gates = (gates_have_spare ? with_spare : rows) * in.gates;
    return (gates + rows * has_extra(in.cell) + with_spare * has_middle(in.cell)) * Width{in.hidden}.padded +
           with_spare * Width{in.outputs}.padded;
  }

  // Without `saved`, only the output is kept.
  Direction(const Arguments& arguments, int index, Workspace<T>& space, const std::optional<Saved<T>>& saved)
      : in_(arguments), index_(index), space_(space), training_(saved), saved_(saved.value_or(Saved<T>{})) {
    T* next = saved_.data + index * saved_size(in_, saved_.gates_have_spare);
    const auto carve = [&](int rows, int cols) {
      return training_ ? Plane<T>{std::exchange(next, next + int64_t{rows} * cols), cols} : temporary(rows, cols);
    };
    const int spare = saved_.gates_have_spare ? batch_ : 0;
    gate_memory_ = carve(rows_ + spare, in_.gates * hidden_);
    gates_ = gate_memory_.from(reverse_ && !packed_ ? spare : 0, 0);  // as `entering` would
    states_ = carve(rows_ + batch_, outputs_);
    if (has_middle(in_.cell)) middle_ = carve(rows_ + batch_, hidden_);
    if (has_extra(in_.cell) && training_) extra_ = carve(rows_, hidden_);
  }

  const Program<T>& program() const { return program_; }

  Kernels<T> kernels() const {
    const Cell cell = in_.cell;
    const bool backward = program_.backward;
    Kernels<T> all = with_stages(cell, backward, [](auto stages) { return stepped_kernels<T>(stages); });
    if constexpr (kOnTensorCores<T>) {
      all.persistent16 = stock_persistent_kernel<T>(cell, backward, 16);
      all.persistent32 = stock_persistent_kernel<T>(cell, backward, 32);
      if constexpr (sizeof(T) == 4) all.compact = stock_persistent_kernel<T, true>(cell, backward, 16);
    }
    return all;
  }

  void start_forward(const States& initial, const Tensor& y) {
    start_program(false);
    y_ = space_.ordered_output(in_.output(y, index_), outputs_);
    const Plane<T> previous = entering(states_), next = leaving(states_), out = plane(y_);
    const View<T> w_hh = state_weight();
    const auto x = [&](int g) { return gate(gates_, g); };
    const auto kept = [&](int g) { return training_ ? x(g) : Plane<T>{}; };  // activated gates replace their inputs
    const Width hidden{in_.hidden};
    switch (in_.cell) {
      case Cell::kRnn:
        wire({hidden, w_hh, previous, {x(0)}, {next, out, kept(0)}});
        break;
      case Cell::kLstm:
      case Cell::kLstmProjected:
        wire({hidden,
              w_hh,
              previous,
              {x(0), x(1), x(2), x(3)},
              {next, out, kept(0), kept(1), kept(2), kept(3), extra_}});
        if (!weights_.w_proj) break;
        program_.stages[0].writes[0] = middle_, program_.stages[0].writes[1] = {};
        program_.stages[1] = {{in_.outputs}, projection(), middle_, {}, {next, out}};
        break;
      case Cell::kGru:
        wire({hidden, w_hh, previous, {x(0), x(1), x(2)}, {next, out, kept(0), kept(1), kept(2), extra_}});
        break;
      case Cell::kGruResetBefore:
        wire({hidden, gate_rows(w_hh, 0, 2), previous, {x(0), x(1)}, {middle_, kept(0), kept(1)}},
             {hidden, gate_rows(w_hh, 2, 1), middle_, {x(2)}, {next, out, kept(2)}});
        break;
    }
    published_[0] = next, published_[1] = middle_;

    const Grid h0 = in_.state(initial.h, index_);
    space_.before.add(Grid::of(program_.initial_block(states_)), h0, initial_rule());
    space_.before.add(state(0), h0, initial_rule());
    space_.before.add(state(1), in_.state(initial.c, index_), initial_rule());
    load_input_weight();
    for (int g = 0; !weights_.w_ih && g < in_.gates; ++g) space_.before.add(sequence(x(g)), ready_made(in_.x, g));
  }

  void start_backward(const Tensor& dy, const States& d_final) {
    start_program(true);
    dy_grid_ = in_.output(dy, index_);
    w_hh_ = state_weight();
    if (weights_.w_proj) w_proj_ = projection(), d_output_ = temporary(rows_ + batch_, outputs_);
    d_history_ = gate_memory_, d_candidate_ = extra_;  // for the choice of a loop. `prepare` has the last word
    if (Workspace<T>::has_rows(dy_grid_)) dy_ = Workspace<T>::as_view(dy_grid_);
    wire_backward(gates_);
    space_.before.add(state(0), in_.state(d_final.h, index_), Rule::kState);
    space_.before.add(state(1), in_.state(d_final.c, index_), Rule::kState);
  }

  void load_input_weight() {
    if (weights_.w_ih)
      w_ih_ = space_.input(Grid::of(weights_.w_ih, in_.gates), hidden_, Workspace<T>::aligned(in_.inputs));
  }

  void prepare(const Choice<T>& loop) {
    if (program_.backward) place_gradients(loop.polls());
    loop.prepare(program_, space_, scratch_ ? Plane<T>{} : published_[0], published_[1]);
  }

  // The start of `wanted`, as far as one launch of the loop can run it.
  Segment fit(Segment wanted) const { return scratch_ ? scratch_->fit(wanted) : wanted; }

  void start_segment(Segment segment) {
    if (scratch_) wire_backward(scratch_->set_aside(segment));
  }

  // The forward pass's work between the transfers and the loop.
  void prime(const View<T>& inputs) {
    if (packed_) copy_first_rows(program_.schedule, states_.data, outputs_ * sizeof(T), Toward::kSteps);
    if (weights_.w_ih) multiply(inputs, w_ih_.transposed(), all_gates(gates_));
  }

  void finish_forward(const Tensor& y, const States& final) {
    space_.store(in_.output(y, index_), y_);
    space_.after.add(in_.state(final.h, index_), state(0));
    space_.after.add(in_.state(final.c, index_), state(1));
  }

  // The first stage's GEMM, once more, for the step before the first.
  void state_gradient(const States& d_initial) {
    if (saved_.expendable && d_history_.data != gate_memory_.data) space_.recycle(all_gates(gates_));
    if (d_initial.h) {
      if (packed_) copy_first_rows(program_.schedule, d_history_.data, d_history_.stride * sizeof(T), Toward::kSpare);
      const Wiring<T>& first = program_.stages[0];
      multiply(program_.initial_block(d_history_).block(0, 0, batch_, first.k()), first.weight.transposed(),
               View<F>{program_.states, batch_, outputs_, program_.width}, 1);
    }
    if (scratch_) scratch_->release();
    space_.release(w_hh_), space_.release(w_proj_), space_.release(dy_);
    space_.after.add(in_.state(d_initial.h, index_), state(0), initial_rule());
    space_.after.add(in_.state(d_initial.c, index_), state(1), initial_rule());
  }

  // Those of all parameters but w_ih.
  void recurrent_weight_gradients(const Weights& d) {
    const Plane<T> d_state = entering(d_history_);
    gradient(d.w_proj, 1, hidden_, [&](auto to) {
      multiply(d_output_.view(rows_, outputs_).transposed(), middle_.view(rows_, hidden_), to);
    });
    gradient(d.w_hh, in_.gates, outputs_, [&](auto to) {
      const int from_state = program_.stages[0].k();  // the rows that multiply the previous output
      multiply(d_state.view(rows_, from_state).transposed(), entering(states_).view(rows_, outputs_),
               to.some_rows(0, from_state));
      if (in_.cell != Cell::kGruResetBefore) return;
      multiply(gate(d_state, 2).view(rows_, hidden_).transposed(), middle_.view(rows_, hidden_),
               to.some_rows(from_state, hidden_));
    });
    const Grid d_b_hh = Grid::of(d.b_hh, in_.gates);
    const int shared = in_.cell == Cell::kGru ? 2 : in_.gates;  // the gates whose two biases have one gradient
    space_.after.add(Grid::of(d.b_ih, in_.gates), sums(0, in_.gates), Rule::kSumOfRows);
    space_.after.add(d_b_hh.part(0, 0, shared), sums(0, shared), Rule::kSumOfRows);
    if (shared < in_.gates) space_.after.add(d_b_hh.slab(2), sums(3, 1), Rule::kSumOfRows);
    space_.after.add(Grid::of(d.peepholes, 3), sums(kPeepholeSum, 3), Rule::kSumOfRows);
    space_.make_room();
    // From here on the history holds the gradients of the input terms.
    if (in_.cell != Cell::kGru) return;
    space_.before.add(sequence(gate(d_state, 2)), sequence(d_candidate_));
    space_.before.run(), space_.release(d_candidate_.view(rows_, hidden_));
  }

  // The second direction adds its part to the first's.
  void input_gradient(const Tensor& dx, const AnyView& target) {
    if (weights_.w_ih) multiply(all_gates(entering(d_history_)), w_ih_, target, index_);
    for (int g = 0; !weights_.w_ih && g < in_.gates; ++g)
      space_.after.add(ready_made(dx, g), sequence(gate(entering(d_history_), g)));
    space_.release(w_ih_);
  }

  void input_weight_gradient(const View<T>& inputs, const Tensor& d_w_ih) {
    gradient(d_w_ih, in_.gates, inputs.cols,
             [&](auto to) { multiply(all_gates(entering(d_history_)).transposed(), inputs, to); });
  }

 private:
  static bool has_middle(Cell cell) { return cell == Cell::kLstmProjected || cell == Cell::kGruResetBefore; }
  static bool has_extra(Cell cell) { return cell != Cell::kRnn && cell != Cell::kGruResetBefore; }

  void wire_backward(Plane<T> activations) {
    const Plane<T> previous = entering(states_), dy = plane(dy_);
    const Plane<T> d_state = entering(d_history_), later = leaving(d_history_);
    const View<T> w_hh = w_hh_;
    const auto s = [&](int g) { return gate(activations, g); };
    const auto ds = [&](int g) { return gate(d_state, g); };
    const Width hidden{in_.hidden};
    const View<T> back = w_hh.transposed();
    switch (in_.cell) {
      case Cell::kRnn:
        wire({hidden, back, later, {dy, s(0)}, {ds(0)}});
        break;
      case Cell::kLstm:
        wire({hidden, back, later, {dy, s(0), s(1), s(2), s(3), extra_}, {ds(0), ds(1), ds(2), ds(3)}});
        break;
      case Cell::kLstmProjected:
        wire({{in_.outputs}, back, later, {dy}, {d_output_}},
             {hidden, w_proj_.transposed(), d_output_, {s(0), s(1), s(2), s(3), extra_}, {ds(0), ds(1), ds(2), ds(3)}});
        break;
      case Cell::kGru:
        wire({hidden, back, later, {dy, s(0), s(1), s(2), extra_, previous}, {ds(0), ds(1), ds(2), d_candidate_}});
        break;
      case Cell::kGruResetBefore:
        wire({hidden, gate_rows(w_hh, 0, 2).transposed(), later, {dy, s(1), s(2), previous}, {ds(1), ds(2)}},
             {hidden, gate_rows(w_hh, 2, 1).transposed(), ds(2), {s(0), previous}, {ds(0)}});
        break;
    }
    published_[0] = d_state, published_[1] = d_output_;
  }

  // A cell writes its gradients after it has read its activations, so they can share memory. A loop that polls can do
  // that only in segments. But it reads single elements, so it needs no padded copy of dy.
  void place_gradients(bool polls) {
    const bool may_share = saved_.expendable && saved_.gates_have_spare;
    if (const int segments = segments_for(in_, sizeof(T)); may_share && polls && segments > 1) {
      scratch_.emplace(in_, program_, space_, gates_, segments);
    } else if (!may_share || polls) {
      d_history_ = temporary(rows_ + batch_, in_.gates * hidden_);
    }
    if (in_.cell == Cell::kGru && !saved_.expendable) d_candidate_ = temporary(rows_, hidden_);
    if (!polls || !dy_.data) dy_ = space_.ordered_input(dy_grid_, outputs_);
    wire_backward(gates_);
    space_.before.fill(program_.final_block(d_history_), Rule::kZeros);
  }

  // `compute(to)` writes the gradient, with padded widths.
  template <class Compute>
  void gradient(const Tensor& of, int slabs, int cols, Compute compute) {
    if (!of) return;
    const Grid to = Grid::of(of, slabs);
    const AnyView target = space_.output(to, Width{static_cast<int>(to.size[1])}.padded, cols);
    compute(target);
    space_.store(to, target);
  }

  void start_program(bool backward) {
    program_.cell = in_.cell, program_.backward = backward, program_.options = in_.options<F>();
    program_.schedule = in_.schedule, program_.schedule.reverse = reverse_;
    program_.width = std::max(hidden_, outputs_);

    const View<F> memory =
        space_.template allocate<F>(kStockConstants + kStockStates * int64_t{batch_}, program_.width);
    program_.constants = memory.data, program_.states = memory.row(kStockConstants);
    const auto constants = [&](int first, int count) {
      return Grid::of(memory.block(first, 0, count, memory.cols), count);
    };
    space_.before.add(constants(kInputBias, 4), Grid::of(weights_.b_ih, in_.gates));
    space_.before.add(constants(kStateBias, 4), Grid::of(weights_.b_hh, in_.gates));
    space_.before.add(constants(kPeephole, 3), Grid::of(weights_.peepholes, 3));
  }

  void wire(const Wiring<T>& first, const Wiring<T>& second = {}) {
    program_.stages[0] = first, program_.stages[1] = second;
  }

  void multiply(const AnyView& a, const AnyView& b, const AnyView& out, double beta = 0) const {
    gemm(a, b, out, 1, beta, in_.tf32);
  }

  View<T> state_weight() { return space_.input(Grid::of(weights_.w_hh, in_.gates), hidden_, outputs_); }
  View<T> projection() { return space_.input(Grid::of(weights_.w_proj), outputs_, hidden_); }

  Plane<T> entering(Plane<T> history) const { return program_.entering(history); }
  Plane<T> leaving(Plane<T> history) const { return program_.leaving(history); }
  Rule initial_rule() const { return initial_state_rule(program_.schedule); }

  static Plane<T> plane(const View<T>& m) { return {m.data, static_cast<int>(m.row_stride)}; }
  Plane<T> temporary(int rows, int cols) { return plane(space_.allocate(rows, cols)); }
  Plane<T> gate(Plane<T> all, int g) const { return all.from(0, g * hidden_); }
  View<T> all_gates(Plane<T> all) const { return all.view(rows_, in_.gates * hidden_); }
  View<T> gate_rows(const View<T>& weight, int first, int count) const {
    return weight.block(first * hidden_, 0, count * hidden_, weight.cols);
  }
  Grid sequence(Plane<T> one_gate) const {
    return Grid::of(one_gate.view(rows_, hidden_), packed_ ? 1 : in_.schedule.steps);
  }
  // Gate g of an x that is the input GEMM's result already.
  Grid ready_made(const Tensor& x, int g) const { return Grid::of(x).columns(g * in_.hidden, in_.hidden); }
  Grid state(int which) const { return state_grid(program_, which); }
  Grid sums(int first, int count) const { return sums_grid(program_, first, count); }

  const Arguments& in_;
  const int index_;
  Workspace<T>& space_;
  const bool training_;
  const Saved<T> saved_;
  const bool packed_ = in_.schedule.packed(), reverse_ = in_.schedule.reverse != (index_ == 1);
  const Weights weights_ = Weights::of(in_.weights, index_);
  const int batch_ = in_.schedule.batch, rows_ = in_.schedule.rows;
  const int hidden_ = Width{in_.hidden}.padded, outputs_ = Width{in_.outputs}.padded;

  Plane<T> gates_;        // the input GEMM's result, and then the activated gates
  Plane<T> gate_memory_;  // the same with any spare block
  Plane<T> states_;       // the history of the recurrent input
  Plane<T> middle_;       // what the first of two stages publishes
  Plane<T> extra_;        // an LSTM's previous cell, or the recurrent term of a GRU's candidate
  // The gradients of the gates' recurrent terms, which are those of their input terms too, but for the usual GRU's
  // candidate.
  Plane<T> d_history_, d_candidate_, d_output_;
  Plane<T> published_[2];  // all that the pass's stages publish
  std::optional<GateScratch<T>> scratch_;
  Grid dy_grid_;
  View<T> y_, dy_, w_ih_, w_hh_, w_proj_;
  Program<T> program_ = {};
};

}  // namespace nerv::recurrent
