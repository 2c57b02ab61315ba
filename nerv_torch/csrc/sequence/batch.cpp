// Time-step order: step 0 of every sequence, longest first, then step 1 of those that have one, and so on.
//
// The permutation comes from the sorted lengths alone. No table has a row for each step, so the host need not learn
// the longest length.
#include "common/aten.h"
#include "common/offsets.h"
#include "loops/gather.h"
#include "loops/tiles.h"

namespace nerv {
namespace {

// A bad sequence gets a length that no batch of `rows` rows can hold.
struct Lengths {
  ItemGrid<1, 1> grid;
  Offsets offsets;
  int64_t rows, *out;

  NERV_HD void operator()(int64_t tile, void*) const {
    share(grid.items(tile), [&](int item) {
      const int64_t b = grid.item(tile, item).row, length = offsets.sequence(b).size();
      out[b] = length < 0 ? rows + 1 : length;
    });
  }
};

// An item is a frame, counted through the sequences in sorted order.
struct Permutation {
  ItemGrid<1, 1> grid;
  Offsets offsets;
  const int64_t *order, *ends;  // the sequences by falling length, and the running sum of their lengths
  int64_t rows;
  bool reverse, to_batch;
  int64_t* sources;

  NERV_HD int64_t frames_before(int64_t rank) const { return rank ? ends[rank - 1] : 0; }
  NERV_HD int64_t length(int64_t rank) const { return ends[rank] - frames_before(rank); }

  NERV_HD void operator()(int64_t tile, void*) const {
    share(grid.items(tile), [&](int item) {
      const int64_t frame = grid.item(tile, item).row, count = offsets.count();
      if (ends[count - 1] != rows) return void(sources[frame] = -1);
      const int64_t rank = partition_point(0, count - 1, [&](int64_t r) { return ends[r] <= frame; });
      const int64_t t = frame - frames_before(rank);
      // Before step t come t frames of each sequence that is longer than t, and all the frames of the others.
      const int64_t longer = partition_point(rank + 1, count, [&](int64_t r) { return length(r) > t; });
      const int64_t place = t * longer + rows - frames_before(longer) + rank;
      const int64_t row = offsets[order[rank]] + (reverse ? length(rank) - 1 - t : t);
      sources[to_batch ? place : row] = to_batch ? row : place;
    });
  }
};

// A source of -1 marks bad offsets, which have been reported already.
template <class T>
struct Permute : GatherOp {
  View<const T> x;
  const int64_t* sources;

  NERV_HD Span<T> run(int64_t row, int64_t) const {
    return sources[row] < 0 ? Span<T>::bad() : Span<T>::of(x.row(sources[row]));
  }
};

// For each row of the output, the row that it comes from.
Tensor sources_of(const Tensor& x, const Offsets& offsets, bool reverse, bool to_batch) {
  const int64_t rows = x.size(0);
  const Tensor lengths = x.new_empty({offsets.count()}, Dtype::kInt64);
  const Lengths measure{{offsets.count(), 1}, offsets, rows, lengths.data<int64_t>()};
  for_tiles(measure, measure.grid.tiles());

  int32_t stable = 1;
  AtenTensorHandle made[3] = {};
  NERV_CHECK(NERV_ATEN(sort_stable)(lengths.handle(), &stable, 0, /*descending=*/1, made, made + 1) == 0,
             "torch could not sort ", lengths);
  const Tensor sorted(made[0]), order(made[1]);
  NERV_CHECK(NERV_ATEN(cumsum)(sorted.handle(), 0, nullptr, made + 2) == 0, "torch could not sum ", sorted);
  const Tensor ends(made[2]);

  Tensor sources = x.new_empty({rows}, Dtype::kInt64);
  const Permutation permutation{{rows, 1}, offsets,  order.data<int64_t>(),  ends.data<int64_t>(), rows,
                                reverse,   to_batch, sources.data<int64_t>()};
  for_tiles(permutation, permutation.grid.tiles());
  return sources;
}

void reorder(const Tensor& x, const Tensor& offsets, bool reverse, bool to_batch, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  check_shape("out", out, shape);
  check_apart(out, {&x, &offsets});
  const Tensor sources = sources_of(x, Offsets(offsets, shape.rows), reverse, to_batch);
  const PackedRows frames(x);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    gather(Permute<T>{{}, frames.view<T>(), sources.data<int64_t>()}, out.view<T>(), shape.cols);
  });
}

void sequence2batch(const Tensor& x, const Tensor& offsets, bool reverse, const Tensor& out) {
  reorder(x, offsets, reverse, true, out);
}

void batch2sequence(const Tensor& x, const Tensor& offsets, bool reverse, const Tensor& out) {
  reorder(x, offsets, reverse, false, out);
}

}  // namespace

NERV_OP(sequence2batch);
NERV_OP(batch2sequence);

}  // namespace nerv
