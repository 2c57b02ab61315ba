// The transducer loss, in three ops: logits to arcs, arcs to the loss and the occupancies, and those to the gradient.
//
// Only the first and the last see logits, and they can take a few frames at a time, as the joiner needs.
#include "trellis/banded.h"
#include "trellis/transducer.h"

namespace nerv::trellis {

// The arguments that the three ops share. `nodes` is [B, T, U + 1, 4].
class TransducerBatch : public Lattices {
 public:
  TransducerBatch(const Tensor& nodes, const Tensor& targets, const Tensor& logit_lengths, const Tensor& target_lengths,
                  int64_t classes)
      : Lattices(checked(nodes).size(0), nodes.size(1), nodes.size(2), logit_lengths, target_lengths),
        targets_("targets", targets, Shape{count(), columns() - 1}),
        classes_(classes) {
    NERV_CHECK(0 < classes && classes <= kLongest, "there cannot be ", classes, " classes");
  }

  NERV_HD int classes() const { return classes_; }
  NERV_INLINE int64_t given_label(int64_t b, int u) const { return targets_(b, u); }

  // Always a class, even in padding.
  NERV_INLINE int label(int64_t b, int u) const {
    return u < columns() - 1 ? clamp<int64_t>(given_label(b, u), 0, classes_ - 1) : 0;
  }

  template <class A>
  static Node<A>* nodes_of(const Tensor& nodes) {
    NERV_CHECK(reinterpret_cast<uintptr_t>(nodes.address()) % sizeof(Node<A>) == 0, "the nodes are not aligned");
    return reinterpret_cast<Node<A>*>(nodes.data<A>());
  }

 private:
  static const Tensor& checked(const Tensor& nodes) {
    NERV_CHECK(nodes.dim() == 4 && nodes.size(3) == 4 && nodes.is_contiguous(), "expected nodes, got ", nodes);
    return nodes;
  }

  Integers targets_;
  int classes_;
};

// The rows of a tensor [B, frames, U + 1, V].
template <class T>
class NodeRows {
 public:
  NodeRows(const Tensor& tensor, const TransducerBatch& batch, int64_t frames) : data_(tensor.data<T>()) {
    NERV_CHECK(tensor.has_shape({batch.count(), frames, batch.columns(), batch.classes()}), tensor,
               " does not fit the lattices");
    NERV_CHECK(tensor.stride(3) == 1 || tensor.size(3) == 1 || tensor.numel() == 0, "the classes must have stride 1");
    for (int axis = 0; axis < 3; ++axis) strides_[axis] = tensor.stride(axis);
  }

  NERV_INLINE T* operator[](const NodeRange::Place& at) const {
    return data_ + at.b * strides_[0] + at.frame * strides_[1] + at.u * strides_[2];
  }

 private:
  T* data_;
  int64_t strides_[3];
};

template <class T>
void write_arcs(const TransducerBatch& batch, const NodeRange& range, NodeRows<const T> logits, int blank,
                Node<Acc<T>>* nodes) {
  for_each_group(range.count(), lanes_for_row<T>(batch.classes()), [=] NERV_DEVICE(const Group& group, int64_t number) {
    const NodeRange::Place at = range[number];
    const int label = batch.label(at.b, at.u);
    Node<Acc<T>> node{};
    if (batch.size(at.b).holds(at.t, at.u)) {
      const T* const row = logits[at];
      const auto softmax = log_softmax(group, row, batch.classes());
      node = {softmax, softmax(value_of(row[blank])), softmax(value_of(row[label]))};
    }
    if (group.leads()) nodes[batch.at(at.b, at.t, at.u)] = node;
  });
}

// A Trellis of banded.h, whose steps are the lattice's diagonals. The backward recursion starts from (T, U), where a
// path ends, and follows the arcs against their direction. Outside the lattice, a cell keeps its value.
template <class Sum>
struct TransducerTrellis {
  using A = Sum;
  using Weight = Probability<A>;
  using Record = Weight;

  struct Cell {
    Weight by_blank, by_label;  // what leaves the last node
    NERV_INLINE Weight passed() const { return by_label; }
    NERV_INLINE Cell normalized() const { return {by_blank.normalized(), by_label.normalized()}; }
  };
  struct Column {
    int first_step, u, label_u;
  };
  struct Input {
    A blank, label;
  };

  const Lattices& lattices;
  int64_t b;
  Lattices::Size size;
  bool reversed;
  const Node<A>* nodes;
  Weight *history, *total;  // either may be null

  NERV_INLINE int steps() const { return size.frames + size.labels + 1; }
  NERV_INLINE int columns() const { return size.frames > 0 ? size.labels + 1 : 0; }

  NERV_INLINE Column column(int c) const {
    return reversed ? Column{c, size.labels - c, std::max(size.labels - c - 1, 0)} : Column{c, c, c};
  }

  NERV_INLINE Cell start(int c) const { return {choose(c == 0, Weight::one(), Weight::zero()), Weight::zero()}; }

  NERV_INLINE Input load(Column column, int step) const {
    const Node<A>* const diagonal = nodes + lattices.diagonal(b, reversed ? std::max(steps() - 2 - step, 0) : step);
    return {diagonal[column.u].blank, diagonal[column.label_u].label};
  }

  NERV_INLINE Record advance(Column column, Cell& cell, Weight left, Input arcs, int step) const {
    const Weight arrived = cell.by_blank + left;
    cell.by_blank = arrived * Weight::from_log(is_frame(step - column.first_step) ? arcs.blank : 0);
    cell.by_label = arrived * Weight::from_log(is_node(column, step) ? arcs.label : -kInfinity<A>);
    return arrived;
  }

  NERV_INLINE void store(int c, int first_step, const Record (&records)[kChunk]) const {
    if (!history) return;
    const Column own = column(c);
    NERV_UNROLL
    for (int k = 0, step = first_step; k < kChunk; ++k, ++step)
      if (is_node(own, step)) history[lattices.diagonal(b, reversed ? steps() - 1 - step : step) + own.u] = records[k];
  }

  NERV_INLINE void finish(Cell cell) const {
    if (total) *total = cell.by_blank;
  }

 private:
  NERV_INLINE bool is_frame(int t) const { return static_cast<unsigned>(t) < static_cast<unsigned>(size.frames); }
  NERV_INLINE bool is_node(Column column, int step) const { return is_frame(step - column.first_step - reversed); }
};

template <class A>
struct TransducerLoss {
  TransducerBatch batch;
  Node<A>* nodes;
  Probability<A>*totals, *alpha, *beta;

  // The forward trellises, and then the backward ones.
  NERV_INLINE TransducerTrellis<A> operator[](int64_t number) const {
    const bool reversed = number >= batch.count();
    const int64_t b = number - (reversed ? batch.count() : 0);
    return {batch, b, batch.size(b), reversed, nodes, reversed ? beta : alpha, reversed ? nullptr : totals + b};
  }
};

// Also leaves NaN in the total of an utterance with a bad length or label.
template <class A>
void write_losses(const TransducerLoss<A>& loss, View<A> losses) {
  const Fault bad_frames("logit length"), bad_labels("target length"), bad_label("label");
  for_each_group(loss.batch.count(), kWarp, [=] NERV_DEVICE(const Group& group, int64_t b) {
    const TransducerBatch& batch = loss.batch;
    const Lattices::Size size = batch.size(b);
    int good = !group.leads() || batch.check(b, bad_frames, bad_labels);
    group.each_scalar(size.labels, [&](int u) { good &= bad_label.within(batch.given_label(b, u), batch.classes()); });
    good = group.all_reduce(good, std::bit_and<>());
    if (!group.leads()) return;
    Probability<A>& total = loss.totals[b];
    if (size.frames == 0) total = size.labels == 0 ? total.one() : total.zero();
    if (!good) total.mantissa = not_a_number<A>();
    losses(b, 0) = 0 - total.log();
  });
}

template <class A>
void write_occupancies(const TransducerLoss<A>& loss) {
  using Weight = Probability<A>;
  const NodeRange range(loss.batch, 0, loss.batch.steps());
  for_each_group(range.count(), 1, [=] NERV_DEVICE(const Group&, int64_t number) {
    const TransducerBatch& batch = loss.batch;
    const auto [b, diagonal, _, u] = range[number];
    const int t = (diagonal + batch.steps() - u % batch.steps()) % batch.steps();
    const Lattices::Size size = batch.size(b);
    if (!size.holds(t, u)) return;

    // Most nodes are so far from the likely paths that even millions of them add nothing to a sum in A. They get an
    // occupancy of exactly 0, and the backward pass does not read their logits.
    const Weight total = loss.totals[b], alpha = loss.alpha[number];
    const auto occupancy = [&](A arc, Weight beta) -> A {
      constexpr A kEpsilon = std::numeric_limits<A>::epsilon();
      if (total.mantissa != total.mantissa) return total.mantissa;
      const A share = total.exponent > total.kLowest ? (alpha * Weight::from_log(arc) * beta).share_of(total) : 0;
      return share < kEpsilon * kEpsilon ? 0 : share;
    };
    const Weight* const next = loss.beta + batch.diagonal(b, t + u + 1) + u;
    Node<A>& node = loss.nodes[number];
    node.blank = occupancy(node.blank, t + 1 < size.frames ? next[0] : u == size.labels ? total.one() : total.zero());
    node.label = u < size.labels ? occupancy(node.label, next[1]) : 0;
  });
}

template <class T>
void write_gradient(const TransducerBatch& batch, const NodeRange& range, NodeRows<const T> logits, int blank,
                    const Node<Acc<T>>* nodes, View<const Acc<T>> errs, Acc<T> limit, NodeRows<T> grad) {
  using A = Acc<T>;
  for_each_group(range.count(), lanes_for_row<T>(batch.classes()), [=] NERV_DEVICE(const Group& group, int64_t number) {
    const NodeRange::Place at = range[number];
    const Node<A> node = nodes[batch.at(at.b, at.t, at.u)];
    const int label = batch.label(at.b, at.u);
    const A scale = errs ? errs(at.b, 0) : 1, occupancy = node.blank + node.label;
    T* const out = grad[at];
    if (occupancy == 0) return fill_zeros(group, out, batch.classes());

    // The two classes with an arc are written again afterwards, which spares all the others two comparisons.
    const T *const row = logits[at], of_blank = row[blank], of_label = row[label];
    const auto gradient = [=](A x, A taken) {
      return scale * clamp(occupancy * node.softmax.probability(x) - taken, -limit, limit);
    };
    group.synchronize();
    transform(group, row, out, batch.classes(), [=](A x, auto) {
      const A expected = occupancy * node.softmax.probability(x);
      return scale * (expected > limit ? limit : expected);
    });
    group.synchronize();
    if (!group.leads()) return;
    assign(out[label], gradient(value_of(of_label), node.label));
    assign(out[blank], gradient(value_of(of_blank), label == blank ? occupancy : node.blank));
  });
}

int64_t classes_of(const Tensor& logits, int64_t blank) {
  NERV_CHECK(logits.dim() == 4, "expected logits [B, T, U + 1, V], got ", logits);
  NERV_CHECK(0 <= blank && blank < logits.size(3), "the blank ", blank, " is outside [0, ", logits.size(3), ")");
  return logits.size(3);
}

// `logits` are those of the frames from `first_frame` on.
void transducer_arcs(const Tensor& logits, int64_t first_frame, int64_t blank, const Tensor& targets,
                     const Tensor& logit_lengths, const Tensor& target_lengths, const Tensor& nodes) {
  const TransducerBatch batch(nodes, targets, logit_lengths, target_lengths, classes_of(logits, blank));
  const NodeRange range(batch, first_frame, logits.size(1));
  const AdjacentClasses rows(logits);
  dispatch_floating(logits, [&](auto type) {
    using T = typename decltype(type)::type;
    write_arcs<T>(batch, range, {rows, batch, logits.size(1)}, blank, batch.nodes_of<Acc<T>>(nodes));
  });
}

// With `for_gradient`, the arcs in `nodes` are replaced by their occupancies.
void transducer_loss(int64_t classes, bool for_gradient, const Tensor& targets, const Tensor& logit_lengths,
                     const Tensor& target_lengths, const Tensor& losses, const Tensor& nodes) {
  const TransducerBatch batch(nodes, targets, logit_lengths, target_lengths, classes);
  check_apart(losses, {&targets, &logit_lengths, &target_lengths, &nodes});
  dispatch<float, double>(nodes, [&](auto type) {
    using A = typename decltype(type)::type;
    const Scratch<Probability<A>> totals(nodes, batch.count()), history(nodes, for_gradient ? 2 * batch.nodes() : 0);
    const TransducerLoss<A> loss{batch, batch.nodes_of<A>(nodes), totals.data(), history.data(),
                                 for_gradient ? history.data() + batch.nodes() : nullptr};
    Tiling<TransducerTrellis<A>> tiling((for_gradient ? 2 : 1) * batch.count(), batch.steps() + batch.columns(),
                                        batch.columns(), false);
    const auto borders = tiling.allocate(nodes);
    sweep_diagonals(tiling, tiling.diagonals(), loss);
    write_losses(loss, per_sequence<A>("the losses", losses, batch.count()));
    if (for_gradient) write_occupancies(loss);
  });
}

// A positive `limit` clamps the gradient before `errs` scale it. `grad` may be `logits` itself.
void transducer_loss_grad(const OptionalTensor& errs, const Tensor& nodes, const Tensor& logits, int64_t first_frame,
                          int64_t blank, const Tensor& targets, const Tensor& logit_lengths,
                          const Tensor& target_lengths, double limit, const Tensor& grad) {
  const TransducerBatch batch(nodes, targets, logit_lengths, target_lengths, classes_of(logits, blank));
  const NodeRange range(batch, first_frame, logits.size(1));
  check_same_or_apart(grad, {&logits});
  check_apart(grad, {&errs, &nodes, &targets, &logit_lengths, &target_lengths});
  const AdjacentClasses rows(logits);
  dispatch_floating(logits, [&](auto type) {
    using T = typename decltype(type)::type;
    write_gradient<T>(batch, range, {rows, batch, logits.size(1)}, blank, batch.nodes_of<Acc<T>>(nodes),
                      per_sequence<const Acc<T>>("errs", errs, batch.count()), limit > 0 ? limit : kInfinity<double>,
                      {grad, batch, logits.size(1)});
  });
}

NERV_OP(transducer_arcs);
NERV_OP(transducer_loss);
NERV_OP(transducer_loss_grad);

}  // namespace nerv::trellis
