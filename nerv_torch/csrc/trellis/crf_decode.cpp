// Viterbi for the CRF. The sweep keeps no backpointers: the traceback finds the one that it needs at each frame.
#include "trellis/crf.h"

namespace nerv::trellis {

// The first i in [0, count) with the largest `score(i)`. NaN is the largest.
template <class A, class Score>
NERV_INLINE int argmax(const Group& group, int count, const Score& score) {
  struct Best {
    A score;
    int at;
  } best{-kInfinity<A>, 0};
  group.each_scalar(count, [&](int i) {
    if (const A x = score(i); beats(x, best.score)) best = {x, i};
  });
  const auto merge = [](Best a, Best b) {
    return beats(b.score, a.score) || (!beats(a.score, b.score) && b.at < a.at) ? b : a;
  };
  return group.all_reduce(best, merge).at;
}

template <class T>
void trace_back(const Crf<T>& crf, View<int64_t> path) {
  using A = Acc<T>;
  for_each_group(crf.batch.count(), kWarp, [=] NERV_DEVICE(const Group& group, int64_t b) {
    const CrfBatch& batch = crf.batch;
    const Sequence sequence = batch.sequence(b);
    for (int t = sequence.frames, tag = -1; (t = batch.neighbor(sequence, t, -1)) >= 0;) {
      const A* const into_tag = crf.transitions.to_from + tag * crf.transitions.pitch;
      tag = argmax<A>(group, batch.tags(), [&, alpha = crf.alpha(sequence, t)](int i) {
        return alpha(i) + (tag < 0 ? batch.parameter<A>(kEndRow, i) : into_tag[i]);
      });
      if (group.leads()) path(sequence.first_step + t, sequence.stream) = tag;
    }
  });
}

void crf_decode(const Tensor& emissions, const Tensor& transitions, const OptionalTensor& lengths,
                const OptionalTensor& starts, const OptionalTensor& mask, const Tensor& out) {
  const CrfBatch batch(emissions, transitions, lengths, starts, mask);
  const View<int64_t> path = matrix<int64_t>("out", out, {emissions.size(0), emissions.size(1)});
  NERV_CHECK(out.is_contiguous(), "out must be contiguous");
  check_apart(out, {&emissions, &transitions, &lengths, &starts, &mask});
  const AdjacentClasses rows(emissions);
  dispatch_floating(emissions, [&](auto type) {
    using T = typename decltype(type)::type;
    const Scratch<Acc<T>> arrivals(emissions, batch.rows() * batch.row_pitch());
    Crf<T> crf{batch, batch.rows_of<const T>("emissions", rows), arrivals.data()};
    fill_bytes(path.data, 0xff, batch.rows() * sizeof(int64_t));
    const auto tables = crf.template sweep<false>(emissions, 1);
    trace_back(crf, path);
  });
}

NERV_OP(crf_decode);

}  // namespace nerv::trellis
