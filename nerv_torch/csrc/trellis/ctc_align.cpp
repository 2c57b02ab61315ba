// Forced alignment: the best path through CTC's trellis.
//
// The backpointers of an hour of audio would take gigabytes. So the first sweep keeps only the borders of its tiles.
// The traceback sweeps again the few tiles that the path crosses, with their backpointers in shared memory.
#include "trellis/ctc.h"

namespace nerv::trellis {

// Two bits for each step of a chunk: whether the blank was entered from the left, and whether the label was entered.
using Backpointers = uint16_t[kTileSteps / kChunk][kTileColumns];
constexpr int kEnteredBlank = 1, kEnteredLabel = 2;

template <class T>
struct BestPath : CtcTrellis<T, BestScore<Acc<T>>> {
  using Base = CtcTrellis<T, BestScore<Acc<T>>>;
  using Weight = typename Base::Weight;
  using Record = int;

  Weight* total;
  Backpointers* backpointers;  // of the tile that is being swept, or null

  // A tie keeps the path in its state.
  NERV_INLINE Record advance(typename Base::Column column, typename Base::Cell& cell, Weight left,
                             typename Base::Input input, int step) const {
    const typename Base::Cell before = cell;
    const Weight from_blank = this->move(column, cell, left, input, step).from_blank;
    return (left.score > before.blank.score ? kEnteredBlank : 0) |
           (from_blank.score > before.label.score ? kEnteredLabel : 0);
  }

  NERV_INLINE void store(int u, int first_step, const Record (&records)[kChunk]) const {
    if (!backpointers) return;
    int bits = 0;
    NERV_UNROLL
    for (int k = 0; k < kChunk; ++k) bits |= records[k] << 2 * k;
    (*backpointers)[first_step % kTileSteps / kChunk][u % kTileColumns] = bits;
  }

  NERV_INLINE void finish(typename Base::Cell cell) const { *total = cell.blank; }
};

template <class T>
struct Alignment {
  using A = Acc<T>;

  CtcBatch batch;
  View<const T> logits;
  CtcFrame<A, BestScore<A>>* frames;
  BestScore<A>* totals;

  NERV_INLINE BestPath<T> operator[](int64_t b) const {
    return {{batch, b, false, logits, frames}, totals + b, nullptr};
  }
};

// State 2u is the blank of column u, and 2u + 1 its label.
template <class T>
void trace_back(const Alignment<T>& alignment, const Tiling<BestPath<T>>& tiling, View<int64_t> path) {
  for_each_block<kTileColumns>(tiling.count, tiling.most_columns, 0, [=] NERV_DEVICE(const Block& block, int64_t b) {
    NERV_SHARED Backpointers backpointers;
    NERV_SHARED bool may_skip[kTileColumns];
    NERV_SHARED int states[kTileSteps], reached[2];
    BestPath<T> trellis = alignment[b];
    trellis.backpointers = &backpointers;
    const Utterance& utterance = trellis.utterance;
    if (trellis.columns() == 0) return;

    for (int step = utterance.frames, state = 2 * utterance.labels; step >= 0; step = reached[0], state = reached[1]) {
      auto tile = tiling.tile(trellis, b, step / kTileSteps, state / 2 / kTileColumns);
      tile.steps = round_up(step + 1 - tile.first_step, kChunk), tile.columns = state / 2 + 1 - tile.first_column;
      tile.below = nullptr, tile.right = nullptr, tile.finishes = step == utterance.frames;
      block.each_scalar(tile.columns, [&](int j) { may_skip[j] = trellis.column(tile.first_column + j).may_skip; });
      sweep(trellis, tile);

      if (block.leads()) {
        int k = step - tile.first_step, s = state - 2 * tile.first_column;
        for (; k >= 0 && s >= 0; --k) {
          states[k] = s;
          const int bits = backpointers[k / kChunk][s / 2] >> k % kChunk * 2, entered_blank = bits & kEnteredBlank;
          const int from_label = bits & kEnteredLabel ? 1 + (entered_blank & may_skip[s / 2]) : 0;
          s -= s % 2 ? from_label : entered_blank;
        }
        reached[0] = tile.first_step + k, reached[1] = 2 * tile.first_column + s;
      }
      block.synchronize();

      const int first = reached[0] + 1;
      block.each_scalar(std::min(step + 1, utterance.frames) - first, [&](int i) {
        const int s = states[first + i - tile.first_step];
        path(utterance.first_step + first + i, utterance.stream) =
            s % 2 ? alignment.batch.label(utterance, tile.first_column + s / 2) : alignment.batch.blank();
      });
    }
  });
}

// The score is summed anew along the path, in float64. An utterance with no path, or a bad one, gets -1 throughout.
template <class T>
void write_scores(const Alignment<T>& alignment, View<int64_t> path, View<Acc<T>> scores) {
  for_each_group(alignment.batch.count(), kWarp, [=] NERV_DEVICE(const Group& group, int64_t b) {
    const CtcBatch& batch = alignment.batch;
    const Utterance utterance = batch.utterance(b);
    const bool good = batch.check_labels(group, utterance);
    const bool found = utterance.fits() && (utterance.frames == 0 || alignment.totals[b].score > -kInfinity<Acc<T>>);
    double score = !good ? not_a_number<double>() : found ? 0 : -kInfinity<double>;
    group.each_scalar(utterance.frames, [&](int t) {
      const int64_t step = utterance.first_step + t, emitted = std::max<int64_t>(path(step, utterance.stream), 0);
      const auto softmax = alignment.frames[batch.slot(utterance) + t].softmax;
      score += softmax(value_of((&alignment.logits(step, utterance.stream))[emitted]));
    });
    score = group.all_reduce(score, std::plus<>());
    if (group.leads()) scores(b, 0) = score;
    if (!(score > -kInfinity<double>))
      group.each_scalar(utterance.frames, [&](int t) { path(utterance.first_step + t, utterance.stream) = -1; });
  });
}

void ctc_align(const Tensor& logits, const Tensor& targets, const Tensor& input_lengths, const Tensor& target_lengths,
               const OptionalTensor& target_ends, const OptionalTensor& starts, int64_t blank, int64_t most_labels,
               const Tensor& path, const Tensor& scores) {
  CtcBatch batch(logits, targets, input_lengths, target_lengths, target_ends, starts, blank, most_labels);
  NERV_CHECK(batch.most_labels() < kLongest / 2, "a target cannot have ", batch.most_labels(), " labels");
  const View<int64_t> classes = matrix<int64_t>("the path", path, {logits.size(0), logits.size(1)});
  NERV_CHECK(path.is_contiguous(), "the path must be contiguous");
  check_apart(path, {&logits, &targets, &input_lengths, &target_lengths, &starts, &scores});
  check_apart(scores, {&logits, &targets, &input_lengths, &target_lengths, &starts});
  const auto owners = batch.find_owners(logits);
  const AdjacentClasses rows(logits);
  dispatch_floating(logits, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    const Scratch<CtcFrame<A, BestScore<A>>> frames(logits, batch.rows());
    const Scratch<BestScore<A>> totals(logits, batch.count());
    const Alignment<T> alignment{batch, batch.rows_of<const T>("logits", rows), frames.data(), totals.data()};
    Tiling<BestPath<T>> tiling(batch.count(), batch.steps() + 1, batch.most_labels() + 1, true);
    const auto borders = tiling.allocate(logits);

    fill_bytes(classes.data, 0xff, batch.rows() * sizeof(int64_t));
    summarize_frames(batch, alignment.logits, alignment.frames);
    sweep_diagonals(tiling, tiling.diagonals() - 1, alignment);  // no tile needs the borders of the last
    trace_back(alignment, tiling, classes);
    write_scores(alignment, classes, per_sequence<A>("the scores", scores, batch.count()));
  });
}

NERV_OP(ctc_align);

}  // namespace nerv::trellis
