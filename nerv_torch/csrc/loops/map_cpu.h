// The CPU side of map.h. Narrow or dense matrices are one flat array, so that short rows cost no short loops.
#pragma once

#include "loops/stream.h"

namespace nerv {
namespace loops {

constexpr int kMapPiece = 1024;

template <class F, class Outs, class... In>
NERV_HD void map_arrays(const F f, int64_t first, int count, const Outs outs, const In*... in) {
  outs.apply([&](auto*... out) __attribute__((always_inline)) {
    for_lanes(count, [&](int i, int) __attribute__((always_inline)) {
      const auto results = evaluate(f, first + i, in[i]...);
      int n = 0;
      ((out[i] = nth(results, n++)), ...);
    });
  });
}

template <class... Out>
struct MapInto {
  template <class F, class... In>
  static void run(const F& f, int64_t rows, int64_t cols, const Stream<Out>&... out, const Stream<In>&... in) {
    const bool flat = cols < kMapPiece / 4 || ((out.dense() && ...) && (in.dense() && ...));
    parallel_for(rows * cols, kGrain, [&](int64_t begin, int64_t end) {
      const F ready = prepared(f);
      [&](Window<Out, kMapPiece>&&... to, Window<In, kMapPiece>&&... from) {
        for (int64_t at = begin; at < end;) {
          Piece piece{at / cols, at % cols, static_cast<int>(std::min<int64_t>(kMapPiece, end - at))};
          if (!flat) piece.count = static_cast<int>(std::min<int64_t>(piece.count, cols - piece.col));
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
    loops::MapInto<Value<Out>...>::run(f, outs.first().rows, outs.first().cols, stream(out)..., stream(in)...);
  });
}

}  // namespace nerv
