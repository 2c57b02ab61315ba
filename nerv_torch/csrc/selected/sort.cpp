// A stable sort of the ids for update_selected, in one or two launches where a radix sort takes a dozen.
//
// It is a rank sort: an id's place is the number of those that come before it. The first launch counts those within a
// chunk by comparing all pairs. The second merges the chunks, by a binary search in each.
#include "common/offsets.h"
#include "common/operands.h"
#include "loops/jobs.h"

namespace nerv {
namespace {

constexpr int kChunk = 1024, kMostIds = 1 << 16;
constexpr int kRanked = 32, kParts = kTileItems / kRanked;  // a tile ranks that many ids, each in that many parts

struct Ranks {
  int count;
  int32_t* sorted;
  int64_t* order;

  int64_t tiles() const { return ceil_div(count, +kRanked); }

  // `earlier(own, part)` counts a part of the ids before that at `own`. `move(own, place)` then gets their sum.
  template <class Earlier, class Move>
  NERV_HD void rank(int first, int (&counts)[kParts][kRanked], const Earlier& earlier, const Move& move) const {
    block_for(kTileItems, [&](int item) {
      const int own = first + item % kRanked;
      if (own < count) counts[item / kRanked][item % kRanked] = earlier(own, item / kRanked);
    });
    block_for(std::min(count - first, +kRanked), [&](int i) {
      int place = 0;
      for (int part = 0; part < kParts; ++part) place += counts[part][i];
      move(first + i, place);
    });
  }
};

struct WithinChunks : Ranks {
  Cells ids, valid;
  Divisor per_row;

  struct Scratch {
    Pack<int32_t, 4> keys[kChunk / 4];
    int counts[kParts][kRanked];
  };

  NERV_HD void operator()(int64_t tile, void* memory) const {
    Scratch& scratch = *static_cast<Scratch*>(memory);
    const int first = tile * kRanked, origin = first / kChunk * kChunk;
    const int each = ceil_div(std::min(count - origin, +kChunk), 4 * kParts);
    const auto key_at = [&](int at) -> int32_t& { return scratch.keys[at / 4].at[at % 4]; };
    const auto load = [&](int at) {
      if (origin + at >= count) return INT32_MAX;
      const auto [row, col] = per_row.divide_small(origin + at);
      const int64_t id = ids.index(row, col);
      return (!valid || valid.get<int>(row)) && 0 <= id && id < INT32_MAX ? int(id) : -1;
    };
    block_for<4>(4 * kParts * each, load, [&](int at, int key) { key_at(at) = key; });
    const auto earlier = [&](int own, int part) {
      const int at = own - origin, key = key_at(at);
      int found = 0;
      for (int v = part * each; v < (part + 1) * each; ++v) {
        const auto four = scratch.keys[v];
        const int bound = key + (v < at / 4);  // an equal id counts if it came first
        NERV_UNROLL
        for (int k = 0; k < 4; ++k) found += four.at[k] < bound;
      }
      if (part == 0) {
        for (int other = at / 4 * 4; other < at; ++other) found += key_at(other) == key;
      }
      return found;
    };
    rank(first, scratch.counts, earlier,
         [&](int own, int place) { sorted[origin + place] = key_at(own - origin), order[origin + place] = own; });
  }
};

struct AcrossChunks : Ranks {
  Ranks chunks;
  using Scratch = int[kParts][kRanked];

  NERV_HD void operator()(int64_t tile, void* memory) const {
    const auto earlier = [&](int own, int part) {
      const int key = chunks.sorted[own];
      int found = 0;
      for (int begin = part * kChunk; begin < count; begin += kParts * kChunk) {
        const auto before = [&](int at) { return chunks.sorted[at] < key + (at < own); };
        found += partition_point(begin, std::min(begin + kChunk, count), before) - begin;
      }
      return found;
    };
    rank(tile * kRanked, *static_cast<Scratch*>(memory), earlier,
         [&](int own, int place) { sorted[place] = chunks.sorted[own], order[place] = chunks.order[own]; });
  }
};

// Sorts up to 65,536 ids [R, K]. Those that are negative, or in a row that is not `valid`, become -1.
void sort_few_ids(const Tensor& ids, const OptionalTensor& valid, const Tensor& sorted, const Tensor& order) {
  const Shape shape = matrix_shape("ids", ids);
  const int64_t count = ids.numel();
  NERV_CHECK(count <= kMostIds, "there are too many ids in ", ids);
  NERV_CHECK(sorted.has_shape({count}) && order.has_shape({count}) && sorted.is_contiguous() && order.is_contiguous(),
             "expected two contiguous vectors as long as ", ids, ", got ", sorted, " and ", order);
  const auto sort_chunks = [&](const Tensor& keys, const Tensor& places) {
    const Ranks out{int(count), keys.data<int32_t>(), places.data<int64_t>()};
    for_job(WithinChunks{out, matrix_cells("ids", ids, shape), mask_cells(valid, shape.rows), Divisor(shape.cols)},
            sizeof(WithinChunks::Scratch));
    return out;
  };
  if (count <= kChunk) return void(sort_chunks(sorted, order));
  const Tensor keys = ids.new_empty({count}, Dtype::kInt32), places = ids.new_empty({count}, Dtype::kInt64);
  for_job(AcrossChunks{{int(count), sorted.data<int32_t>(), order.data<int64_t>()}, sort_chunks(keys, places)},
          sizeof(AcrossChunks::Scratch));
}

}  // namespace

NERV_OP(sort_few_ids);

}  // namespace nerv
