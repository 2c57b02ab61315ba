// The CTC loss and its gradient.
//
// The forward op reads the logits once, runs the forward and backward recursions side by side, and saves the occupancy
// of each label at each frame. The blank's is what they leave of 1. The backward op is one more pass over the logits.
#include "trellis/ctc.h"

namespace nerv::trellis {

// Where the [frames, labels] matrix of each utterance lies in an array of `size` cells. ops/trellis/ctc.py sizes the
// saved tensor by the same rule. Concatenated targets go by label, because the host knows only their total length.
struct CellLayout {
  bool by_label;
  int64_t most_labels, size;

  CellLayout(const CtcBatch& batch, bool concatenated_and_padded)
      : by_label(concatenated_and_padded),
        most_labels(batch.most_labels()),
        size(by_label ? batch.steps() * batch.concatenated_labels() : batch.rows() * most_labels) {}

  NERV_INLINE int64_t at(const CtcBatch& batch, const Utterance& utterance, int t) const {
    const int64_t first = by_label ? batch.steps() * utterance.first_label : batch.slot(utterance) * most_labels;
    return first + int64_t{t} * utterance.labels;
  }
};

// The saved tensor holds one for each row, and then the cells.
template <class A>
struct SavedFrame {
  LogSoftmax<A> softmax;
  A blank_occupancy;
};

template <class T>
struct SumOfPaths : CtcTrellis<T, Probability<Acc<T>>> {
  using Base = CtcTrellis<T, Probability<Acc<T>>>;
  using Record = typename Base::Weight;

  Record* history;  // [frames, labels], or null
  Record* total;    // or null

  // Alpha has the frame's emission and beta has not, so their product has it once.
  NERV_INLINE Record advance(typename Base::Column column, typename Base::Cell& cell, Record left,
                             typename Base::Input input, int step) const {
    const Record arrived = this->move(column, cell, left, input, step).at_label;
    return choose(this->reversed(), arrived, cell.label);
  }

  NERV_INLINE void store(int u, int first_step, const Record (&records)[kChunk]) const {
    const int labels = this->utterance.labels, count = history && u < labels ? this->utterance.frames - first_step : 0;
    const int64_t at = int64_t{first_step} * labels + u, last = int64_t{this->utterance.frames} * labels - 1;
    const int stride = this->reversed() ? -labels : labels;
    Record* to = history + (this->reversed() ? last - at : at);
    NERV_UNROLL
    for (int k = 0; k < kChunk; ++k, to += stride)
      if (k < count) *to = records[k];
  }

  NERV_INLINE void finish(typename Base::Cell cell) const {
    if (total) *total = cell.blank;
  }
};

template <class T>
struct CtcLoss {
  using A = Acc<T>;
  using Weight = Probability<A>;

  CtcBatch batch;
  CellLayout cells;
  View<const T> logits;
  CtcFrame<A, Weight>* frames;
  Weight *alpha, *beta, *totals;

  // The forward trellises, and then the backward ones.
  NERV_INLINE SumOfPaths<T> operator[](int64_t number) const {
    const bool reversed = number >= batch.count();
    const int64_t b = number - (reversed ? batch.count() : 0);
    const CtcTrellis<T, Weight> trellis(batch, b, reversed, logits, frames);
    Weight* const history = alpha ? (reversed ? beta : alpha) + cells.at(batch, trellis.utterance, 0) : nullptr;
    return {trellis, history, reversed ? nullptr : totals + b};
  }
};

// Also leaves in `totals` a zero for an utterance that has no path, and NaN for a bad one.
template <class A>
void write_losses(const CtcBatch& batch, const CtcFrame<A, Probability<A>>* frames, Probability<A>* totals, bool mean,
                  bool zero_infinity, View<A> losses) {
  using Weight = Probability<A>;
  for_each_group(batch.count(), kWarp, [=] NERV_DEVICE(const Group& group, int64_t b) {
    const Utterance utterance = batch.utterance(b);
    const auto log_sum = [own = frames + batch.slot(utterance)](auto t) { return double{own[t].softmax.log_sum}; };
    const double normalizer = group.reduce(utterance.frames, 0., log_sum, std::plus<>());
    const bool good = batch.check_labels(group, utterance) && normalizer == normalizer;
    if (!group.leads()) return;
    Weight total = !utterance.fits() ? Weight::zero() : utterance.frames == 0 ? Weight::one() : totals[b];
    if (!good) total.mantissa = not_a_number<A>();
    totals[b] = total;
    const double loss = normalizer - total.log();
    const double divisor = mean ? static_cast<double>(batch.count()) * std::max(utterance.labels, 1) : 1;
    losses(b, 0) = zero_infinity && loss == kInfinity<double> ? 0 : loss / divisor;
  });
}

// `saved` starts as zeros.
template <class A>
void save_occupancies(const CtcBatch& batch, CellLayout cells, const CtcFrame<A, Probability<A>>* frames,
                      const Probability<A>* alphas, const Probability<A>* betas, const Probability<A>* totals,
                      A* saved) {
  for_each_group(batch.rows(), ceil_div(batch.most_labels(), 4), [=] NERV_DEVICE(const Group& group, int64_t row) {
    const Frame frame = batch.frame(row);
    if (frame.sequence < 0) return;
    const Utterance utterance = batch.utterance(frame.sequence);
    const Probability<A> total = totals[frame.sequence];
    const auto [softmax, blank] = frames[batch.slot(frame)];
    SavedFrame<A> result{softmax, 0};
    if (total.mantissa != total.mantissa) {
      result.softmax.log_sum = not_a_number<A>();
    } else if (total.exponent <= total.kLowest) {
      result.softmax.log_sum = kInfinity<A>;  // makes every probability 0, and so the gradient
    } else {
      const int t = frame.step - utterance.first_step;
      const Probability<A>* const alpha = alphas + cells.at(batch, utterance, t);
      const Probability<A>* const beta = betas + cells.at(batch, utterance, t);
      A* const occupancy = saved + 3 * batch.rows() + cells.at(batch, utterance, t);
      const auto term = [=](auto u) { return occupancy[u] = (alpha[u] * beta[u]).share_of(total); };
      const A of_labels = group.reduce(utterance.labels, A{0}, term, std::plus<>());
      if (blank.exponent > blank.kLowest) result.blank_occupancy = Larger()(1 - of_labels, A{0});
    }
    if (group.leads()) reinterpret_cast<SavedFrame<A>*>(saved)[batch.slot(frame)] = result;
  });
}

// The occupancies of a run of classes. Labels repeat, so they are summed by class, and in fixed point: integer atomics
// give the same sum in any order. An occupancy is at most 1, so the unit is far below A's rounding error there.
template <class A>
class ClassBins {
 public:
  static constexpr int kClasses = 512;

  NERV_INLINE void clear(const Group& group, int count) {
    group.each(place(count), [&](auto i) { bins_[i] = 0; });
  }

  NERV_INLINE void add(int i, A occupancy) {
    const Fixed units = static_cast<Fixed>(occupancy * kOne + A{0.5});
#ifdef __CUDACC__
    if (units > 0) atomicAdd(reinterpret_cast<std::make_unsigned_t<Fixed>*>(bins_ + place(i)), units);
#else
    bins_[i] += units;
#endif
  }

  NERV_INLINE A operator[](int64_t i) const { return static_cast<A>(bins_[place(i)]) * (1 / kOne); }

 private:
  using Fixed = std::conditional_t<sizeof(A) == 4, int, long long>;
  static constexpr A kOne = Fixed{1} << (8 * sizeof(Fixed) - 2);

  // A thread of a GPU reads a vector's worth of adjacent bins. The gaps spread those of a warp over the banks.
  template <class I>
  static NERV_INLINE I place(I i) {
    return kWarpsPerBlock > 1 ? i + (static_cast<unsigned>(i) / kWarp) : i;
  }

  Fixed bins_[kClasses + kClasses / kWarp];
};

template <class T>
void write_gradient(const CtcBatch& batch, CellLayout cells, View<const T> logits, const Acc<T>* saved,
                    View<const Acc<T>> errs, bool mean, bool norm_by_times, View<T> grad) {
  using A = Acc<T>;
  for_each_group(batch.rows(), kWarp, [=] NERV_DEVICE(const Group& group, int64_t row) {
    NERV_SHARED ClassBins<A> bins_of_warps[kWarpsPerBlock];
    ClassBins<A>& bins = bins_of_warps[group.warp()];
    const Frame frame = batch.frame(row);
    T* const out = &grad(frame.step, frame.stream);
    if (frame.sequence < 0) return fill_zeros(group, out, batch.classes());

    const Utterance utterance = batch.utterance(frame.sequence);
    const SavedFrame<A> own = reinterpret_cast<const SavedFrame<A>*>(saved)[batch.slot(frame)];
    const A* const occupancy = saved + 3 * batch.rows() + cells.at(batch, utterance, frame.step - utterance.first_step);
    A scale = errs ? errs(frame.sequence, 0) : 1;
    if (mean) scale /= static_cast<A>(batch.count()) * std::max(utterance.labels, 1);
    if (norm_by_times) scale /= utterance.frames;

    NERV_ROLLED
    for (int first = 0; first < batch.classes(); first += bins.kClasses) {
      const int count = std::min(batch.classes() - first, +bins.kClasses);
      const auto add = [&](int label, A share) {
        if (first <= label && label < first + count) bins.add(label - first, share);
      };
      bins.clear(group, count);
      group.synchronize();
      if (group.leads()) add(batch.blank(), own.blank_occupancy);
      group.each_scalar(utterance.fits() ? utterance.labels : 0, [&](int u) {
        if (const A share = occupancy[u]; share > 0) add(batch.label(utterance, u), share);
      });
      group.synchronize();
      transform(
          group, &logits(frame.step, frame.stream) + first, out + first, count,
          [&bins, scale, softmax = own.softmax](A x, auto i) { return scale * (softmax.probability(x) - bins[i]); });
      group.synchronize();
    }
  });
}

// With `mean`, the losses are divided so that their sum is torch's mean. An empty `saved` asks for no gradient.
void ctc_loss(const Tensor& logits, const Tensor& targets, const Tensor& input_lengths, const Tensor& target_lengths,
              const OptionalTensor& target_ends, const OptionalTensor& starts, int64_t blank, int64_t most_labels,
              bool mean, bool zero_infinity, const Tensor& losses, const Tensor& saved) {
  CtcBatch batch(logits, targets, input_lengths, target_lengths, target_ends, starts, blank, most_labels);
  const CellLayout cells(batch, target_ends && !starts);
  check_apart(losses, {&logits, &targets, &input_lengths, &target_lengths, &starts, &saved});
  const auto owners = batch.find_owners(logits);
  const AdjacentClasses rows(logits);
  dispatch_floating(logits, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    A* const kept = saved_values<A>(saved, 3 * batch.rows() + cells.size, true);
    const int directions = kept ? 2 : 1;
    const Scratch<CtcFrame<A, Probability<A>>> frames(logits, batch.rows());
    const Scratch<Probability<A>> weights(logits, batch.count() + (kept ? 2 * cells.size : 0));
    Probability<A>*const totals = weights.data(), *const alpha = kept ? totals + batch.count() : nullptr;
    const CtcLoss<T> loss{batch,         cells, batch.rows_of<const T>("logits", rows),
                          frames.data(), alpha, kept ? alpha + cells.size : nullptr,
                          totals};
    Tiling<SumOfPaths<T>> tiling(directions * batch.count(), batch.steps() + 1, batch.most_labels() + 1, false);
    const auto borders = tiling.allocate(logits);

    fill_bytes(kept, 0, saved.numel() * sizeof(A));
    summarize_frames(batch, loss.logits, loss.frames);
    sweep_diagonals(tiling, tiling.diagonals(), loss);
    write_losses(batch, loss.frames, totals, mean, zero_infinity, per_sequence<A>("the losses", losses, batch.count()));
    if (kept) save_occupancies(batch, cells, loss.frames, loss.alpha, loss.beta, totals, kept);
  });
}

// `grad` may be `logits` itself.
void ctc_loss_grad(const OptionalTensor& errs, const Tensor& saved, const Tensor& logits, const Tensor& targets,
                   const Tensor& input_lengths, const Tensor& target_lengths, const OptionalTensor& target_ends,
                   const OptionalTensor& starts, int64_t blank, int64_t most_labels, bool mean, bool norm_by_times,
                   const Tensor& grad) {
  CtcBatch batch(logits, targets, input_lengths, target_lengths, target_ends, starts, blank, most_labels);
  const CellLayout cells(batch, target_ends && !starts);
  check_same_or_apart(grad, {&logits});
  check_apart(grad, {&errs, &saved, &targets, &input_lengths, &target_lengths, &starts});
  const auto owners = batch.find_owners(logits);
  const AdjacentClasses rows(logits);
  dispatch_floating(logits, [&](auto type) {
    using T = typename decltype(type)::type;
    write_gradient(batch, cells, batch.rows_of<const T>("logits", rows),
                   saved_values<const Acc<T>>(saved, 3 * batch.rows() + cells.size, false),
                   per_sequence<const Acc<T>>("errs", errs, batch.count()), mean, norm_by_times,
                   batch.rows_of<T>("grad", grad));
  });
}

NERV_OP(ctc_loss);
NERV_OP(ctc_loss_grad);

}  // namespace nerv::trellis
