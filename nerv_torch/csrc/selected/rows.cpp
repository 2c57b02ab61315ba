// Products with the rows of a large table that each row of a batch selects. `ids` is [R, K], and -1 selects nothing.
//
//   dot_selected      scores[r][k] = x[r] . table[ids[r][k]] + bias[ids[r][k]]       (SDDMM)
//   sum_selected      out[r] = sum_k factors[r][k] table[ids[r][k]]                  (SpMM, or an embedding bag)
//   update_selected   table[ids[r][k]] takes the gradient factors[r][k] x[r]
//
// Each is the gradient of the other two. None does any work for the rows of the table that no id names.
#include "common/offsets.h"
#include "loops/tiles.h"
#include "update/rule.h"

namespace nerv {
namespace {

#ifdef __CUDACC__
template <class T>
constexpr int kLanes = std::min(4, kVectorWidth<T>);
constexpr int kDotThreads = 16;  // share one dot product
#else
template <class T>
constexpr int kLanes = 4 * kSimdStep<float>;
constexpr int kDotThreads = 1;
#endif

constexpr int kInFlight = 4;  // rows whose loads a thread starts together
constexpr int64_t kNone = -1, kBad = -2;

struct Selection {
  Cells ids;
  int64_t height;
  Fault fault;

  NERV_HD int64_t operator()(int64_t r, int64_t k) const {
    const int64_t id = ids.index(r, k);
    return id == kNone || fault.within(id, height) ? id : kBad;
  }
};

NERV_HD int lanes_from(int64_t col, int64_t cols, int most) {
  return static_cast<int>(std::min<int64_t>(cols - col, most));
}

template <class T>
struct Term {
  const T* row;  // null for no term
  Acc<T> factor;
};

// Adds N columns of `term(i)` to `sum` for each i below `count`, and returns the sum of the factors.
template <int N, class A, class Find>
NERV_HD A add_terms(Lanes<A, N>& sum, int count, int lane_count, const Find& term) {
  A factors = 0;
  NERV_ROLLED
  for (int first = 0; first < count; first += kInFlight) {
    decltype(term(0)) terms[kInFlight] = {};
    decltype(read<N>(terms[0].row)) rows[kInFlight];
    NERV_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      if (first + n < count) terms[n] = term(first + n);
    }
    NERV_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      if (terms[n].row) rows[n] = read<N>(terms[n].row, lane_count);
    }
    NERV_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      if (terms[n].row) each_lane<N>([&](int k) { sum.at[k] += terms[n].factor * rows[n][k]; });
      factors += terms[n].factor;
    }
  }
  return factors;
}

template <class T, class W, class A = Acc<T>, int N = kLanes<W>>
struct DotSelected {
  static constexpr int kPairs = kTileItems / kDotThreads;
  View<const T> x;
  View<const W> table;
  Selection selection;
  Divisor per_row;
  int64_t pairs;
  Cells bias, scores;

  NERV_HD void operator()(int64_t tile, void* scratch) const {
    A* const parts = static_cast<A*>(scratch);
    const int count = lanes_from(tile * kPairs, pairs, kPairs);
    block_for(count * kDotThreads, [&](int item) {
      const auto [r, k] = per_row.divide(tile * kPairs + item / kDotThreads);
      const int64_t id = selection(r, k), first = item % kDotThreads * N;
      A total = id == kBad ? not_a_number<A>() : 0;
      if (id >= 0) {
        if (bias && first == 0) total = bias.get<A>(id);
        auto sum = all_lanes<N>(A(0));
        for (int64_t col = first; col < x.cols; col += kDotThreads * N) {
          const auto weights = read<N>(table.row(id) + col, lanes_from(col, x.cols, N));
          const auto values = read<N>(x.row(r) + col, lanes_from(col, x.cols, N));
          each_lane<N>([&](int lane) { sum.at[lane] += weights[lane] * values[lane]; });
        }
        for (int lane = 0; lane < N; ++lane) total += sum[lane];
      }
      parts[item] = total;
    });
    block_for(count, [&](int pair) {
      A total = 0;
      for (int part = 0; part < kDotThreads; ++part) total += parts[pair * kDotThreads + part];
      const auto [r, k] = per_row.divide(tile * kPairs + pair);
      scores.set(r, k, total);
    });
  }
};

template <class T, class W, class A = Acc<T>, int N = kLanes<W>>
struct SumSelected {
  ItemGrid<N, 1> grid;
  View<const W> table;
  Selection selection;
  View<const A> factors;
  int per_row;
  View<T> out;

  NERV_HD void operator()(int64_t tile, void*) const {
    block_for(grid.items(tile), [&](int number) {
      const auto at = grid.item(tile, number);
      auto sum = all_lanes<N>(A(0));
      bool bad = false;
      add_terms(sum, per_row, at.count, [&](int k) {
        const int64_t id = selection(at.row, k);
        bad |= id == kBad;
        return Term<W>{id < 0 ? nullptr : table.row(id) + at.col, factors ? factors(at.row, k) : 1};
      });
      write(out.row(at.row) + at.col, bad ? all_lanes<N>(not_a_number<A>()) : sum, at.count);
    });
  }
};

// The pairs (r, k), sorted by id. Some ids have a pair in every row, such as the root of a tree, so a first launch sums
// each aligned slab of kSlab pairs that has one id. Sums are taken in a fixed order, and so repeat to the bit.
template <class T, class W, class A = Acc<T>, int N = kLanes<W>>
struct SortedPairs {
  static constexpr int kSlab = 32;
  const int32_t* ids;
  const int64_t* order;
  int count;
  int64_t height;
  Divisor per_row;
  View<const A> factors;
  View<const T> x;
  View<A> slab_sums;  // the last column is for the bias

  struct Sum {
    Lanes<A, N> row;
    A bias;
  };

  NERV_HD bool is_good(int id) const { return 0 <= id && id < height; }

  NERV_HD Term<T> pair(int at, int col) const {
    const auto [r, k] = per_row.divide_small(static_cast<int>(order[at]));
    return {x.row(r) + col, factors ? factors(r, k) : 1};
  }

  NERV_HD void sum_slab(int slab, int col, int lane_count) const {
    const int begin = slab * kSlab;
    if (!is_good(ids[begin]) || ids[begin] != ids[begin + kSlab - 1]) return;
    auto sum = all_lanes<N>(A(0));
    const A bias = add_terms(sum, kSlab, lane_count, [&](int i) { return pair(begin + i, col); });
    write(slab_sums.row(slab) + col, sum, lane_count);
    if (col == 0) slab_sums(slab, x.cols) = bias;
  }

  // The sum for the id whose first pair is `begin`: its whole slabs, and the pairs on either side of them.
  NERV_HD Sum sum_from(int begin, int col, int lane_count) const {
    const auto same = [&, id = ids[begin]](int64_t i) { return ids[i] == id; };
    int64_t reach = 1;
    while (begin + reach < count && same(begin + reach)) reach *= 2;
    const int end = partition_point(begin + reach / 2 + 1, std::min<int64_t>(begin + reach, count), same);
    const int first_slab = ceil_div(begin, kSlab), slabs = std::max(end / kSlab - first_slab, 0);

    Sum sum{all_lanes<N>(A(0)), 0};
    sum.bias = add_terms(sum.row, end - begin - slabs * kSlab, lane_count, [&](int i) {
      return pair(begin + i + (begin + i < first_slab * kSlab ? 0 : slabs * kSlab), col);
    });
    add_terms(sum.row, slabs, lane_count, [&](int i) {
      sum.bias += slab_sums(first_slab + i, x.cols);
      return Term<A>{slab_sums.row(first_slab + i) + col, 1};
    });
    return sum;
  }
};

template <class T, class W>
struct SumSlabs {
  ItemGrid<kLanes<W>, 1> grid;
  SortedPairs<T, W> pairs;

  NERV_HD void operator()(int64_t tile, void*) const {
    block_for(grid.items(tile), [&](int number) {
      const auto at = grid.item(tile, number);
      pairs.sum_slab(at.row, at.col, at.count);
    });
  }
};

template <class T, class W, class A = Acc<T>, int N = kLanes<W>>
struct UpdateSelected {
  ItemGrid<N, 1> grid;
  SortedPairs<T, W> pairs;
  bool has_rule;
  StoredRule stored;
  View<W> table;
  Cells bias;

  NERV_HD void operator()(int64_t tile, void*) const {
    block_for(grid.items(tile), [&](int number) {
      const auto at = grid.item(tile, number);
      const int id = pairs.ids[at.row];
      if (!pairs.is_good(id) || (at.row > 0 && pairs.ids[at.row - 1] == id)) return;
      const auto old = read<N>(table.row(id) + at.col, at.count);
      const auto sum = pairs.sum_from(at.row, at.col, at.count);
      const Rule<A> rule = has_rule ? stored.fetch<A>() : Rule<A>{-1, 0, 1, kInfinity<A>, true, nullptr};
      if (!rule.active) return;
      const A step = rule.step / (1 - rule.momentum);
      bool finite = true;
      for (int k = 0; k < N; ++k) finite &= is_finite(sum.row[k]);
      if (!finite) rule.set_flag();
      const auto updated = [&](int k) {
        return (old[k] - step * rule.template clipped<false>(sum.row[k])) * rule.keep;
      };
      write(table.row(id) + at.col, lanes<N>(updated), at.count);
      if (bias && at.col == 0) bias.set(id, 0, bias.get<A>(id) - step * rule.clipped(sum.bias));
    });
  }
};

void check_rows_are_consecutive(const char* name, const Tensor& matrix) {
  NERV_CHECK(matrix.size(1) <= 1 || matrix.numel() == 0 || matrix.stride(1) == 1, "the columns of ", name,
             " must be adjacent in memory");
}

void dot_selected(const Tensor& x, const Tensor& table, const OptionalTensor& bias, const Tensor& ids,
                  const Tensor& scores) {
  const Shape shape = matrix_shape("x", x), pairs{shape.rows, matrix_shape("ids", ids).cols};
  const int64_t height = matrix_shape("weight", table).rows;
  check_shape("weight", table, {height, shape.cols});
  check_apart(scores, {&x, &table, &bias, &ids});
  const Selection selection{matrix_cells("ids", ids, pairs), height, Fault("id")};
  const Cells biases = column_cells("bias", bias, height), out = result_cells("out", scores, pairs, x);
  const PackedRows rows(x), table_rows(table);
  dispatch_mixed(x, table, [&](auto type, auto table_type) {
    using T = typename decltype(type)::type;
    using W = typename decltype(table_type)::type;
    using Op = DotSelected<T, W>;
    const Op op{rows.view<T>(), table_rows.view<W>(), selection, Divisor(pairs.cols), ids.numel(), biases, out};
    for_tiles(op, ceil_div(op.pairs, Op::kPairs), kTileItems * sizeof(Acc<T>));
  });
}

// `factors` is float32, or float64 beside float64. Without it, every factor is 1.
void sum_selected(const OptionalTensor& factors, const Tensor& table, const Tensor& ids, const Tensor& out) {
  const Shape pairs = matrix_shape("ids", ids), shape = matrix_shape("weight", table);
  check_shape("out", out, {pairs.rows, shape.cols});
  NERV_CHECK(pairs.cols <= INT32_MAX / 2, "a row has more than 2^30 ids: ", ids);
  check_rows_are_consecutive("out", out);
  check_apart(out, {&factors, &table, &ids});
  const Selection selection{matrix_cells("ids", ids, pairs), shape.rows, Fault("id")};
  const PackedRows table_rows(table);
  dispatch_mixed(out, table, [&](auto type, auto table_type) {
    using T = typename decltype(type)::type;
    using W = typename decltype(table_type)::type;
    const SumSelected<T, W> op{
        {pairs.rows, shape.cols},     table_rows.view<W>(), selection, matrix<const Acc<T>>("factors", factors, pairs),
        static_cast<int>(pairs.cols), out.view<T>()};
    for_tiles(op, op.grid.tiles());
  });
}

// `ids` is int32 [R * K], with equal ids adjacent, and `order` holds r * K + k for each. Ids outside the table are
// passed over. The rule is that of update_rows, and the bias does not decay. With no rule, the gradients are added.
void update_selected(const OptionalTensor& factors, const Tensor& x, const Tensor& ids, const Tensor& order,
                     const Tensor& table, const OptionalTensor& bias, const OptionalTensor& rule, bool decay,
                     const OptionalTensor& guard) {
  const Shape shape = matrix_shape("x", x);
  const int64_t height = matrix_shape("weight", table).rows, count = ids.numel();
  const int64_t per_row = factors ? matrix_shape("factors", factors).cols : count / std::max<int64_t>(shape.rows, 1);
  NERV_CHECK(ids.is_contiguous() && order.is_contiguous() && order.numel() == count && per_row * shape.rows == count,
             "expected as many ids for each row of ", x, ", and their order, got ", ids, " and ", order);
  NERV_CHECK(std::max(count, shape.cols) <= INT32_MAX / 2, "there are more than 2^30 ids or columns: ", ids, " and ",
             x);
  check_shape("weight", table, {height, shape.cols});
  check_rows_are_consecutive("weight", table);
  check_apart(table, {&factors, &x, &bias});
  const PackedRows rows(x);
  dispatch_mixed(x, table, [&](auto type, auto table_type) {
    using T = typename decltype(type)::type;
    using W = typename decltype(table_type)::type;
    using A = Acc<T>;
    const int64_t slabs = count / SortedPairs<T, W>::kSlab;
    const Tensor slab_sums = x.new_empty({slabs, round_up(shape.cols + 1, 4)}, dtype_of<A>());
    const SortedPairs<T, W> pairs{ids.data<const int32_t>(),
                                  order.data<const int64_t>(),
                                  static_cast<int>(count),
                                  height,
                                  Divisor(per_row),
                                  matrix<const A>("factors", factors, {shape.rows, per_row}),
                                  rows.view<T>(),
                                  slab_sums.view<A>()};
    const SumSlabs<T, W> first{{slabs, shape.cols}, pairs};
    const UpdateSelected<T, W> second{{count, shape.cols}, pairs,
                                      bool(rule),          StoredRule(rule, guard, decay),
                                      table.view<W>(),     column_cells("bias", bias, height)};
    for_tiles(first, first.grid.tiles());
    for_tiles(second, second.grid.tiles());
  });
}

}  // namespace

NERV_OP(dot_selected);
NERV_OP(sum_selected);
NERV_OP(update_selected);

}  // namespace nerv
