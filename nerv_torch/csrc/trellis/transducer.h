// The transducer's lattice. From node (t, u) a blank leads to (t + 1, u), and label u to (t, u + 1).
#pragma once

#include "common/divisor.h"
#include "trellis/batch.h"
#include "trellis/softmax.h"

namespace nerv::trellis {

// All that is kept of a node's logits.
template <class A>
struct alignas(4 * sizeof(A)) Node {
  LogSoftmax<A> softmax;
  A blank, label;  // the log-probabilities of its two arcs, which the forward pass then replaces by their occupancies
};

// The lengths of a padded batch [B, T, U + 1].
class Lattices {
 public:
  // One with a bad length has no frames.
  struct Size {
    int frames, labels;
    bool good;
    NERV_INLINE bool holds(int t, int u) const { return t < frames && u <= labels; }
  };

  Lattices(int64_t count, int64_t steps, int64_t columns, const Tensor& logit_lengths, const Tensor& target_lengths)
      : count_(count),
        steps_(steps),
        columns_(columns),
        wrap_(steps),
        frames_("the logit lengths", logit_lengths, count),
        labels_("the target lengths", target_lengths, count) {
    NERV_CHECK(columns > 0 && steps + columns <= kLongest, "a lattice cannot be ", steps, " by ", columns);
  }

  NERV_HD int64_t count() const { return count_; }
  NERV_HD int steps() const { return steps_; }
  NERV_HD int columns() const { return columns_; }
  NERV_HD int64_t nodes() const { return count_ * steps_ * columns_; }

  NERV_INLINE Size size(int64_t b) const {
    const uint64_t frames = frames_(b), labels = labels_(b);
    const bool good = frames <= static_cast<uint64_t>(steps_) && labels < static_cast<uint64_t>(columns_);
    return {good ? static_cast<int>(frames) : 0, good ? static_cast<int>(labels) : 0, good};
  }

  NERV_INLINE bool check(int64_t b, const Fault& bad_frames, const Fault& bad_labels) const {
    return bad_frames.within(frames_(b), steps_ + 1) && bad_labels.within(labels_(b), columns_);
  }

  // Our arrays keep node (t, u) in row (t + u) mod T, so that a diagonal, which is a step of the sweep, is contiguous.
  NERV_INLINE int64_t diagonal(int64_t b, int t_plus_u) const {
    return (b * steps_ + wrap_.divide_small(t_plus_u).remainder) * columns_;
  }
  NERV_INLINE int64_t at(int64_t b, int t, int u) const { return diagonal(b, t + u) + u; }

 private:
  int64_t count_;
  int steps_, columns_;
  Divisor wrap_;
  Integers frames_, labels_;
};

// Numbers the nodes of some of the frames, in the order of a tensor [B, frames, U + 1].
class NodeRange {
 public:
  struct Place {
    int64_t b;
    int frame, t, u;  // `frame` counts from the first of the range, and `t` from the first of the lattice
  };

  NodeRange(const Lattices& lattices, int64_t first_frame, int64_t frames)
      : count_(lattices.count() * frames * lattices.columns()),
        first_frame_(first_frame),
        frames_(frames),
        columns_(lattices.columns()) {
    NERV_CHECK(0 <= first_frame && first_frame + frames <= lattices.steps(), "the frames lie outside the lattice");
  }

  int64_t count() const { return count_; }

  NERV_INLINE Place operator[](int64_t number) const {
    const auto [row, u] = columns_.divide(number);
    const auto [b, frame] = frames_.divide(row);
    return {b, static_cast<int>(frame), first_frame_ + static_cast<int>(frame), static_cast<int>(u)};
  }

 private:
  int64_t count_;
  int first_frame_;
  Divisor frames_, columns_;
};

}  // namespace nerv::trellis
