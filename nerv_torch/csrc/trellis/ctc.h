// CTC's trellis, for the loss and for alignment.
//
// Column u has two states: the blank before label u, and that label. A last column has the final blank. One more step
// after the last frame, at which only the blank can be emitted, gathers both final states into that blank.
#pragma once

#include "trellis/banded.h"
#include "trellis/batch.h"
#include "trellis/softmax.h"

namespace nerv::trellis {

struct Utterance : Sequence {
  int labels;
  int64_t first_label;

  // Whether it has a trellis. Repeated labels may still leave no path through it.
  NERV_INLINE bool fits() const { return good && labels <= frames; }
};

// A batch and its targets, which are rows of a matrix or, with `ends`, parts of a vector.
class CtcBatch : public Batch {
 public:
  // No target that fits may be longer than `most_labels`.
  CtcBatch(const Tensor& logits, const Tensor& targets, const Tensor& input_lengths, const Tensor& target_lengths,
           const Tensor& ends, const Tensor& starts, int64_t blank, int64_t most_labels)
      : Batch(logits, input_lengths, starts),
        targets_(ends ? Integers("targets", targets, targets.numel()) : padded_targets(targets)),
        lengths_("the target lengths", target_lengths, count()),
        ends_("the ends of the targets", ends, count()),
        room_(ends ? targets.numel() : targets.size(1)),
        classes_(width()),
        blank_(blank),
        most_labels_(std::min({most_labels, room_, steps()})),
        bad_length_("target length"),
        bad_total_("the sum of the target lengths,"),
        bad_label_("label"),
        blank_label_("a target holds the blank: label") {
    NERV_CHECK(0 <= blank && blank < classes_, "the blank ", blank, " is outside [0, ", classes_, ")");
    NERV_CHECK(most_labels >= 0, "a target cannot have ", most_labels, " labels");
  }

  NERV_HD int classes() const { return classes_; }
  NERV_HD int blank() const { return blank_; }
  int most_labels() const { return most_labels_; }
  int64_t concatenated_labels() const { return room_; }

  NERV_INLINE Utterance utterance(int64_t b) const {
    const Sequence frames = sequence(b);
    const int64_t labels = lengths_(b), end = ends_ ? ends_(b) : labels;
    bool good = frames.good && bad_length_.within(labels, (labels <= frames.frames ? most_labels_ : room_) + 1);
    if (good && ends_ && (end < labels || end > room_ || (b == count() - 1 && end < room_)))
      bad_total_.report(ends_(count() - 1), room_, room_ + 1), good = false;
    if (!good) return {{frames.first_step, frames.stream, frames.frames, false}, 0, 0};
    return {frames, static_cast<int>(std::min<int64_t>(labels, kLongest + 1)), ends_ ? end - labels : b};
  }

  // Always a class, so that it is safe to use before `check_labels`.
  NERV_INLINE int label(const Utterance& utterance, int u) const {
    return clamp<int64_t>(given_label(utterance, u), 0, classes_ - 1);
  }

  // Reports a bad label, and tells whether there is none.
  NERV_INLINE bool check_labels(const Group& group, const Utterance& utterance) const {
    int good = utterance.good;
    group.each_scalar(utterance.labels, [&](int u) {
      const int64_t label = given_label(utterance, u);
      if (label == blank_) blank_label_.report(label, blank_ == 0, blank_ == 0 ? classes_ : blank_);
      good &= bad_label_.within(label, classes_) && label != blank_;
    });
    return group.all_reduce(good, std::bit_and<>());
  }

 private:
  Integers padded_targets(const Tensor& targets) const {
    return Integers("targets", targets, Shape{count(), matrix_shape("targets", targets).cols});
  }
  NERV_INLINE int64_t given_label(const Utterance& utterance, int u) const {
    return ends_ ? targets_(utterance.first_label + u) : targets_(utterance.first_label, u);
  }

  Integers targets_, lengths_, ends_;
  int64_t room_;
  int classes_, blank_, most_labels_;
  Fault bad_length_, bad_total_, bad_label_, blank_label_;
};

// Weights are relative to the frame's largest logit. The rest of the softmax is the same for all paths.
template <class A, class Weight>
struct alignas(4 * sizeof(A)) CtcFrame {
  LogSoftmax<A> softmax;
  Weight blank;
};

template <class T, class Weight>
void summarize_frames(const CtcBatch& batch, View<const T> logits, CtcFrame<Acc<T>, Weight>* frames) {
  for_each_group(batch.rows(), lanes_for_row<T>(batch.classes()), [=] NERV_DEVICE(const Group& group, int64_t row) {
    const Frame frame = batch.frame(row);
    if (frame.sequence < 0) return;
    const T* const x = &logits(frame.step, frame.stream);
    const auto blank = value_of(x[batch.blank()]);
    const auto softmax = log_softmax(group, x, batch.classes());
    if (group.leads()) frames[batch.slot(frame)] = {softmax, Weight::from_log(blank - softmax.shift)};
  });
}

// All of a Trellis of banded.h but what it records. The backward recursion is this one on reversed frames and labels.
template <class T, class Semiring>
class CtcTrellis {
 public:
  using A = Acc<T>;
  using Weight = Semiring;

  struct Cell {
    Weight blank, label;
    NERV_INLINE Weight passed() const { return label; }
    NERV_INLINE Cell normalized() const { return {blank.normalized(), label.normalized()}; }
  };
  struct Column {
    int label;
    int may_skip;  // whether its label may directly follow the one before
  };
  struct Input {
    Loaded<T> logit;
    A shift;
    Weight blank;
  };

  NERV_INLINE CtcTrellis(const CtcBatch& batch, int64_t b, bool reversed, View<const T> logits,
                         const CtcFrame<A, Weight>* frames)
      : utterance(batch.utterance(b)), batch_(batch) {
    const int first = reversed ? utterance.frames - 1 : 0;
    logits_ = logits.data + (utterance.first_step + first) * logits.row_stride + utterance.stream * logits.col_stride;
    frames_ = frames + batch.slot(utterance) + first;
    direction_ = reversed ? -1 : 1, stride_ = direction_ * logits.row_stride;
  }

  const Utterance utterance;

  NERV_INLINE int steps() const { return utterance.frames + 1; }
  NERV_INLINE int columns() const { return utterance.fits() && utterance.frames > 0 ? utterance.labels + 1 : 0; }

  NERV_INLINE Column column(int u) const {
    if (u == utterance.labels) return {batch_.blank(), false};
    const auto label = [&](int u) { return batch_.label(utterance, reversed() ? utterance.labels - 1 - u : u); };
    return {label(u), u == 0 || label(u) != label(u - 1)};
  }

  NERV_INLINE Cell start(int u) const { return {choose(u == 0, Weight::one(), Weight::zero()), Weight::zero()}; }

  NERV_INLINE Input load(Column column, int step) const {
    const int t = std::min(step, utterance.frames - 1);
    const CtcFrame<A, Weight>& frame = frames_[t * direction_];
    return {static_cast<Loaded<T>>((logits_ + t * stride_)[column.label]), frame.softmax.shift, frame.blank};
  }

 protected:
  struct Arrivals {
    Weight from_blank;  // at the label, from the blank before it or past that blank
    Weight at_label;    // the same with those that stay, before the emission
  };

  NERV_INLINE Arrivals move(Column column, Cell& cell, Weight left, Input input, int step) const {
    const bool emits = step < utterance.frames;
    const Weight at_blank = cell.blank + left, from_blank = choose(column.may_skip, at_blank, cell.blank);
    const Weight at_label = cell.label + from_blank;
    cell.blank = at_blank * choose(emits, input.blank, Weight::one());
    cell.label = at_label * Weight::from_log(emits ? value_of(input.logit) - input.shift : -kInfinity<A>);
    return {from_blank, at_label};
  }

  NERV_INLINE bool reversed() const { return direction_ < 0; }

 private:
  const CtcBatch& batch_;
  const T* logits_;
  const CtcFrame<A, Weight>* frames_;
  int64_t stride_;
  int direction_;
};

}  // namespace nerv::trellis
