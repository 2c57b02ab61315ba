// The CPU side of rows.h. Threads share out the rows, or the stretches of rows that are very long.
// Where a row is cut depends on its length alone, so the result does not depend on the number of threads.
#pragma once

#include <vector>

#include "loops/stream.h"

namespace nerv {
namespace loops {

constexpr int kRowPart = 4096;
constexpr int64_t kRowStretch = 32 * kRowPart;

template <class... V>
struct RowPart {
  static constexpr int kStep = kSimdStep<V...>;
  int64_t origin;
  int count;
  List<const V*...> arrays;

  template <class F, class R = std::invoke_result_t<F, Value<V>...>>
  NERV_HD R sum(const F& f) const {
    return arrays.apply([&](const V*... in) {
      const auto term = [=](auto i) { return f(value_of(in[i])...); };
      return simd_fold<kStep>(count, R{0}, term, [](auto a, auto b) { return a + b; });
    });
  }

  NERV_HD auto maximum(bool locate) const {
    const auto x = [in = arrays.first()](auto i) { return value_of(in[i]); };
    using A = decltype(x(0));
    Maximum<A> top{simd_fold<kStep>(count, -kInfinity<A>, x, [](auto a, auto b) { return max_or_nan(a, b); }), 0};
    const auto where = [x, top](auto i) { return top.is(x(i)) ? static_cast<int>(i) : kRowPart; };
    if (locate)
      top.col = origin + simd_fold<kStep>(count, kRowPart, where, [](auto a, auto b) { return a < b ? a : b; });
    return top;
  }
};

// One thread's passes over columns [begin, end) of a row.
template <class Op, class Out, class... In>
class RowPasses {
 public:
  using State = typename Op::State;

  RowPasses(const Op& op, Window<Out, kRowPart>&& out, Window<In, kRowPart>&&... in)
      : op_(op), out_(out), in_(list(&in...)) {}

  __attribute__((flatten)) State summarize(int64_t row, int64_t begin, int64_t end) {
    State state{};
    int64_t col = begin;
    do {
      load(row, col, end);
      const State more = op_.summarize(part_);
      state = col == begin ? more : Op::merge(state, more);
    } while ((col += kRowPart) < end);
    return state;
  }

  template <class Writer>
  __attribute__((flatten)) void write(const Writer writer, int64_t row, int64_t begin, int64_t end, bool loaded) {
    for (int64_t col = begin; col < end; col += kRowPart) {
      if (!loaded) load(row, col, end);
      const Piece piece{row, col, part_.count};
      Out* const out = out_.place(piece);
      part_.arrays.apply([&](const In*... in) {
        simd_for<kSimdStep<Out, In...>>(piece.count, [&](auto i) { assign(out[i], writer(value_of(in[i])...)); });
      });
      with_exception(writer, col, piece.count, [out](int i, auto value) { assign(out[i], value); });
      out_.flush(piece);
    }
  }

 private:
  void load(int64_t row, int64_t col, int64_t end) {
    const Piece piece{row, col, static_cast<int>(std::min<int64_t>(kRowPart, end - col))};
    part_ = {col, piece.count, in_.apply([&](auto*... in) { return list(in->read(piece)...); })};
  }

  const Op& op_;
  Window<Out, kRowPart>& out_;
  List<Window<In, kRowPart>*...> in_;
  RowPart<In...> part_;
};

template <class Op, class Out, class... In>
void run_rows(const Op& op, int64_t rows, int64_t cols, bool rewrites, const Stream<Out>& out,
              const Stream<In>&... in) {
  using Passes = RowPasses<Op, Out, In...>;
  using Writer = WriterOf<Op>;
  const auto in_parallel = [&](int64_t count, int64_t size, const auto& body) {
    parallel_for(count, grain_for(size), [&](int64_t begin, int64_t end) {
      [&](Passes&& passes) {
        for (int64_t item = begin; item < end; ++item) body(passes, item);
      }(Passes(op, Window<Out, kRowPart>(out), Window<In, kRowPart>(in)...));
    });
  };

  if (cols <= kRowStretch) {
    return in_parallel(rows, cols, [&](Passes& passes, int64_t row) {
      if constexpr (std::is_void_v<Writer>) {
        op.finish(op.at(row), passes.summarize(row, 0, cols), true);
      } else {
        const Writer writer = op.finish(op.at(row), passes.summarize(row, 0, cols), true);
        if (rewrites) passes.write(writer, row, 0, cols, cols <= kRowPart);
      }
    });
  }

  const int64_t stretches = ceil_div(cols, kRowStretch);
  const auto for_stretches = [&](const auto& body) {
    in_parallel(rows * stretches, kRowStretch, [&](Passes& passes, int64_t item) {
      const int64_t begin = item % stretches * kRowStretch;
      body(passes, item, begin, std::min(begin + kRowStretch, cols));
    });
  };
  std::vector<typename Op::State> states(rows * stretches);
  for_stretches([&](Passes& passes, int64_t item, int64_t begin, int64_t end) {
    states[item] = passes.summarize(item / stretches, begin, end);
  });
  const auto finish = [&](int64_t row) {
    auto* state = &states[row * stretches];
    for (int64_t step = 1; step < stretches; step *= 2) {
      for (int64_t i = 0; i + step < stretches; i += 2 * step) state[i] = Op::merge(state[i], state[i + step]);
    }
    return op.finish(op.at(row), *state, true);
  };
  if constexpr (std::is_void_v<Writer>) {
    for (int64_t row = 0; row < rows; ++row) finish(row);
  } else {
    std::vector<Writer> writers(rows);
    for (int64_t row = 0; row < rows; ++row) writers[row] = finish(row);
    if (!rewrites) return;
    for_stretches([&](Passes& passes, int64_t item, int64_t begin, int64_t end) {
      passes.write(writers[item / stretches], item / stretches, begin, end, false);
    });
  }
}

}  // namespace loops

template <class Op, class Out, class First, class... In>
void rewrite_rows(const Op& op, const View<Out>& out, const View<First>& first, const View<In>&... in) {
  loops::run_rows(op, first.rows, first.cols, bool(out), stream(out), stream(first), stream(in)...);
}

}  // namespace nerv
