// Time-step order: step 0 of every sequence, longest first, then step 1 of those that have one, and so on.
//
// Frame t of a sequence has the place starts[t] + rank, where `rank` counts the sequences by falling length. The table
// of starts has room for a step for each row, so the host need not learn the longest length.
#include "common/offsets.h"
#include "loops/tiles.h"
#include "sequence/frames.h"

namespace nerv {
namespace {

// A sequence, as an element of the sort. One with bad offsets gets a length above the batch's number of rows.
struct alignas(16) Ranked {
  int64_t length, frames_before;  // the latter sums the lengths before it in its sorted run
  int64_t sequence, first_row;
};

NERV_HD Ranked alone(const Offsets& offsets, int64_t b) {
  const Range rows = offsets.sequence(b);
  return {rows.size() < 0 ? offsets.rows() + 1 : rows.size(), 0, b, rows.begin};
}

#ifdef __CUDACC__

// A stable multiway merge sort that also takes the prefix sum of the lengths. For up to 512 sequences it is one launch,
// and a quarter of the time of CUB's sort and scan. Each launch merges blockDim.y runs. A block takes 32 sequences, and
// each of its warps ranks them within one run: by counting in the first launch, whose runs are not sorted, and by
// binary search after that.
constexpr int kMaxWays = 16;

template <bool kFirst>
__global__ void merge_kernel(const Offsets offsets, int64_t run, const Ranked* from, Ranked* to) {
  __shared__ int64_t found[2][kMaxWays][kWarp];
  const int64_t count = offsets.count(), place = int64_t{blockIdx.x} * kWarp + threadIdx.x,
                i = std::min(place, count - 1);
  const int64_t first = i & -(blockDim.y * run), begin = first + threadIdx.y * run, end = std::min(begin + run, count);
  wait_for_prior_grid();
  Ranked own = kFirst ? alone(offsets, i) : from[i];
  int64_t passed = 0, frames = 0;
  if constexpr (kFirst) {
    const int64_t offered = begin + threadIdx.x < end ? alone(offsets, begin + threadIdx.x).length : -1;
    const int earlier = clamp<int64_t>(i - begin, 0, kWarp);
    each_lane<kWarp>([&](int j) {
      const int64_t length = __shfl_sync(kAllLanes, offered, j);
      if (length > own.length - (j < earlier)) ++passed, frames += length;
    });
  } else {
    const auto precedes = [&](int64_t j) { return from[j].length > own.length - (begin < i); };
    const int64_t next = begin <= i && i < end ? i : partition_point(begin, end, precedes);
    if (next > begin) passed = next - begin, frames = from[next - 1].frames_before + from[next - 1].length;
  }
  found[0][threadIdx.y][threadIdx.x] = passed, found[1][threadIdx.y][threadIdx.x] = frames;
  __syncthreads();
  if (threadIdx.y > 0 || place >= count) return;
  for (int way = 1; way < blockDim.y; ++way) passed += found[0][way][threadIdx.x], frames += found[1][way][threadIdx.x];
  own.frames_before = frames;
  to[first + passed] = own;
}

// `buffers` is a double buffer for the sequences. Returns the half that holds the result.
const Ranked* sort_sequences(const Offsets& offsets, Ranked* buffers) {
  const int64_t count = offsets.count(), one_wave = current_gpu().threads_per_sm * current_gpu().sm_count;
  Ranked *sorted = buffers, *spare = buffers + count;
  for (int64_t run = kWarp, ways; run == kWarp || run < count; run *= ways, std::swap(sorted, spare)) {
    const int64_t wanted = std::min(ceil_div(count, run), std::max<int64_t>(one_wave / count / 2, 4));
    ways = loops::next_power_of_two(std::clamp<int64_t>(wanted, 2, kMaxWays));
    loops::launch_dependent(run == kWarp ? merge_kernel<true> : merge_kernel<false>, ceil_div(count, kWarp),
                            dim3(kWarp, ways), 0, offsets, run, sorted, spare);
  }
  return sorted;
}

#else

const Ranked* sort_sequences(const Offsets& offsets, Ranked* sorted) {
  const int64_t count = offsets.count();
  for (int64_t b = 0; b < count; ++b) sorted[b] = alone(offsets, b);
  std::stable_sort(sorted, sorted + count, [](const Ranked& a, const Ranked& b) { return a.length > b.length; });
  for (int64_t rank = 1; rank < count; ++rank)
    sorted[rank].frames_before = sorted[rank - 1].frames_before + sorted[rank - 1].length;
  return sorted;
}

#endif

struct Order {
  Offsets offsets;
  bool reverse;
  const Ranked* sorted;
  int64_t *starts, *ranks;

  NERV_HD int64_t steps() const { return sorted[0].length; }
  NERV_HD bool good() const { return steps() <= offsets.rows(); }
  NERV_HD int64_t frame(int64_t t, int64_t length) const { return reverse ? length - 1 - t : t; }

  // The time step that holds a place, by Newton's method. Later steps have no more frames, so it never overshoots.
  NERV_HD int64_t step_at(int64_t place) const {
    for (int64_t t = 0;;) {
      const int64_t start = starts[t], end = starts[t + 1];
      if (place < end) return t;
      t += 1 + static_cast<int64_t>(divide(float(place - end), float(end - start)) * 0.99999f);
    }
  }
};

// Fills `starts`, and `ranks` and `sequences`, which are permutations even if the offsets are bad.
struct Tabulate : Order {
  int64_t* sequences;  // the one of each rank; optional
  int64_t tiles = std::min<int64_t>(ceil_div(std::max(offsets.rows(), offsets.count()), kTileItems), 256);

  NERV_HD void operator()(int64_t tile, void*) const {
    const int64_t count = offsets.count(), last_step = good() ? steps() : -1;
    for (int64_t first = tile * kTileItems; first < std::max(count, last_step + 1); first += tiles * kTileItems) {
      block_for(kTileItems, [&](int item) {
        const int64_t i = first + item;
        if (i < count) ranks[sorted[i].sequence] = i;
        if (i < count && sequences) sequences[i] = sorted[i].sequence;
        if (i > last_step) return;
        // Before step i come i frames of each sequence that is longer than i, and all the frames of the others.
        const int64_t longer = partition_point(0, count, [&](int64_t rank) { return sorted[rank].length > i; });
        starts[i] = i * longer + (longer < count ? offsets.rows() - sorted[longer].frames_before : 0);
      });
    }
  }
};

template <class T>
struct ToBatch : GatherOp {
  View<const T> x;
  Order order;
  LastFound last;

  NERV_HD Span<T> run(int64_t place, int64_t) const {
    if (!order.good()) return Span<T>::bad();
    const auto started = [&](int64_t t) { return order.starts[t] <= place; };
    const int64_t t = last.find(order.steps(), started, [&] { return order.step_at(place); });
    const Ranked& own = order.sorted[place - order.starts[t]];
    const auto row = [&](int64_t step) { return own.first_row + order.frame(step, own.length); };
    return frame_before(x, row(t), row(std::min(t + 1, own.length - 1)));
  }
};

template <class T>
struct FromBatch : GatherOp {
  View<const T> x;
  Order order;

  NERV_HD Span<T> run(int64_t row, int64_t) const {
    if (!order.good()) return Span<T>::bad();
    const int64_t b = order.offsets.find(row), first_row = order.offsets[b];
    return Span<T>::of(
        x.row(order.starts[order.frame(row - first_row, order.offsets[b + 1] - first_row)] + order.ranks[b]));
  }
};

// `permutation` is optional. It receives the sequence of each rank in its first row, and their inverse in its second.
template <template <class> class Gather>
void reorder(const Tensor& x, const Tensor& offsets, bool reverse, const Tensor& out, const Tensor& permutation) {
  const Shape shape = matrix_shape("x", x);
  const Offsets sequences(offsets, shape.rows);
  const int64_t count = sequences.count();
  check_shape("out", out, shape);
  check_shape("order", permutation, {2, count});
  NERV_CHECK(!permutation || permutation.is_contiguous(), "order must be contiguous, got ", permutation);
  check_apart(out, {&x, &offsets});
  check_apart(permutation, {&x, &offsets, &out});
  if (count == 0) return;
  const Tensor buffers = x.new_empty({2 * count, int64_t{sizeof(Ranked)}}, Dtype::kUInt8);
  const Tensor tables = x.new_empty({count + shape.rows + 1}, Dtype::kInt64);
  int64_t* const by_rank = permutation.data<int64_t>();
  const Order order{sequences, reverse, sort_sequences(sequences, static_cast<Ranked*>(buffers.address())),
                    tables.data<int64_t>() + count, by_rank ? by_rank + count : tables.data<int64_t>()};
  const Tabulate tabulate{order, by_rank};
  for_tiles(tabulate, tabulate.tiles);
  const PackedRows frames(x);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    gather(Gather<T>{{}, frames.view<T>(), order}, out.view<T>(), shape.cols);
  });
}

void sequence2batch(const Tensor& x, const Tensor& offsets, bool reverse, const Tensor& out) {
  reorder<ToBatch>(x, offsets, reverse, out, Tensor());
}

void batch2sequence(const Tensor& x, const Tensor& offsets, bool reverse, const Tensor& out) {
  reorder<FromBatch>(x, offsets, reverse, out, Tensor());
}

constexpr auto sequence2batch_with_order = reorder<ToBatch>;

}  // namespace

NERV_OP(sequence2batch);
NERV_OP(sequence2batch_with_order);
NERV_OP(batch2sequence);

}  // namespace nerv
