// Row convolution: y[t] = sum_j weight[j] * x[t + j], for each column alone and within the sequence.
//
// The frames are a ragged batch with `offsets`, or else time-major streams with the `begin` and `end` of axis/taps.h.
// The weights are float32, or float64 beside float64.
#include "axis/taps.h"
#include "frame/splicing.h"
#include "loops/tiles.h"
#include "reduce/columns.h"

namespace nerv {
namespace {

struct Lookahead : Splicing {
  Taps chunk;
  int64_t streams;  // the rows from one frame to the next

  // In a chunk, `own` is counted in steps from the row, as if its sequence's rows were adjacent.
  NERV_HD Frame row(int64_t r) const {
    if (!chunk.end) return Splicing::row(r);
    const Place at = chunk.place(r);
    return {r, at.holds(at.t) ? Range{r - at.t + std::max<int64_t>(at.begin, 0), r - at.t + at.end} : Range{r, r}};
  }

  // How many taps stay in the sequence, going forward (1) or back (-1). It is negative if the offsets are bad.
  NERV_HD int taps(Frame at, int direction) const {
    const int64_t frames = direction > 0 ? at.own.end - at.row : at.row - at.own.begin + 1;
    return static_cast<int>(at.own.size() <= 0 ? at.own.size() : std::min(frames, length));
  }
};

Lookahead lookahead(const Tensor& x, int64_t length, const Tensor& offsets, const Tensor& begin, const Tensor& end) {
  const Shape shape = matrix_shape("x", x);
  NERV_CHECK(0 < length && length < 1 << 30, "weight must have from 1 to 2^30 rows, got ", length);
  const Taps chunk = end ? checked_taps(begin, end, 0, 1, x, x) : Taps{};
  return {{Offsets(offsets, shape.rows), 0, length, shape.cols}, chunk, end ? chunk.end.cols : 1};
}

// With the direction -1 it is its own adjoint.
template <class T, class A = Acc<T>>
struct RowConv : LaneGatherOp, Lookahead {
  static constexpr bool kLongSums = true;
  View<const T> x;
  View<const A> weight;
  int direction;

  using Lookahead::row;
  NERV_HD int source(int col) const { return col; }

  template <int N>
  NERV_HD Lanes<A, N> regular(const T* frame, int step, int col) const {
    auto sum = all_lanes<N>(A{0});
    const A* tap = weight.data + col;
    for (int j = static_cast<int>(length); j > 0; --j, frame += direction * static_cast<int>(width)) {
      each_lane<N>([&, factor = *tap](int k) { sum.at[k] += factor * value_of(frame[k * step]); });
      tap += weight.row_stride;
    }
    return sum;
  }

  struct Run {
    const T* first;
    int taps;
  };

  NERV_HD Run run(Frame at, int64_t) const { return {x.row(at.row), taps(at, direction)}; }

  template <int N>
  NERV_HD Lanes<A, N> elements(Run run, int64_t i) const {
    auto sum = all_lanes<N>(run.taps < 0 ? not_a_number<A>() : A(0));
    for (int j = 0; j < run.taps; ++j) {
      const auto frame = read<N>(run.first + direction * j * streams * x.row_stride + i);
      constexpr int kPart = std::min(N, kItemLanes<A>);  // the weights may be twice as wide as the frames
      for (int part = 0; part < N; part += kPart) {
        const auto tap = read<kPart>(weight.row(j) + i + part);
        each_lane<kPart>([&](int k) { sum.at[part + k] += tap[k] * frame[part + k]; });
      }
    }
    return sum;
  }
};

// A tile sums some of the weight's gradient over one slab of rows.
template <class T, class A = Acc<T>, int N = std::min(kItemLanes<T>, kItemLanes<A>)>
struct WeightGrad : Lookahead {
  static constexpr int kSlab = 64;
  ItemGrid<N, 1> grid;
  int64_t tiles_each;
  View<const T> x, grad_out;
  View<A> slab_sums;

  NERV_HD void operator()(int64_t number, void* scratch) const {
    const int64_t slab = number / tiles_each, tile = number % tiles_each, first = slab * kSlab;
    const int rows = static_cast<int>(std::min<int64_t>(x.rows - first, kSlab));
    int* const counts = static_cast<int*>(scratch);
    block_for(rows, [&](int r) { counts[r] = taps(row(first + r), 1); });
    block_for(grid.items(tile), [&](int item) {
      const auto at = grid.item(tile, item);
      auto sum = all_lanes<N>(A(0));
      for (int r = 0; r < rows; ++r) {
        if (at.row >= counts[r]) continue;
        const auto frame = read<N>(x.row(first + r + at.row * streams) + at.col, at.count);
        const auto grad = read<N>(grad_out.row(first + r) + at.col, at.count);
        each_lane<N>([&](int k) { sum.at[k] += grad[k] * frame[k]; });
      }
      write(slab_sums.row(slab) + at.row * width + at.col, sum, at.count);
    });
  }
};

void row_conv(const Tensor& x, const Tensor& weight, const OptionalTensor& offsets, const OptionalTensor& begin,
              const OptionalTensor& end, bool adjoint, const Tensor& out) {
  const Lookahead window = lookahead(x, matrix_shape("weight", weight).rows, offsets, begin, end);
  check_shape("weight", weight, {window.length, window.width});
  check_shape("out", out, {x.size(0), x.size(1)});
  check_apart(out, {&x, &weight, &offsets});
  const PackedRows frames(x), taps(weight);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const RowConv<T> op{{}, window, frames.view<T>(), taps.view<Acc<T>>(), adjoint ? -1 : 1};
    end ? gather(op, out.view<T>(), op.width) : splice(op, out.view<T>());
  });
}

// `out` is one row, with the weight's `length` rows side by side.
void row_conv_weight_grad(const Tensor& grad_out, const Tensor& x, int64_t length, const OptionalTensor& offsets,
                          const OptionalTensor& begin, const OptionalTensor& end, const Tensor& out) {
  const Lookahead window = lookahead(x, length, offsets, begin, end);
  check_shape("err", grad_out, {x.size(0), x.size(1)});
  check_shape("out", out, {1, length * window.width});
  check_apart(out, {&grad_out, &x, &offsets});
  const PackedRows frames(x), gradients(grad_out);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    const int64_t slabs = ceil_div(x.size(0), WeightGrad<T>::kSlab);
    const Tensor slab_sums = x.new_empty({slabs, out.numel()}, dtype_of<A>());
    const decltype(WeightGrad<T>::grid) grid(window.length, window.width);
    const WeightGrad<T> op{window, grid, grid.tiles(), frames.view<T>(), gradients.view<T>(), slab_sums.view<A>()};
    for_tiles(op, slabs * grid.tiles(), op.kSlab * sizeof(int));
    colsum(slab_sums, out);
  });
}

}  // namespace

NERV_OP(row_conv);
NERV_OP(row_conv_weight_grad);

}  // namespace nerv
