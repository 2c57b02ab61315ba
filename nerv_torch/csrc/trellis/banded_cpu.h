// The CPU side of banded.h: a thread sweeps a tile, and a step is a SIMD loop over the columns.
#pragma once

namespace nerv::trellis {

// An array of structs, stored as an array for each field of four or eight bytes, so that neighbours load as a register.
template <class V, class Word, int kCount>
class FieldArrays {
 public:
  NERV_INLINE V operator[](int64_t i) const { return get(i, kFields); }
  NERV_INLINE void set(int64_t i, const V& value) { set(i, nerv::bit_cast<Fields>(value), kFields); }

 private:
  struct Fields {
    Word at[sizeof(V) / sizeof(Word)];
  };
  static constexpr auto kFields = std::make_index_sequence<sizeof(V) / sizeof(Word)>();

  template <size_t... k>
  NERV_INLINE V get(int64_t i, std::index_sequence<k...>) const {
    return nerv::bit_cast<V>(Fields{{words_[k][i]...}});
  }
  template <size_t... k>
  NERV_INLINE void set(int64_t i, const Fields& fields, std::index_sequence<k...>) {
    ((words_[k][i] = fields.at[k]), ...);
  }

  alignas(64) Word words_[sizeof(V) / sizeof(Word)][kCount];
};

template <class Trellis>
void sweep(const Trellis& trellis, const Tile<Trellis>& tile) {
  using Weight = typename Trellis::Weight;
  typename Trellis::Column columns[kTileColumns];
  typename Trellis::Cell cells[kTileColumns];
  for (int j = 0; j < tile.columns; ++j) {
    columns[j] = trellis.column(tile.first_column + j);
    cells[j] = tile.above ? tile.above[j] : trellis.start(tile.first_column + j);
  }
  for (int first = 0; first < tile.steps; first += kChunk) {
    Weight passed[kChunk];
    for (int k = 0; k < kChunk; ++k) passed[k] = tile.left ? tile.left[first + k] : Weight::zero();
    for (int j = 0; j < tile.columns; ++j) {
      typename Trellis::Record records[kChunk];
      auto cell = cells[j];
      for (int k = 0, step = tile.first_step + first; k < kChunk; ++k, ++step) {
        const Weight left = std::exchange(passed[k], cell.passed());
        records[k] = trellis.advance(columns[j], cell, left, trellis.load(columns[j], step), step);
      }
      cells[j] = cell.normalized();
      trellis.store(tile.first_column + j, tile.first_step + first, records);
    }
    if (tile.right) std::copy_n(passed, kChunk, tile.right + first);
  }
  if (tile.below) std::copy_n(cells, tile.columns, tile.below);
  if (tile.finishes) trellis.finish(cells[tile.columns - 1]);
}

}  // namespace nerv::trellis
