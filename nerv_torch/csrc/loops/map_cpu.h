// The CPU side of map.h. Narrow or dense matrices are one flat array, so that short rows cost no short loops.
#pragma once

#include "loops/stream.h"

namespace nerv {
namespace loops {

constexpr int kMapPiece = 1024, kNarrow = 128;

// A short first step aligns the stores to the SIMD width, so that none straddles a cache line.
template <int kStep, class F, class Outs, class... In>
__attribute__((noinline)) void map_arrays(const F& shared_f, int64_t origin, int count, const Outs outs,
                                          const Steps<In>... in) {
  const F f = shared_f;  // known not to change as the output is written
  outs.apply([&](auto*... out) __attribute__((always_inline)) {
    const int head = -(reinterpret_cast<uintptr_t>(outs.first()) / sizeof *outs.first()) % kStep;
    simd_steps<kStep>(head, count, [&](int64_t first, int lane) __attribute__((always_inline)) {
      const auto results = evaluate(f, origin + first + lane, value_of(in.from(first)[lane])...);
      int n = 0;
      (assign(out[first + lane], nth(results, n++)), ...);
    });
  });
}

template <class... Out>
struct MapInto {
  template <class F, class... In>
  __attribute__((noinline)) static void run(const F& f, int64_t rows, int64_t cols, const Stream<Out>&... out,
                                            const Stream<In>&... in) {
    constexpr int kStep = kSimdStep<Out..., In...>;
    // Pieces start with a row where they can, so that a repeated row is put in its buffer only once.
    const bool dense = (out.dense() && ...) && (in.dense() && ...);
    const bool span_rows = cols < kNarrow || ((out.dense() && ...) && ((in.dense() || in.repeats()) && ...));
    const int64_t stretch_rows = dense ? rows : span_rows && 0 < cols && cols < kMapPiece ? kMapPiece / cols : 1;
    const int64_t stretch = stretch_rows * cols;
    parallel_for(rows * cols, kGrain, [&](int64_t begin, int64_t end) {
      const F ready = prepared(f);
      [&](Window<Out, kMapPiece>&&... to, Window<In, kMapPiece>&&... from) {
        for (int64_t at = begin, row = at / cols, col = at % cols; at < end;) {
          const Piece piece{row, col, static_cast<int>(std::min<int64_t>({kMapPiece, end - at, stretch - col}))};
          map_arrays<kStep>(ready, at, piece.count, list(to.place(piece)...),
                            from.template read_steps<kStep>(piece)...);
          (to.flush(piece), ...);
          at += piece.count, col += piece.count;
          if (col == stretch) row += stretch_rows, col = 0;
        }
      }(Window<Out, kMapPiece>(out)..., Window<In, kMapPiece>(in)...);
    });
  }
};

}  // namespace loops

template <class F, class Indices, class... Out, class... In>
void map(const F& f, const ListOf<Indices, View<Out>...>& outs, const View<In>&... in) {
  outs.apply([&](const auto&... out) {
    (expect_writes(out), ...);
    loops::MapInto<Streamed<Out>...>::run(f, outs.first().rows, outs.first().cols, stream(out)..., stream(in)...);
  });
}

}  // namespace nerv
