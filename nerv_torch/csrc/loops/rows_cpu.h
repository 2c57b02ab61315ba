// The CPU side of rows.h. Threads divide the rows among them, and cut very long rows into stretches.
// Where a row is cut depends on its length alone, so the result does not depend on the number of threads.
#pragma once

#include <vector>

#include "loops/stream.h"

namespace nerv {
namespace loops {

constexpr int kRowPart = 4096, kRowBlock = 1024, kMaxRows = 32;  // a block's limits, in elements and in rows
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
      return simd_reduce<kStep>(count, R{0}, term, [](auto a, auto b) { return a + b; });
    });
  }

  NERV_HD auto maximum(bool locate) const {
    const auto x = [in = arrays.first()](auto i) { return value_of(in[i]); };
    using A = decltype(x(0));
    Maximum<A> top{simd_reduce<kStep>(count, -kInfinity<A>, x, [](auto a, auto b) { return max_or_nan(a, b); }), 0};
    const auto where = [x, top](auto i) { return top.is(x(i)) ? static_cast<int>(i) : kRowPart; };
    if (locate)
      top.col = origin + simd_reduce<kStep>(count, kRowPart, where, [](auto a, auto b) { return a < b ? a : b; });
    return top;
  }
};

template <class V>
struct Pitched {
  V* first;
  int64_t pitch;

  NERV_HD V* operator[](int r) const { return first + r * pitch; }
};

// One thread's passes over a block, which is one part of a long row or several short rows. A short row's work is one
// long chain of dependent steps, and taking many rows through each pass lets the processor overlap their chains.
template <class Op, class Out, class... In>
class RowPasses {
 public:
  using State = typename Op::State;

  RowPasses(const Op& op, Window<Out, kRowPart>&& out, Window<In, kRowPart>&&... in)
      : op_(op), out_(out), in_(list(&in...)) {}

  void load(int64_t row, int64_t col, int rows, int64_t end) {
    block_ = {row, col, rows, static_cast<int>(std::min<int64_t>(kRowPart, end - col))};
    rows_ = in_.apply(
        [&](auto*... in) { return list(Pitched<const In>{in->read(in->piece_of(block_)), in->pitch(block_)}...); });
  }

  __attribute__((flatten, noinline)) void summarize(State* states) const {
    const Op op = op_;
    rows_.apply([&, block = block_](const Pitched<const In>... in) {
      for (int r = 0; r < block.rows; ++r) {
        RowPart<In...> part{block.col, block.cols, list(in[r]...)};
        states[r] = op.summarize(part);
      }
    });
  }

  template <class Writer>
  __attribute__((flatten, noinline)) void write(const Writer* writers) {
    const Pitched<Out> out{out_.place(out_.piece_of(block_)), out_.pitch(block_)};
    rows_.apply([&, block = block_](const Pitched<const In>... in) {
      for (int r = 0; r < block.rows; ++r) {
        const Writer writer = writers[r];
        simd_for<kSimdStep<Out, In...>>(block.cols, [&](auto i) { assign(out[r][i], writer(value_of(in[r][i])...)); });
        with_special_column(writer, block.col, block.cols, [&](int i, auto value) { assign(out[r][i], value); });
      }
    });
    out_.flush(out_.piece_of(block_));
  }

  // `summarize` and `write` for columns [begin, end) of one row, part by part.
  State summarize(int64_t row, int64_t begin, int64_t end) {
    State state{}, more;
    for (int64_t col = begin; col < end; col += kRowPart) {
      load(row, col, 1, end), summarize(&more);
      state = col == begin ? more : Op::merge(state, more);
    }
    return state;
  }

  template <class Writer>
  void write(const Writer& writer, int64_t row, int64_t begin, int64_t end) {
    for (int64_t col = begin; col < end; col += kRowPart) load(row, col, 1, end), write(&writer);
  }

 private:
  const Op& op_;
  Window<Out, kRowPart>& out_;
  List<Window<In, kRowPart>*...> in_;
  RowBlock block_;
  List<Pitched<const In>...> rows_;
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

  if (cols <= kRowPart) {
    const int height = std::clamp<int>(kRowBlock / (cols + 1), 1, kMaxRows);
    return in_parallel(ceil_div(rows, height), height * cols, [&](Passes& passes, int64_t block) {
      const int64_t top = block * height;
      const int count = std::min<int64_t>(height, rows - top);
      typename Op::State states[kMaxRows];
      passes.load(top, 0, count, cols), passes.summarize(states);
      const Op local = op;  // known not to change as the results are stored
      if constexpr (std::is_void_v<Writer>) {
        for (int r = 0; r < count; ++r) local.finish(local.at(top + r), states[r], true);
      } else {
        Writer writers[kMaxRows];
        for (int r = 0; r < count; ++r) writers[r] = local.finish(local.at(top + r), states[r], true);
        if (rewrites) passes.write(writers);
      }
    });
  }

  if (cols <= kRowStretch) {
    return in_parallel(rows, cols, [&](Passes& passes, int64_t row) {
      if constexpr (std::is_void_v<Writer>) {
        op.finish(op.at(row), passes.summarize(row, 0, cols), true);
      } else {
        const Writer writer = op.finish(op.at(row), passes.summarize(row, 0, cols), true);
        if (rewrites) passes.write(writer, row, 0, cols);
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
      passes.write(writers[item / stretches], item / stretches, begin, end);
    });
  }
}

}  // namespace loops

template <class Op, class Out, class First, class... In>
void rewrite_rows(const Op& op, const View<Out>& out, const View<First>& first, const View<In>&... in) {
  expect_writes(out);
  loops::run_rows(op, first.rows, first.cols, bool(out), stream(out), stream(first), stream(in)...);
}

}  // namespace nerv
