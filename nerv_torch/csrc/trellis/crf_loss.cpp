// The CRF's loss, its gradients and its marginals.
#include "loops/lanes.h"
#include "trellis/crf.h"

namespace nerv::trellis {

// The given tags of a batch.
struct Tags {
  Integers values;
  Fault fault;

  // The tag of frame t, or -1 for a bad one.
  NERV_INLINE int at(const CrfBatch& batch, const Sequence& sequence, int t) const {
    const int64_t tag = values(sequence.first_step + t, sequence.stream);
    return fault.within(tag, batch.tags()) ? tag : -1;
  }

  // The row of the parameter that leads into frame t.
  NERV_INLINE int row_into(const CrfBatch& batch, const Sequence& sequence, int t) const {
    const int before = batch.neighbor(sequence, t, -1);
    return before < 0 ? kStartRow : kFirstTagRow + std::max(at(batch, sequence, before), 0);
  }
};

template <class T>
void write_crf_losses(const Crf<T>& crf, Tags tags, View<Acc<T>> losses) {
  using A = Acc<T>;
  for_each_group(crf.batch.count(), kWarp, [=] NERV_DEVICE(const Group& group, int64_t b) {
    const CrfBatch& batch = crf.batch;
    const Sequence sequence = batch.sequence(b);
    const int last = batch.neighbor(sequence, sequence.frames, -1);
    double given = 0, loss = sequence.good ? 0 : not_a_number<double>();
    group.each_scalar(last + 1, [&](int t) {
      if (!batch.is_live(sequence.first_step + t, sequence.stream)) return;
      const int tag = tags.at(batch, sequence, t);
      if (tag < 0) return void(given = not_a_number<double>());
      given += value_of((&crf.emissions(sequence.first_step + t, sequence.stream))[tag]);
      given += batch.parameter<double>(tags.row_into(batch, sequence, t), tag);
      if (t == last) given += batch.parameter<double>(kEndRow, tag);
    });
    given = group.all_reduce(given, std::plus<>());
    if (last >= 0) {
      const auto ended = [&, alpha = crf.alpha(sequence, last)](int j) {
        return alpha(j) + batch.parameter<A>(kEndRow, j);
      };
      const LogSoftmax<A> total = log_softmax_of<A>(group, batch.tags(), ended);
      loss = crf.subtracted[b] + total.shift + total.log_sum - given;
    }
    if (group.leads()) losses(b, 0) = loss;
  });
}

// For the gradient of the parameter, the probability of entering a frame's tag j by row r is
// exp(before[r] + parameter[r][j] + after[j]). For the end row, the frame's forward arrivals replace the parameter.
template <class A>
struct FrameTerms {
  struct alignas(16) Given {
    A scale;
    int tag, row_into, is_last;
  };
  A *before, *after;  // [slots, tags + 2] and [slots, row_pitch]
  Given* given;       // [slots], or null if the parameter needs no gradient
};

// Writes the marginals or, with tags, the gradient of the emissions.
template <class T>
void write_marginals(const Crf<T>& crf, Tags tags, View<const Acc<T>> errs, FrameTerms<Acc<T>> terms, View<T> out) {
  using A = Acc<T>;
  for_each_group(crf.batch.rows(), crf.batch.tags(), [=] NERV_DEVICE(const Group& group, int64_t row) {
    const CrfBatch& batch = crf.batch;
    const Frame frame = batch.frame(row);
    const int64_t slot = batch.slot(frame);
    const int count = batch.tags();
    T* const result = &out(frame.step, frame.stream);
    A *const before = terms.before + slot * (count + kFirstTagRow), *const after =
                                                                        terms.after + slot * batch.row_pitch();
    const bool is_live = frame.sequence >= 0 && batch.is_live(frame.step, frame.stream);
    if (terms.given) {
      group.each(count + kFirstTagRow, [=](auto r) { before[r] = -kInfinity<A>; });
      group.each(batch.row_pitch(), [=](auto j) { after[j] = -kInfinity<A>; });
      if (group.leads()) terms.given[slot] = {};
      group.synchronize();
    }
    if (!is_live) return fill_zeros(group, result, count);

    const Sequence sequence = batch.sequence(frame.sequence);
    const int t = frame.step - sequence.first_step, tag = tags.values ? tags.at(batch, sequence, t) : -1;
    const A scale = tags.values && tag < 0 ? not_a_number<A>() : errs ? errs(frame.sequence, 0) : 1;
    const A* const beta = crf.arrivals_at(slot, true);
    const auto through = [=, alpha = crf.alpha(sequence, t)](auto j) { return alpha(j) + beta[j]; };
    const LogSoftmax<A> softmax = log_softmax_of<A>(group, count, through);
    group.each(count,
               [=](auto j) { assign(result[j], scale * (softmax.probability(through(j)) - (j == tag ? 1 : 0))); });
    if (!terms.given) return;

    const T* const emitted = &crf.emissions(frame.step, frame.stream);
    group.each(count, [=](auto j) { after[j] = softmax(value_of(emitted[j]) + beta[j]); });
    const int previous = batch.neighbor(sequence, t, -1);
    if (previous >= 0) {
      const auto alpha = crf.alpha(sequence, previous);
      const A best = shift_for(group.reduce(count, -kInfinity<A>, alpha, Larger()));
      group.each(count, [=](auto i) { before[kFirstTagRow + i] = alpha(i) - best; });
    }
    if (group.leads()) {
      const bool is_last = batch.neighbor(sequence, t, 1) < 0;
      if (previous < 0) before[kStartRow] = 0;
      if (is_last) before[kEndRow] = 0;
      terms.given[slot] = {scale, tag, tags.row_into(batch, sequence, t), is_last};
    }
  });
}

#ifdef __CUDACC__
constexpr int kTagsAtOnce = 4;
#else
constexpr int kTagsAtOnce = 16;
#endif

// A thread sums a few elements of the gradient over a run of frames, and a second pass adds up the runs. Their number
// depends on the shape alone, so the sum has a fixed order.
template <class A>
void write_parameter_gradient(const CrfBatch& batch, const A* arrivals, FrameTerms<A> terms, const Tensor& beside,
                              Cells grad) {
  constexpr int N = kTagsAtOnce;
  const int rows = batch.tags() + kFirstTagRow, pitch = batch.row_pitch(), across = pitch / N;
  const int runs = std::clamp<int64_t>(batch.rows() / 16, 1, std::max((1 << 20) / (rows * pitch), 1));
  const int64_t run_length = ceil_div(batch.rows(), runs);
  const Scratch<A> scratch(beside, int64_t{runs} * rows * pitch);
  A* const partials = scratch.data();

  for_each_group(runs * rows * across, 1, [=] NERV_DEVICE(const Group&, int64_t wide_item) {
    const int item = wide_item, first = item % across * N, r = item / across % rows, run = item / across / rows;
    Pack<A, N> sum{}, scores;
    for (int k = 0; k < N; ++k) scores.at[k] = batch.parameter<A>(r, std::min(first + k, batch.tags() - 1));
    const int64_t end = std::min((run + 1) * run_length, batch.rows());
    for (int64_t slot = run * run_length; slot < end; ++slot) {
      const auto given = terms.given[slot];
      const A before = terms.before[slot * rows + r];
      const auto after = *reinterpret_cast<const Pack<A, N>*>(terms.after + slot * pitch + first);
      if (r == kEndRow) scores = *reinterpret_cast<const Pack<A, N>*>(arrivals + slot * pitch + first);
      const int taken = r == given.row_into || (r == kEndRow && given.is_last) ? given.tag - first : -1;
      each_lane<N>([&](int k) {
        const A log_probability = before + scores.at[k] + after.at[k];
        sum.at[k] += given.scale * (falloff(log_probability > 0 ? 0 : log_probability) - (k == taken ? 1 : 0));
      });
    }
    reinterpret_cast<Pack<A, N>*>(partials)[item] = sum;
  });

  for_each_group(rows * batch.tags(), ceil_div(runs, 4), [=] NERV_DEVICE(const Group& group, int64_t wide_item) {
    const int item = wide_item, r = item / batch.tags(), j = item % batch.tags();
    A sum = 0;
    group.each_scalar(runs, [&](int run) { sum += partials[(run * rows + r) * pitch + j]; });
    sum = group.all_reduce(sum, std::plus<>());
    if (group.leads()) grad.set(r, j, sum);
  });
}

Tags tags_of(const Tensor& tags, const Tensor& emissions) {
  return {Integers("tags", tags, Shape{emissions.size(0), emissions.size(1)}), Fault("tag")};
}

// `saved` takes the arrivals of both directions. If it is empty, there will be no gradient.
void crf_loss(const Tensor& emissions, const Tensor& transitions, const Tensor& tags, const OptionalTensor& lengths,
              const OptionalTensor& starts, const OptionalTensor& mask, const Tensor& losses, const Tensor& saved) {
  const CrfBatch batch(emissions, transitions, lengths, starts, mask);
  const Tags given = tags_of(tags, emissions);
  check_apart(losses, {&emissions, &transitions, &tags, &lengths, &starts, &mask, &saved});
  const AdjacentClasses rows(emissions);
  dispatch_floating(emissions, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    const int64_t size = batch.rows() * batch.row_pitch();
    A* const kept = saved_values<A>(saved, 2 * size, true);
    const Scratch<A> unkept(emissions, kept ? 0 : size);
    const Scratch<double> subtracted(emissions, batch.count());
    Crf<T> crf{batch, batch.rows_of<const T>("emissions", rows), kept ? kept : unkept.data(), {}, subtracted.data()};
    fill_bytes(kept, 0, saved.numel() * sizeof(A));
    crf.template sweep<true>(emissions, kept ? 2 : 1);
    write_crf_losses(crf, given, per_sequence<A>("the losses", losses, batch.count()));
  });
}

// An empty `transitions_grad` is not computed.
void crf_loss_grad(const OptionalTensor& errs, const Tensor& saved, const Tensor& emissions, const Tensor& transitions,
                   const Tensor& tags, const OptionalTensor& lengths, const OptionalTensor& starts,
                   const OptionalTensor& mask, const Tensor& emissions_grad, const Tensor& transitions_grad) {
  CrfBatch batch(emissions, transitions, lengths, starts, mask);
  check_apart(emissions_grad, {&errs, &saved, &emissions, &transitions, &tags, &lengths, &starts, &mask});
  check_apart(transitions_grad, {&saved, &transitions, &emissions_grad});
  const auto owners = batch.find_owners(emissions);
  const AdjacentClasses rows(emissions);
  dispatch_floating(emissions, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    const bool both = transitions_grad.numel() > 0;
    const int64_t slots = both ? batch.rows() : 0;
    const Scratch<A> scores(emissions, slots * (batch.row_pitch() + batch.tags() + kFirstTagRow));
    const Scratch<typename FrameTerms<A>::Given> given(emissions, slots);
    const FrameTerms<A> terms{scores.data() + slots * batch.row_pitch(), scores.data(), given.data()};
    const Crf<T> crf{batch, batch.rows_of<const T>("emissions", rows),
                     saved_values<A>(saved, 2 * batch.rows() * batch.row_pitch(), false)};
    write_marginals(crf, tags_of(tags, emissions), per_sequence<const Acc<T>>("errs", errs, batch.count()), terms,
                    batch.rows_of<T>("the gradient of the emissions", emissions_grad));
    if (!both) return;
    const Shape shape{batch.tags() + kFirstTagRow, batch.tags()};
    write_parameter_gradient(batch, crf.arrivals, terms, emissions,
                             matrix_cells("the gradient of the transitions", transitions_grad, shape));
  });
}

void crf_marginals(const Tensor& emissions, const Tensor& transitions, const OptionalTensor& lengths,
                   const OptionalTensor& starts, const OptionalTensor& mask, const Tensor& out) {
  CrfBatch batch(emissions, transitions, lengths, starts, mask);
  check_apart(out, {&emissions, &transitions, &lengths, &starts, &mask});
  const auto owners = batch.find_owners(emissions);
  const AdjacentClasses rows(emissions);
  dispatch_floating(emissions, [&](auto type) {
    using T = typename decltype(type)::type;
    const Scratch<Acc<T>> arrivals(emissions, 2 * batch.rows() * batch.row_pitch());
    Crf<T> crf{batch, batch.rows_of<const T>("emissions", rows), arrivals.data()};
    crf.template sweep<true>(emissions, 2);
    write_marginals(crf, {{}, Fault("tag")}, {}, {}, batch.rows_of<T>("out", out));
  });
}

NERV_OP(crf_loss);
NERV_OP(crf_loss_grad);
NERV_OP(crf_marginals);

}  // namespace nerv::trellis
