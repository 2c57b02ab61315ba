// The linear-chain CRF's trellis, for the loss, the marginals and Viterbi.
//
// Row 0 of the parameter holds the start scores, row 1 the end scores, and row 2 + i the scores from tag i.
#pragma once

#include "trellis/batch.h"
#include "trellis/dense.h"

namespace nerv::trellis {

constexpr int kStartRow = 0, kEndRow = 1, kFirstTagRow = 2;
constexpr int kMostTags = 2048;  // two vectors of scores must fit in shared memory

// A batch and its parameter. Frames that the mask turns off are left out of their sequence, wherever they are.
class CrfBatch : public Batch {
 public:
  CrfBatch(const Tensor& emissions, const Tensor& transitions, const Tensor& lengths, const Tensor& starts,
           const Tensor& mask)
      : Batch(emissions, lengths, starts),
        tags_(width()),
        parameter_(matrix_cells("transitions", transitions, {tags_ + kFirstTagRow, tags_})),
        mask_{mask.data<bool>(), 0, 0, 0, 0} {
    NERV_CHECK(tags_ <= kMostTags, "there are ", tags_, " tags, and the most is ", kMostTags);
    NERV_CHECK(is_floating(transitions), "transitions must be floats, got ", transitions);
    if (mask) mask_ = matrix<const bool>("the mask", mask, {emissions.size(0), emissions.size(1)});
  }

  NERV_HD int tags() const { return tags_; }
  NERV_HD int row_pitch() const { return round_up(tags_, 16); }  // of our arrays [slots, tags]

  template <class A>
  NERV_INLINE A parameter(int row, int tag) const {
    return parameter_.get<A>(row, tag);
  }

  NERV_INLINE bool is_live(int64_t step, int64_t stream) const { return !mask_ || mask_(step, stream); }

  // The nearest live frame of a sequence beyond frame t in a direction, or -1.
  NERV_INLINE int neighbor(const Sequence& sequence, int t, int direction) const {
    for (t += direction; 0 <= t && t < sequence.frames; t += direction)
      if (is_live(sequence.first_step + t, sequence.stream)) return t;
    return -1;
  }

 private:
  int tags_;
  Cells parameter_;
  View<const bool> mask_;
};

// Fills `tables` with the transitions in both orders.
template <class A>
Transitions<A> lay_out_transitions(const CrfBatch& batch, A* tables) {
  const int tags = batch.tags(), pitch = Transitions<A>::pitch_for(tags);
  A* const to_from = tables + pitch * pitch;
  for_each_group(pitch, pitch, [=] NERV_DEVICE(const Group& group, int64_t i) {
    group.each_scalar(pitch, [&](int j) {
      const A score = i < tags && j < tags ? batch.parameter<A>(kFirstTagRow + i, j) : -kInfinity<A>;
      tables[i * pitch + j] = to_from[j * pitch + i] = score;
    });
  });
  return {tags, pitch, tables, to_from};
}

template <class T>
struct Crf {
  using A = Acc<T>;

  CrfBatch batch;
  View<const T> emissions;
  A* arrivals;  // [directions, slots, row_pitch], as dense.h stores them
  Transitions<A> transitions{};
  double* subtracted = nullptr;  // for each sequence, or null

  NERV_INLINE A* arrivals_at(int64_t slot, bool reversed = false) const {
    return arrivals + (slot + (reversed ? batch.rows() : 0)) * batch.row_pitch();
  }

  // The forward scores of frame t, up to a constant, as a function of the tag.
  NERV_INLINE auto alpha(const Sequence& sequence, int t) const {
    return [arrived = arrivals_at(batch.slot(sequence) + t),
            emitted = &emissions(sequence.first_step + t, sequence.stream)](auto j) {
      return arrived[j] + value_of(emitted[j]);
    };
  }

  // A Trellis of dense.h. The backward recursion is the forward one on reversed frames and transitions.
  struct Trellis {
    const Crf& crf;
    int64_t b;
    Sequence sequence;
    bool reversed;
    Transitions<A> transitions;

    NERV_INLINE int steps() const { return sequence.frames; }
    NERV_INLINE int64_t step_of(int step) const {
      return sequence.first_step + (reversed ? sequence.frames - 1 - step : step);
    }
    NERV_INLINE bool is_live(int step) const { return crf.batch.is_live(step_of(step), sequence.stream); }
    NERV_INLINE T emission(int step, int j) const { return (&crf.emissions(step_of(step), sequence.stream))[j]; }
    NERV_INLINE A start(int j) const { return crf.batch.template parameter<A>(reversed ? kEndRow : kStartRow, j); }
    NERV_INLINE void store(int step, int j, A arrival) const {
      crf.arrivals_at(crf.batch.slot(step_of(step), sequence.stream), reversed)[j] = arrival;
    }
    NERV_INLINE void finish(double sum) const {
      if (crf.subtracted && !reversed) crf.subtracted[b] = sum;
    }
  };

  // The forward trellises, and then the backward ones.
  NERV_INLINE Trellis operator[](int64_t number) const {
    const bool reversed = number >= batch.count();
    const int64_t b = number - (reversed ? batch.count() : 0);
    return {*this, b, batch.sequence(b), reversed, reversed ? transitions.reversed() : transitions};
  }

  // Fills `transitions`, whose memory is the result, and `arrivals`.
  template <bool kSum>
  Scratch<A> sweep(const Tensor& beside, int directions) {
    const int pitch = Transitions<A>::pitch_for(batch.tags());
    Scratch<A> tables(beside, 2 * pitch * pitch);
    transitions = lay_out_transitions(batch, tables.data());
    sweep_dense<kSum>(directions * batch.count(), transitions, *this);
    return tables;
  }
};

}  // namespace nerv::trellis
