// The loop over a banded trellis: that of CTC, of forced alignment and of the transducer.
//
// The trellis has a column for each label. At every step a column's cell is made from its own last value and from a
// weight that the column to its left passes on. Nothing flows back, so the trellis can be cut into tiles, each of which
// needs only the borders of the tile above it and of the tile to its left. The tiles of one anti-diagonal run together.
//
//   struct Trellis {
//     using A, Weight, Cell, Input, Column, Record;              structs of A, but Column of ints; Record may be an int
//     int steps(), columns();                                    no columns: nothing to do
//     Column column(int u);                                      what is constant in a column
//     Cell start(int u);
//     Input load(Column, int step);                              memory accesses alone: it runs a chunk ahead
//     Record advance(Column, Cell&, Weight left, Input, int step);
//     void store(int u, int first_step, Record (&)[kChunk]);
//     void finish(Cell);                                         of the last column, after the last step
//   };
//   Cell has `Weight passed()` and `Cell normalized()`.
//
// Steps run in whole chunks. `load` must accept any step, and steps past the end must leave the result as it is.
#pragma once

#include "trellis/semiring.h"

namespace nerv::trellis {

constexpr int kChunk = 8, kTileColumns = 256, kTileSteps = 512;

// How an Input holds an element. On the GPU, converting it at once would wait for the load.
#ifdef __CUDACC__
template <class T>
using Loaded = T;
#else
template <class T>
using Loaded = Acc<T>;
#endif

template <class Trellis>
struct Tile {
  using Cell = typename Trellis::Cell;
  using Weight = typename Trellis::Weight;

  int first_step, steps, first_column, columns;
  // The borders, or null where the trellis ends. A weight is the one that is passed on into a step.
  const Cell* above;
  Cell* below;
  const Weight* left;
  Weight* right;
  bool finishes;
};

}  // namespace nerv::trellis

#ifdef __CUDACC__
#include "trellis/banded_cuda.cuh"
#else
#include "trellis/banded_cpu.h"
#endif

namespace nerv::trellis {

// The tiles of `count` trellises, and the borders between them.
template <class Trellis>
struct Tiling {
  using Cell = typename Trellis::Cell;
  using Weight = typename Trellis::Weight;

  int64_t count;
  int tile_steps, down, across, most_columns;
  Cell* cells = nullptr;      // [count, down - 1, most_columns]
  Weight* weights = nullptr;  // [count, across - 1, down * tile_steps]

  // With a single tile across, cutting the steps gains nothing, unless the caller will sweep some tiles again.
  Tiling(int64_t count, int most_steps, int most_columns, bool always_cut)
      : count(count), across(ceil_div(most_columns, kTileColumns)), most_columns(most_columns) {
    tile_steps = always_cut || across > 1 ? kTileSteps : round_up(std::max(most_steps, 1), kChunk);
    down = ceil_div<int64_t>(most_steps, tile_steps);
  }

  [[nodiscard]] std::pair<Scratch<Cell>, Scratch<Weight>> allocate(const Tensor& beside) {
    Scratch<Cell> rows(beside, count * (down - 1) * most_columns);
    Scratch<Weight> columns(beside, count * (across - 1) * down * tile_steps);
    cells = rows.data(), weights = columns.data();
    return {std::move(rows), std::move(columns)};
  }

  int diagonals() const { return down + across - 1; }

  // Tile (i, j) of trellis `number`. If it lies outside that trellis, its steps or columns are not positive.
  NERV_INLINE Tile<Trellis> tile(const Trellis& trellis, int64_t number, int i, int j) const {
    const int first_step = i * tile_steps, steps = round_up(trellis.steps(), kChunk) - first_step;
    const int first_column = j * kTileColumns, columns = trellis.columns() - first_column;
    const auto below = [&](int i) { return cells + (number * (down - 1) + i) * most_columns + first_column; };
    const auto right = [&](int j) { return weights + (number * (across - 1) + j) * down * tile_steps + first_step; };
    return {first_step,
            std::min(steps, +tile_steps),
            first_column,
            std::min(columns, +kTileColumns),
            i > 0 ? below(i - 1) : nullptr,
            steps > tile_steps ? below(i) : nullptr,
            j > 0 ? right(j - 1) : nullptr,
            columns > kTileColumns ? right(j) : nullptr,
            steps <= tile_steps && columns <= kTileColumns};
  }
};

// Sweeps the first `diagonals` anti-diagonals of tiles of each `trellises[number]`.
template <class Trellis, class Trellises>
void sweep_diagonals(const Tiling<Trellis>& tiling, int diagonals, const Trellises& trellises) {
  for (int diagonal = 0; diagonal < diagonals; ++diagonal) {
    const int first = std::max(diagonal - tiling.down + 1, 0), tiles = std::min(diagonal + 1, tiling.across) - first;
    const auto body = [=] NERV_DEVICE(const Block&, int64_t item) {
      const int64_t number = item % tiling.count;
      const int j = first + item / tiling.count;
      const Trellis trellis = trellises[number];
      const Tile<Trellis> tile = tiling.tile(trellis, number, diagonal - j, j);
      if (tile.steps > 0 && tile.columns > 0) sweep(trellis, tile);
    };
    for_each_block<kTileColumns>(tiling.count * tiles, tiling.most_columns, 0, body);
  }
}

}  // namespace nerv::trellis
