// Products with the rows of a large table that each row of a batch selects. `ids` is [R, K], and -1 selects nothing.
//
//   dot_selected      scores[r][k] = x[r] . table[ids[r][k]] + bias[ids[r][k]]       (SDDMM)
//   sum_selected      out[r] = sum_k factors[r][k] table[ids[r][k]]                  (SpMM, or an embedding bag)
//   update_selected   table[ids[r][k]] takes the gradient factors[r][k] x[r]
//
// Each is the gradient of the other two. None does any work for the rows of the table that no id names.
#include "common/offsets.h"
#include "loops/jobs.h"
#include "update/rule.h"

namespace nerv {
namespace {

#ifdef __CUDACC__
template <class T>
constexpr int kLanes = std::min(4, kVectorWidth<T>);
constexpr int kDotThreads = 16;   // share one dot product
constexpr int kSlabVectors = 32;  // the columns of a slab that one tile takes
#else
template <class T>
constexpr int kLanes = 4 * kSimdStep<float>;
constexpr int kDotThreads = 1, kSlabVectors = 4;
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

// Adds N columns of `term(i)` to `sum` for each i below `count`.
template <int N, class A, class Find>
NERV_HD void add_terms(Lanes<A, N>& sum, int count, int lane_count, const Find& term) {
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
    }
  }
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

  int64_t tiles() const { return ceil_div(pairs, kPairs); }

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

  int64_t tiles() const { return grid.tiles(); }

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

// The pairs (r, k), sorted by id and cut into slabs. A first launch sums each id's pairs within a slab, and updates the
// ids that lie in one. A second adds up the partial sums of the others. The order is fixed, so sums repeat to the bit.
template <class T, class W, class A = Acc<T>, int N = kLanes<W>>
struct SortedPairs {
  static constexpr int kSlab = 32;
  const int32_t* ids;
  int count;
  bool has_rule;
  StoredRule stored;
  View<W> table;
  Cells bias, used, bias_used;
  // Two rows for each slab: for the id that comes from the slab before, and for one that starts here and goes on.
  // The last column is for the bias.
  View<A> partial_sums;

  NERV_HD int slabs() const { return ceil_div(count, +kSlab); }

  // -1 for a pair that does not exist, or whose id is outside the table.
  NERV_HD int id_at(int at) const {
    const int id = 0 <= at && at < count ? ids[at] : -1;
    return 0 <= id && id < table.rows ? id : -1;
  }

  NERV_HD Rule<A> rule() const { return has_rule ? stored.fetch<A>() : Rule<A>{-1, 0, 1, kInfinity<A>, true, nullptr}; }
  NERV_HD bool has_columns() const { return bias || used || bias_used; }

  // Applies the whole gradient of some columns of a row, which held `old`.
  template <class Old>
  NERV_HD void update(const Rule<A>& rule, W* to, int lane_count, const Old& old, const Lanes<A, N>& sum) const {
    if (!rule.active) return;
    const A step = rule.step / (1 - rule.momentum);
    bool finite = true;
    for (int k = 0; k < N; ++k) finite &= is_finite(sum[k]);
    if (!finite) rule.set_flag();
    const auto updated = [&](int k) { return (old[k] - step * rule.template clipped<false>(sum[k])) * rule.keep; };
    write(to, lanes<N>(updated), lane_count);
  }

  // The same for the row's bias, and its marks.
  NERV_HD void update_columns(const Rule<A>& rule, int id, A sum) const {
    if (!rule.active) return;
    if (bias) bias.set(id, 0, bias.get<A>(id) - rule.step / (1 - rule.momentum) * rule.clipped(sum));
    if (used) used.set(id, 0, 1);
    if (bias_used) bias_used.set(id, 0, 1);
  }
};

// A tile is some columns of one slab. All its terms are loaded at once, and then added up from the scratch memory.
template <class T, class W, class A = Acc<T>, int N = kLanes<W>>
struct WithinSlabs : SortedPairs<T, W> {
  using SortedPairs<T, W>::kSlab;
  const int64_t* order;
  Divisor per_row, per_slab;
  View<const A> factors;
  View<const T> x;

  struct Scratch {
    Lanes<A, N> terms[kSlab][kSlabVectors];
    struct {
      A factor;
      int row, id;
      int end;      // of its id's pairs in this slab, if it is the first of those; or else 0
      int partial;  // the row of `partial_sums` for them, or -1 if the id has no others
    } pairs[kSlab];
    int ids[kSlab + 2];  // with one more on either side
  };

  int64_t tiles() const { return this->slabs() * per_slab.value(); }

  NERV_HD void operator()(int64_t tile, void* memory) const {
    Scratch& scratch = *static_cast<Scratch*>(memory);
    auto& pairs = scratch.pairs;
    const auto place = per_slab.divide(tile);
    const int slab = place.quotient, first = slab * kSlab, first_col = place.remainder * kSlabVectors * N;
    const Rule<A> rule = this->rule();
    int* const ids = scratch.ids + 1;
    block_for(kSlab + 2, [&](int item) {
      const int i = item - 1;
      const auto pair = per_row.divide_small(static_cast<int>(order[clamp(first + i, 0, this->count - 1)]));
      ids[i] = this->id_at(first + i);
      if (i < 0 || i == kSlab) return;
      pairs[i].row = pair.quotient, pairs[i].factor = factors ? factors(pair.quotient, pair.remainder) : 1;
    });
    block_for(kSlab, [&](int i) {
      const int id = pairs[i].id = ids[i];
      const bool continues = ids[i - 1] == id, leads = id >= 0 && (i == 0 || !continues);
      const int end = pairs[i].end = leads ? partition_point(i + 1, kSlab, [&](int j) { return ids[j] == id; }) : 0;
      pairs[i].partial = continues ? 2 * slab : ids[end] == id ? 2 * slab + 1 : -1;
    });

    const auto col_of = [&](int item) { return first_col + item % kSlabVectors * N; };
    const auto columns = [&](bool wanted, const auto* row, int item) {
      const int col = col_of(item);
      decltype(read<N>(row)) values;
      if (wanted && col < x.cols) values = read<N>(row + col, lanes_from(col, x.cols, N));
      return values;
    };
    block_for<kInFlight>(
        kSlab * kSlabVectors,
        [&](int item) {
          const auto& pair = pairs[item / kSlabVectors];
          return columns(pair.id >= 0, x.row(pair.row), item);
        },
        [&](int item, const auto& row) {
          if (pairs[item / kSlabVectors].id < 0 || col_of(item) >= x.cols) return;
          const A factor = pairs[item / kSlabVectors].factor;
          scratch.terms[item / kSlabVectors][item % kSlabVectors] = lanes<N>([&](int k) { return factor * row[k]; });
        });
    block_for<kInFlight>(
        kSlab * kSlabVectors,
        [&](int item) {
          const auto& pair = pairs[item / kSlabVectors];
          return columns(pair.end > 0 && pair.partial < 0, this->table.row(pair.id), item);
        },
        [&](int item, const auto& old) {
          const int i = item / kSlabVectors, col = col_of(item), lane_count = lanes_from(col, x.cols, N);
          const int end = pairs[i].end, partial = pairs[i].partial;
          if (end == 0 || lane_count <= 0) return;
          auto sum = all_lanes<N>(A(0));
          for (int j = i; j < end; ++j) {
            const Lanes<A, N>& term = scratch.terms[j][item % kSlabVectors];
            each_lane<N>([&](int k) { sum.at[k] += term[k]; });
          }
          if (partial >= 0) return write(this->partial_sums.row(partial) + col, sum, lane_count);
          this->update(rule, this->table.row(pairs[i].id) + col, lane_count, old, sum);
        });
    block_for(first_col == 0 && this->has_columns() ? kSlab : 0, [&](int i) {
      if (pairs[i].end == 0) return;
      A sum = 0;
      for (int j = i; j < pairs[i].end; ++j) sum += pairs[j].factor;
      if (pairs[i].partial < 0) return this->update_columns(rule, pairs[i].id, sum);
      this->partial_sums(pairs[i].partial, this->partial_sums.cols - 1) = sum;
    });
  }
};

// An item is some columns, or the bias, of the id that starts in a slab and goes on after it, if there is one.
template <class T, class W, class A = Acc<T>, int N = kLanes<W>>
struct AcrossSlabs : SortedPairs<T, W> {
  using SortedPairs<T, W>::kSlab;
  ItemGrid<N, 1> grid;

  int64_t tiles() const { return grid.tiles(); }

  NERV_HD void operator()(int64_t tile, void*) const {
    block_for(grid.items(tile), [&](int number) {
      const auto at = grid.item(tile, number);
      const int slab = at.row, id = this->id_at((slab + 1) * kSlab);
      const int last = this->id_at((slab + 1) * kSlab - 1), before = this->id_at(slab * kSlab - 1);
      if (id < 0 || id != last || id == before) return;
      const Rule<A> rule = this->rule();
      const auto has_id = [&](int64_t later) { return this->ids[later * kSlab] == id; };
      int reach = 2;
      while (slab + reach < this->slabs() && has_id(slab + reach)) reach *= 2;
      const int later = partition_point(slab + reach / 2 + 1, std::min(slab + reach, this->slabs()), has_id) - slab - 1;

      const int64_t stride = this->partial_sums.row_stride;
      const A* const own = this->partial_sums.row(2 * slab + 1);
      if (const int lane_count = lanes_from(at.col, this->table.cols, N); lane_count > 0) {
        W* const to = this->table.row(id) + at.col;
        const auto old = read<N>(to, lane_count);
        const auto start = read<N>(own + at.col, lane_count);
        auto sum = lanes<N>([&](int k) { return A(start[k]); });
        read_strided<N>(
            own + stride + at.col, 2 * stride, later, [&](int, int k, A term) { sum.at[k] += term; }, lane_count);
        this->update(rule, to, lane_count, old, sum);
      } else if (this->has_columns()) {
        const A* const column = own + this->partial_sums.cols - 1;
        A sum = *column;
        read_strided<1>(column + stride, 2 * stride, later, [&](int, int, A term) { sum += term; });
        this->update_columns(rule, id, sum);
      }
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
    for_job(op, kTileItems * sizeof(Acc<T>));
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
    for_job(op);
  });
}

// `ids` is int32 [R * K], with equal ids adjacent, and `order` holds r * K + k for each. Ids outside the table are
// passed over. The rule is that of update_rows, and the bias does not decay. With no rule, the gradients are added.
// `used` and `bias_used`, columns like the bias, become 1 for each row that an id names.
void update_selected(const OptionalTensor& factors, const Tensor& x, const Tensor& ids, const Tensor& order,
                     const Tensor& table, const OptionalTensor& bias, const OptionalTensor& used,
                     const OptionalTensor& bias_used, const OptionalTensor& rule, bool decay,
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
  check_apart(table, {&factors, &x, &bias, &used, &bias_used});
  const PackedRows rows(x);
  dispatch_mixed(x, table, [&](auto type, auto table_type) {
    using T = typename decltype(type)::type;
    using W = typename decltype(table_type)::type;
    using A = Acc<T>;
    const int64_t slabs = ceil_div(count, SortedPairs<T, W>::kSlab);
    const Tensor partial_sums = x.new_empty({2 * slabs, round_up(shape.cols + 1, 4)}, dtype_of<A>());
    const SortedPairs<T, W> pairs{ids.data<const int32_t>(),
                                  static_cast<int>(count),
                                  bool(rule),
                                  StoredRule(rule, guard, decay),
                                  table.view<W>(),
                                  column_cells("bias", bias, height),
                                  column_cells("used", used, height),
                                  column_cells("bias_used", bias_used, height),
                                  partial_sums.view<A>()};
    if (shape.cols == 0) return;
    for_job(WithinSlabs<T, W>{pairs, order.data<const int64_t>(), Divisor(per_row),
                              Divisor(ceil_div(shape.cols, kSlabVectors * kLanes<W>)),
                              matrix<const A>("factors", factors, {shape.rows, per_row}), rows.view<T>()},
            sizeof(typename WithinSlabs<T, W>::Scratch));
    for_job(AcrossSlabs<T, W>{pairs, {std::max<int64_t>(slabs - 1, 0), shape.cols + kLanes<W>}});
  });
}

}  // namespace

NERV_OP(dot_selected);
NERV_OP(sum_selected);
NERV_OP(update_selected);

}  // namespace nerv
