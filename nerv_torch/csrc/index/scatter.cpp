// Sums of the rows that share an index. The indices are sorted first, which turns the scatter into column sums over
// groups of rows: there are no floating-point atomics, so every run gives the same bits, and nothing waits for the
// device.
#include "common/aten.h"
#include "index/groups.h"
#include "loops/columns.h"
#include "loops/gather.h"
#include "loops/map.h"
#include "update/rule.h"

#ifdef __CUDACC__
#define NERV_CALLED __host__ __device__ __noinline__
#else
#define NERV_CALLED inline
#endif

namespace nerv {
namespace {

// A bad index sorts first, as -1, and a masked one last, as `height`.
struct SortKey {
  Cells idx, mask;
  int64_t height;
  Fault fault;

  // If this were inlined for every element that a thread handles, ptxas would take a minute over its branches.
  NERV_CALLED int64_t operator()(FlatIndex at) const {
    if (mask && !mask.get<int>(at.value)) return height;
    const int64_t index = idx.index(at.value);
    return fault.within(index, height) ? index : -1;
  }
};

struct Sorted {
  const void* keys;
  bool short_keys;
  const int64_t* order;
  int64_t count;

  NERV_HD int64_t key(int64_t at) const {
    return short_keys ? static_cast<const int32_t*>(keys)[at] : static_cast<const int64_t*>(keys)[at];
  }

  // The first position whose key is `least` or more.
  NERV_HD int64_t start_of(int64_t least, int64_t low) const {
    return partition_point(low, count, [&](int64_t at) { return key(at) < least; });
  }
};

class SortedIndex {
 public:
  SortedIndex(const Tensor& idx, const Tensor& mask, int64_t count, int64_t height) {
    // Shorter keys halve the passes of a radix sort.
    const Tensor unsorted = idx.new_empty({count}, height <= INT32_MAX ? Dtype::kInt32 : Dtype::kInt64);
    const SortKey key{index_cells("idx", idx, count), mask_cells(mask, count), height, Fault("index")};
    dispatch<int32_t, int64_t>(unsorted, [&](auto type) { map(key, unsorted.view<typename decltype(type)::type>()); });
    int32_t stable = 1;
    AtenTensorHandle keys = nullptr, order = nullptr;
    NERV_CHECK(NERV_ATEN(sort_stable)(unsorted.handle(), &stable, 0, 0, &keys, &order) == 0, "torch could not sort ",
               idx);
    keys_ = Tensor(keys), order_ = Tensor(order);
  }

  Sorted view() const {
    return {keys_.address(), keys_.dtype() == Dtype::kInt32, order_.data<int64_t>(), keys_.numel()};
  }

 private:
  Tensor keys_, order_;
};

template <class A>
struct SortedSum : ColumnSum<A> {
  const int64_t* order;

  NERV_HD int64_t row(int64_t position) const { return order[position]; }
  NERV_HD A add(A sum, int64_t, A x) const { return sum + x; }
};

// A group for each row of the output.
template <class A>
struct SumRows : SortedSum<A> {
  const Range* groups;
  Cells out;

  NERV_HD Range group(int64_t row) const { return groups[row]; }
  NERV_HD void finish(int64_t row, Range, int64_t col, A sum) const { out.set(row, col, sum); }
};

// The same sums, for an output whose rows mostly have one term or none. That is nearly a copy, so it is a gather.
template <class T>
struct SumFewRows : LaneGatherOp {
  View<const T> x;
  Groups index;

  struct Run {
    const T* first;  // null if there is no term
    Range others;
  };

  NERV_HD Run run(int64_t row, int64_t) const {
    const Range terms = index.groups[row];
    return {terms.size() > 0 ? x.row(index.order[terms.begin]) : nullptr, {terms.begin + 1, terms.end}};
  }

  NERV_HD const T* origin(const Run& run) const { return run.first; }

  template <int N>
  NERV_HD Lanes<Acc<T>, N> elements(const Run& run, int64_t i) const {
    auto sum = all_lanes<N>(Acc<T>{0});
    const auto add = [&](const T* row) {
      const auto terms = read<N>(row + i);
      each_lane<N>([&](int k) { sum.at[k] += terms[k]; });
    };
    if (run.first) add(run.first);
    NERV_ROLLED
    for (int64_t at = run.others.begin; at < run.others.end; ++at) add(x.row(index.order[at]));
    return sum;
  }
};

// A group for each sorted position, empty unless it is the first of its key. The cost does not grow with the height.
template <class A, class Update>
struct UpdateRows : SortedSum<A> {
  Sorted sorted;
  Update update;
  Cells weight;
  int64_t height;

  NERV_HD Range group(int64_t at) const {
    const int64_t key = sorted.key(at);
    if (sorted.key(0) < 0 || key == height || (at > 0 && sorted.key(at - 1) == key)) return {at, at};
    return {at, at + 1 < sorted.count && sorted.key(at + 1) == key ? sorted.start_of(key + 1, at) : at + 1};
  }

  NERV_HD void finish(int64_t at, Range positions, int64_t col, A sum) const {
    if (positions.size() == 0) return;
    const int64_t row = sorted.key(at);
    weight.set(row, col, update(weight.get<A>(row, col), sum));
  }
};

// The rule without momentum.
struct ByRule {
  StoredRule stored;

  template <class A>
  NERV_HD A operator()(A weight, A grad) const {
    const Rule<A> rule = stored.fetch<A>();
    return rule.active ? rule.weight(weight, rule.clipped(grad) / (1 - rule.momentum)) : weight;
  }
};

struct ByFactors {
  double keep, step;

  template <class A>
  NERV_HD A operator()(A weight, A sum) const {
    return A(keep) * weight + A(step) * sum;
  }
};

void sum_rows_by_idx(const Tensor& x, const Tensor& idx, const Tensor& out) {
  const Shape shape = matrix_shape("x", x);
  const int64_t height = matrix_shape("out", out).rows;
  const Cells sums = result_cells("out", out, {height, shape.cols}, x);
  check_apart(out, {&x, &idx});
  const GroupedIndex grouped(idx, shape.rows, height);
  const Groups index = grouped.view();
  dispatch_floating(x, [&](auto type) {
    using T = typename decltype(type)::type;
    const View<const T> terms = x.view<const T>();
    if (shape.rows <= 2 * height && terms.col_stride == 1 && out.dtype() == x.dtype()) {
      gather(SumFewRows<T>{{}, terms, index}, out.view<T>(), shape.cols);
    } else {
      reduce_columns(SumRows<Acc<T>>{{{}, index.order}, index.groups, sums}, height, terms);
    }
  });
}

// With a bad index, no row changes.
template <class Update>
void update_listed_rows(const Tensor& grad_out, const Tensor& idx, const Tensor& mask, const Tensor& weight,
                        Update update) {
  const Shape shape = matrix_shape("err", grad_out);
  const int64_t height = matrix_shape("weight", weight).rows;
  const Cells weights = result_cells("weight", weight, {height, shape.cols}, grad_out);
  check_apart(weight, {&grad_out, &idx});
  const SortedIndex index(idx, mask, shape.rows, height);
  dispatch_floating(grad_out, [&](auto type) {
    using T = typename decltype(type)::type;
    const Sorted sorted = index.view();
    reduce_columns(UpdateRows<Acc<T>, Update>{{{}, sorted.order}, sorted, update, weights, height}, shape.rows,
                   grad_out.view<const T>());
  });
}

void update_rows(const Tensor& grad_out, const Tensor& ids, const OptionalTensor& mask, const Tensor& weight,
                 const Tensor& rule, const OptionalTensor& guard) {
  update_listed_rows(grad_out, ids, mask, weight, ByRule{StoredRule(rule, guard)});
}

void update_select_rows(const Tensor& grad_out, const Tensor& idx, double alpha, double beta, const Tensor& weight) {
  update_listed_rows(grad_out, idx, Tensor(), weight, ByFactors{1 - alpha * beta, alpha});
}

}  // namespace

NERV_OP(sum_rows_by_idx);
NERV_OP(update_rows);
NERV_OP(update_select_rows);

}  // namespace nerv
