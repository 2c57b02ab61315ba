// The CPU side of banded.h: a thread sweeps a tile, and a step is a SIMD loop over the columns.
#pragma once

namespace nerv::trellis {

// Structs whose fields are all Words, stored as an array for each field, so that neighbours fill a SIMD register.
template <class V, class Word, int kCount>
class FieldArrays {
 public:
  // Field by field: g++ turns a copy of the whole struct into a wide integer, which it cannot vectorise.
  NERV_INLINE V operator[](int i) const {
    V value;
    NERV_UNROLL
    for (int k = 0; k < kFields; ++k) reinterpret_cast<Word*>(&value)[k] = words_[k][i];
    return value;
  }
  NERV_INLINE void set(int i, const V& value) {
    NERV_UNROLL
    for (int k = 0; k < kFields; ++k) words_[k][i] = reinterpret_cast<const Word*>(&value)[k];
  }

 private:
  static constexpr int kFields = sizeof(V) / sizeof(Word);
  alignas(64) Word words_[kFields][kCount];
};

template <class Trellis>
void sweep(const Trellis& given, const Tile<Trellis>& tile) {
  using A = typename Trellis::A;
  using Weight = typename Trellis::Weight;
  using Record = typename Trellis::Record;
  const Trellis trellis = given;  // no store can alias a local copy
  FieldArrays<typename Trellis::Column, int, kTileColumns> columns;
  FieldArrays<typename Trellis::Cell, A, kTileColumns> cells;
  FieldArrays<typename Trellis::Input, A, kTileColumns> inputs;
  FieldArrays<Weight, A, kTileColumns + 16> left;
  FieldArrays<Record, std::conditional_t<std::is_integral_v<Record>, Record, A>, kTileColumns> records[kChunk];

  // Spare lanes repeat the last column's work, and store nothing.
  const int lanes = round_up(tile.columns, kSimdStep<float>);
  for (int j = 0; j < lanes; ++j) {
    const int own = std::min(j, tile.columns - 1);
    columns.set(j, trellis.column(tile.first_column + own));
    cells.set(j, tile.above ? tile.above[own] : trellis.start(tile.first_column + own));
  }

  for (int first = 0; first < tile.steps; first += kChunk) {
    NERV_ROLLED
    for (int k = 0; k < kChunk; ++k) {
      const int step = tile.first_step + first + k;
      left.set(0, tile.left ? tile.left[first + k] : Weight::zero());
      for (int j = 0; j < lanes; ++j) left.set(j + 1, cells[j].passed());
      if (tile.right) tile.right[first + k] = left[kTileColumns];
      for (int j = 0; j < lanes; ++j) inputs.set(j, trellis.load(columns[j], step));
      for (int j = 0; j < lanes; ++j) {
        auto cell = cells[j];
        records[k].set(j, trellis.advance(columns[j], cell, left[j], inputs[j], step));
        cells.set(j, cell);
      }
    }
    for (int j = 0; j < lanes; ++j) cells.set(j, cells[j].normalized());
    for (int j = 0; j < tile.columns; ++j) {
      Record own[kChunk];
      for (int k = 0; k < kChunk; ++k) own[k] = records[k][j];
      trellis.store(tile.first_column + j, tile.first_step + first, own);
    }
  }
  for (int j = 0; tile.below && j < tile.columns; ++j) tile.below[j] = cells[j];
  if (tile.finishes) trellis.finish(cells[tile.columns - 1]);
}

}  // namespace nerv::trellis
