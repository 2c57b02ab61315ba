// Softmax, cross-entropy, argmax and gradient in one pass over the logits.
#include "common/operands.h"
#include "softmax/normalizer.h"

namespace nerv {
namespace {

// The operands with one value for each row. Each may be absent. `grad_out` scales a row's gradient.
struct PerRow {
  Cells mask, grad_out, loss, argmax;

  template <class A>
  struct Weight {
    int64_t row;
    bool live;
    A scale;
  };

  template <class A>
  NERV_HD Weight<A> weight(int64_t row) const {
    return {row, !mask || mask.get<int>(row), grad_out ? grad_out.get<A>(row) : 1};
  }

  template <class A>
  NERV_HD void record(Weight<A> at, A row_loss, int64_t best) const {
    if (loss) loss.set(at.row, 0, at.live ? row_loss : 0);
    if (argmax) argmax.set(at.row, 0, at.live ? best : 0);
  }
};

// A bad label gives a NaN loss and gradient, and the argmax -1.
template <class A>
struct HardLabels {
  using State = Normalizer<A>;
  static constexpr A kPadding = -kInfinity<A>;
  PerRow vectors;
  Cells logits, labels;
  int64_t classes;
  Fault fault;

  struct Row : PerRow::Weight<A> {
    int64_t label;
    A logit;
  };

  struct Writer {
    Probability<A> probability;
    SpecialColumn<A> special_column;
    bool live;

    NERV_HD A operator()(A x) const {
      const A grad = probability(x);
      return live ? grad : 0;
    }
  };

  NERV_HD Row at(int64_t r) const {
    Row row{vectors.weight<A>(r), labels.index(r), 0};
    if (row.live && fault.within(row.label, classes)) {
      row.logit = logits.get<A>(r, row.label);
    } else {
      row.label = -1, row.logit = row.scale = not_a_number<A>();
    }
    return row;
  }

  template <class Part>
  NERV_HD State summarize(Part& part) const {
    return State::of(part, bool(vectors.argmax));
  }
  static NERV_HD State merge(State a, State b) { return State::merge(a, b); }

  NERV_HD Writer finish(const Row& row, State state, bool record, A more_loss = 0) const {
    if (record)
      vectors.record<A>(row, state.top.value - row.logit + log(state.sum) + more_loss,
                        row.label < 0 ? -1 : state.top.col);
    const auto probability = Probability<A>::of(state, row.scale);
    return {probability, {row.label, probability(row.logit) - row.scale}, row.live};
  }
};

// Label smoothing spreads a share e of the label over the C classes. So the loss gains e * (the label's logit - the
// mean logit), and the gradient gains e at the label and loses e / C everywhere.
// The logits come twice, because their sum needs the zeros that pad a second input.
template <class A>
struct SmoothedLabels : HardLabels<A> {
  using Hard = HardLabels<A>;
  A share;

  struct State {
    Normalizer<A> softmax;
    A total;
  };

  struct Writer {
    Probability<A> probability;
    A floor;
    SpecialColumn<A> special_column;
    bool live;

    NERV_HD A operator()(A x, A) const {
      const A grad = probability(x) - floor;
      return live ? grad : 0;
    }
  };

  template <class Part>
  NERV_HD State summarize(Part& part) const {
    return {Hard::summarize(part), part.sum([](A, A x) { return x; })};
  }
  static NERV_HD State merge(State a, State b) { return {Hard::merge(a.softmax, b.softmax), a.total + b.total}; }

  NERV_HD Writer finish(const typename Hard::Row& row, State state, bool record) const {
    const A floor = share / this->classes;
    const auto hard = Hard::finish(row, state.softmax, record, share * row.logit - floor * state.total);
    return {hard.probability, floor, {row.label, hard.special_column.value + share - floor}, row.live};
  }
};

// The loss is sum(y * (maximum - x)) + sum(y) * log(sum), whose terms do not cancel. Labels need not add up to 1.
template <class A>
struct SoftLabels {
  static constexpr A kPadding = -kInfinity<A>;
  PerRow vectors;

  struct State {
    Normalizer<A> softmax;
    A mass, gap;

    // `gap` is sum(y * (maximum - x)), and `mass` is sum(y). This gives the gap for a larger maximum, `shift`.
    NERV_HD A gap_below(A shift) const { return gap + mass * (shift - softmax.shift()); }
  };

  struct Writer {
    Probability<A> probability;
    A scale;
    bool live;

    NERV_HD A operator()(A x, A y) const {
      const A grad = probability(x) - scale * y;
      return live ? grad : 0;
    }
  };

  NERV_HD PerRow::Weight<A> at(int64_t row) const { return vectors.weight<A>(row); }

  template <class Part>
  NERV_HD State summarize(Part& part) const {
    const auto softmax = Normalizer<A>::of(part, bool(vectors.argmax));
    const A mass = part.sum([](A, A y) { return y; });
    return {softmax, mass, part.sum([shift = softmax.shift()](A x, A y) { return y == 0 ? 0 : y * (shift - x); })};
  }

  static NERV_HD State merge(State a, State b) {
    const auto softmax = Normalizer<A>::merge(a.softmax, b.softmax);
    return {softmax, a.mass + b.mass, a.gap_below(softmax.shift()) + b.gap_below(softmax.shift())};
  }

  NERV_HD Writer finish(PerRow::Weight<A> row, State state, bool record) const {
    if (record) vectors.record(row, state.gap + state.mass * log(state.softmax.sum), state.softmax.top.col);
    return {Probability<A>::of(state.softmax, row.scale * state.mass), row.scale, row.live};
  }
};

void cross_entropy(const Tensor& logits, const Tensor& labels, const Tensor& mask, const Tensor& grad_out,
                   const Tensor& loss, const Tensor& argmax, const Tensor& grad, double share = 0) {
  const Shape shape = matrix_shape("logits", logits);
  NERV_CHECK(shape.cols > 0 || shape.rows == 0, "there are no classes in ", logits);
  const Dtype loss_dtype = logits.dtype() == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
  NERV_CHECK(!loss || loss.dtype() == loss_dtype, "the loss of ", logits, " must be ", name_of(loss_dtype), ", got ",
             loss);
  const PerRow vectors{mask_cells(mask, shape.rows), column_cells("err", grad_out, shape.rows),
                       column_cells("loss", loss, shape.rows), position_cells("argmax", argmax, shape)};
  check_same_or_apart(grad, {&logits});
  check_apart(grad, {&labels, &mask, &grad_out, &loss, &argmax});
  check_apart(loss, {&logits, &labels, &argmax});
  check_apart(argmax, {&logits, &labels});

  if (share == 0 && is_floating(labels) && labels.same_shape(logits)) {
    return dispatch_mixed(logits, labels, [&](auto type, auto label_type) {
      using T = typename decltype(type)::type;
      using Label = typename decltype(label_type)::type;
      rewrite_rows(SoftLabels<Acc<T>>{vectors}, matrix<T>("grad", grad, shape), logits.view<const T>(),
                   labels.view<const Label>());
    });
  }
  NERV_CHECK(labels.numel() == shape.rows, "labels must be one class for each row of ", logits,
             " or floats of its shape, got ", labels);
  const Cells ids = index_cells("labels", labels, shape.rows);
  dispatch_floating(logits, [&](auto type) {
    using T = typename decltype(type)::type;
    const HardLabels<Acc<T>> op{vectors, matrix_cells("logits", logits, shape), ids, shape.cols, Fault("label")};
    const View<T> out = matrix<T>("grad", grad, shape);
    const View<const T> x = logits.view<const T>();
    share == 0 ? rewrite_rows(op, out, x) : rewrite_rows(SmoothedLabels<Acc<T>>{op, Acc<T>(share)}, out, x, x);
  });
}

void softmax_ce_with_grad(const Tensor& logits, const Tensor& labels, const OptionalTensor& mask, const Tensor& loss,
                          const Tensor& argmax, const OptionalTensor& grad) {
  cross_entropy(logits, labels, mask, Tensor(), loss, argmax, grad);
}

// The same for class ids, with label smoothing.
void smoothed_ce_with_grad(const Tensor& logits, const Tensor& labels, const OptionalTensor& mask, double share,
                           const Tensor& loss, const Tensor& argmax, const OptionalTensor& grad) {
  cross_entropy(logits, labels, mask, Tensor(), loss, argmax, grad, share);
}

void softmax_ce(const Tensor& logits, const Tensor& labels, const Tensor& loss) {
  cross_entropy(logits, labels, Tensor(), Tensor(), loss, Tensor(), Tensor());
}

void softmax_ce_grad(const Tensor& grad_out, const Tensor& logits, const Tensor& labels, const Tensor& out) {
  cross_entropy(logits, labels, Tensor(), grad_out, Tensor(), Tensor(), out);
}

}  // namespace

NERV_OP(softmax_ce_with_grad);
NERV_OP(smoothed_ce_with_grad);
NERV_OP(softmax_ce);
NERV_OP(softmax_ce_grad);

}  // namespace nerv
