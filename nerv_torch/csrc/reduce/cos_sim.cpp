// The cosine between the rows of x and of y, which may be one row. A row of zeros gives 0, and no gradient.
#include "common/logarithm.h"
#include "loops/columns.h"
#include "loops/rows.h"
#include "loops/tiles.h"

namespace nerv {
namespace {

// What the forward pass keeps of each row, as the columns of `saved`.
enum Saved { kCosine, kInverseX, kInverseY, kSavedColumns };

template <class T>
struct Cosine : RowOp {
  using A = Acc<T>;
  struct State {
    A xy, xx, yy, x_size, y_size;  // the last two tell a row of zeros from one whose squares underflow
  };
  static constexpr A kPadding = 0;
  Cells out;
  View<A> saved;
  View<const T> xs, ys;

  template <class Part>
  NERV_HD State summarize(Part& part) const {
    return {part.sum([](A x, A y) { return x * y; }), part.sum([](A x, A) { return x * x; }),
            part.sum([](A, A y) { return y * y; }), part.sum([](A x, A) { return std::fabs(x); }),
            part.sum([](A, A y) { return std::fabs(y); })};
  }
  static NERV_HD State merge(State a, State b) {
    return {a.xy + b.xy, a.xx + b.xx, a.yy + b.yy, a.x_size + b.x_size, a.y_size + b.y_size};
  }

  NERV_HD void finish(int64_t row, State sums, bool record) const {
    if (!record) return;
    const A x_scale = scale_for(sums.xx, sums.x_size), y_scale = scale_for(sums.yy, sums.y_size);
    if (x_scale != 1 || y_scale != 1) {  // rare, so one thread adds the row up again
      sums = {};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
      for (int64_t col = 0; col < xs.cols; ++col) {
        const A x = A(xs(row, col)) * x_scale, y = A(ys(row, col)) * y_scale;
        sums = merge(sums, {x * y, x * x, y * y});
      }
    }
    const A inverse_x = sums.xx == 0 ? 0 : 1 / sqrt(sums.xx), inverse_y = sums.yy == 0 ? 0 : 1 / sqrt(sums.yy);
    const A cosine = sums.xy * inverse_x * inverse_y;
    out.set(row, 0, cosine);
    saved(row, kCosine) = cosine, saved(row, kInverseX) = inverse_x * x_scale,
               saved(row, kInverseY) = inverse_y * y_scale;
  }

  // A power of two that brings the sum of a row's squares into range. It is 1 if that is in range already.
  static NERV_HD A scale_for(A squares, A size) {
    using Limits = std::numeric_limits<A>;
    constexpr A kUp = sizeof(A) == 4 ? 0x1p100 : 0x1p700;
    return squares > Limits::max() ? 1 / kUp : size > 0 && squares < Limits::min() / Limits::epsilon() ? kUp : 1;
  }
};

template <class A>
struct Slope {
  A grad_out, cosine, inverse_x, inverse_y;

  NERV_HD A by_x(A x, A y) const { return grad_out * inverse_x * (y * inverse_y - cosine * inverse_x * x); }
  NERV_HD A by_y(A x, A y) const { return grad_out * inverse_y * (x * inverse_x - cosine * inverse_y * y); }
};

template <class A>
struct Slopes {
  Cells grad_out;
  View<const A> saved;

  NERV_HD Slope<A> operator[](int64_t row) const {
    return {grad_out.get<A>(row), saved(row, kCosine), saved(row, kInverseX), saved(row, kInverseY)};
  }
};

// Either gradient may be absent.
template <class T>
struct RowGrads {
  static constexpr int N = kItemLanes<T>;
  Slopes<Acc<T>> slopes;
  View<const T> xs, ys;
  View<T> dx, dy;
  ItemGrid<N, 2> grid{xs.rows, xs.cols};

  NERV_HD void operator()(int64_t tile, void*) const {
    block_for(grid.items(tile), [&](int number) {
      const auto at = grid.item(tile, number);
      const auto x = read<N>(xs.row(at.row) + at.col, at.count), y = read<N>(ys.row(at.row) + at.col, at.count);
      const auto slope = slopes[at.row];
      if (dx) write(dx.row(at.row) + at.col, lanes<N>([&](int k) { return slope.by_x(x[k], y[k]); }), at.count);
      if (dy) write(dy.row(at.row) + at.col, lanes<N>([&](int k) { return slope.by_y(x[k], y[k]); }), at.count);
    });
  }
};

// The gradient of a y that all the rows share.
template <class A>
struct SharedGrad : ColumnSum<A> {
  Slopes<A> slopes;
  Cells dy;

  NERV_HD Range group(int64_t) const { return {0, slopes.saved.rows}; }
  NERV_HD A add(A sum, int64_t row, A x, A y) const { return sum + slopes[row].by_y(x, y); }
  NERV_HD void finish(int64_t, Range, int64_t col, A sum) const { dy.set(0, col, sum); }
};

Shape paired_shape(const Tensor& x, const Tensor& y) {
  const Shape shape = matrix_shape("x", x);
  NERV_CHECK(y.same_shape(x) || y.has_shape({1, shape.cols}), "y must have the shape of ", x, " or be one row, got ",
             y);
  return shape;
}

template <class T>
View<const T> repeated(View<const T> y, int64_t rows) {
  return {y.data, rows, y.cols, y.rows == rows ? y.row_stride : 0, y.col_stride};
}

void cos_sim(const Tensor& x, const Tensor& y, const Tensor& out, const Tensor& saved) {
  const Shape shape = paired_shape(x, y);
  NERV_CHECK(out.dtype() == x.dtype(), "out must have the dtype of ", x, ", got ", out);
  const Cells cosines = column_cells("out", out, shape.rows);
  check_apart(out, {&x, &y, &saved});
  check_apart(saved, {&x, &y});
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const View<Acc<T>> kept = matrix<Acc<T>>("saved", saved, {shape.rows, kSavedColumns});
    const Cosine<T> op{{}, cosines, kept, x.view<const T>(), repeated(y.view<const T>(), shape.rows)};
    reduce_rows(op, op.xs, op.ys);
  });
}

void cos_sim_grad(const Tensor& grad_out, const Tensor& x, const Tensor& y, const Tensor& saved,
                  const OptionalTensor& dx, const OptionalTensor& dy) {
  const Shape shape = paired_shape(x, y);
  const bool shared = y.size(0) != shape.rows;
  for (const Tensor* grad : {&dx, &dy}) {
    NERV_CHECK(grad->numel() == 0 || shape.cols == 1 || grad->stride(1) == 1, "a gradient's rows must be consecutive");
    check_apart(*grad, {&grad_out, &x, &y, &saved});
  }
  check_apart(dx, {&dy});
  const PackedRows xs(x), ys(y);
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const Slopes<Acc<T>> slopes{column_cells("err", grad_out, shape.rows),
                                matrix<const Acc<T>>("saved", saved, {shape.rows, kSavedColumns})};
    const View<const T> others = repeated(ys.view<T>(), shape.rows);
    const View<T> by_y = matrix<T>("dy", dy, {y.size(0), shape.cols});
    const RowGrads<T> op{slopes, xs.view<T>(), others, matrix<T>("dx", dx, shape), shared ? View<T>{} : by_y};
    if (op.dx || op.dy) for_tiles(op, op.grid.tiles());
    if (!shared || !by_y) return;
    reduce_columns(SharedGrad<Acc<T>>{{}, slopes, matrix_cells("dy", dy, {1, shape.cols})}, 1, op.xs, others);
  });
}

}  // namespace

NERV_OP(cos_sim);
NERV_OP(cos_sim_grad);

}  // namespace nerv
