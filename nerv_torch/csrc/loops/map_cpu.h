// The CPU side of map.h. Narrow or dense matrices are one flat array, so that short rows cost no short loops.
#pragma once

#include "loops/stream.h"

namespace nerv {
namespace loops {

constexpr int kMapPiece = 1024, kNarrow = 128;

template <class F, class Outs, class... In>
NERV_HD void map_arrays(const F f, int64_t first, int count, const Outs outs, const In*... in) {
  outs.apply([&](auto*... out) __attribute__((always_inline)) {
    simd_for<kSimdStep<decltype(*out)..., In...>>(count, [&](auto i) __attribute__((always_inline)) {
      const auto results = evaluate(f, first + i, value_of(in[i])...);
      int n = 0;
      (assign(out[i], nth(results, n++)), ...);
    });
  });
}

template <class... Out>
struct MapInto {
  template <class F, class... In>
  __attribute__((noinline)) static void run(const F& f, int64_t rows, int64_t cols, const Stream<Out>&... out,
                                            const Stream<In>&... in) {
    // Pieces start with a row where they can, so that a repeated row is put in its buffer only once.
    const bool dense = (out.dense() && ...) && (in.dense() && ...);
    const bool span_rows = cols < kNarrow || ((out.dense() && ...) && ((in.dense() || in.repeats()) && ...));
    const int64_t stretch = dense                                       ? rows * cols
                            : span_rows && 0 < cols && cols < kMapPiece ? kMapPiece / cols * cols
                                                                        : cols;
    parallel_for(rows * cols, kGrain, [&](int64_t begin, int64_t end) {
      const F ready = prepared(f);
      [&](Window<Out, kMapPiece>&&... to, Window<In, kMapPiece>&&... from) {
        for (int64_t at = begin; at < end;) {
          const int64_t row = at / cols, col = at % cols;
          const Piece piece{row, col, static_cast<int>(std::min<int64_t>({kMapPiece, end - at, stretch - col}))};
          map_arrays(ready, at, piece.count, list(to.place(piece)...), from.read(piece)...);
          (to.flush(piece), ...);
          at += piece.count;
        }
      }(Window<Out, kMapPiece>(out)..., Window<In, kMapPiece>(in)...);
    });
  }
};

}  // namespace loops

template <class F, class Indices, class... Out, class... In>
void map(const F& f, const Slots<Indices, View<Out>...>& outs, const View<In>&... in) {
  outs.apply([&](const auto&... out) {
    loops::MapInto<Streamed<Out>...>::run(f, outs.first().rows, outs.first().cols, stream(out)..., stream(in)...);
  });
}

}  // namespace nerv
