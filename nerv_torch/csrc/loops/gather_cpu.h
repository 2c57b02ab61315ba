// The CPU side of gather.h. Threads divide the elements, not the rows, so a few long rows are parallel too.
#pragma once

#include "loops/stream.h"

namespace nerv {
namespace loops {

// A one-hot run has the value `hot` in column `col` and `cold` elsewhere. It is written as a fill and one store.
template <class Run, class = void>
constexpr bool kIsOneHot = false;
template <class Run>
constexpr bool kIsOneHot<Run, std::void_t<decltype(Run::hot)>> = true;

// Writes elements [begin, end) of a run in vectors of N lanes, or of fewer if the run is shorter than that.
template <int N, class Op, class Run, class T>
NERV_HD void write_lanes(const Op& op, const Run run, int64_t begin, int64_t end, T* out) {
  if constexpr (N > 1) {
    if (end - begin < N) return write_lanes<(N > 8 ? 8 : 1)>(op, run, begin, end, out);
  }
  for (int64_t next = begin; next < end; next += N) {
    const int64_t i = std::min(next, end - N);  // the last vector overlaps the one before it
    write(out + i, op.template elements<N>(run, i));
  }
}

// Writes elements [begin, end) of a run, whose element 0 belongs at `out`.
template <class Op, class Run, class T>
NERV_HD void write_run(const Op& op, const Run run, int64_t begin, int64_t end, T* out, int64_t stride) {
  if (stride != 1 || end - begin > INT32_MAX) {
    for (int64_t i = begin; i < end; ++i) out[i * stride] = static_cast<T>(element_of(op, run, i));
  } else if constexpr (kInLanes<Op>) {
    write_lanes<std::max(8, kSimdStep<T>)>(op, run, begin, end, out);
  } else if constexpr (std::is_same_v<Run, Span<T>>) {
    if (run.data) {
      memcpy(out + begin, run.data + begin, (end - begin) * sizeof(T));
    } else {
      repeat(run.fill, end - begin, out + begin);
    }
  } else if constexpr (kIsOneHot<Run>) {
    repeat(run.cold, end - begin, out + begin);
    if (begin <= run.col && run.col < end) out[run.col] = run.hot;
  } else {
#pragma GCC ivdep
    for (int64_t i = begin; i < end; ++i) out[i] = static_cast<T>(op.element(run, i));
  }
}

// Whether an op overrides `origin`. Spans need no prefetch, since memcpy has all their loads in flight at once.
template <class Op>
constexpr bool kPrefetches =
    kInLanes<Op> && !std::is_same_v<decltype(std::declval<Op>().origin(std::declval<RunOf<Op>>())), const char*>;

// Prefetches the start of row `r`'s input. Rows in random order are too short for the hardware prefetcher to learn.
template <class Op>
NERV_HD void prefetch_row(const Op& op, int64_t r, int64_t width) {
  if (const auto* origin = op.origin(op.run(op.row(r), 0))) {
    const int64_t bytes = std::min<int64_t>(width * sizeof *origin, 2048);
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(reinterpret_cast<const char*>(origin) + i);
  }
}

}  // namespace loops

template <class Op, class T>
void gather(const Op& shared_op, const View<T>& shared_out, int64_t width) {
  expect_writes(shared_out);
  parallel_for(shared_out.rows * shared_out.cols, kGrain, [&, width](int64_t begin, int64_t end) {
    const Op op = shared_op;  // copies are known not to change as the output is written
    const View<T> out = shared_out;
    int64_t r = begin / out.cols, j = begin % out.cols / width, i = begin % width;
    for (int64_t left = end - begin; left > 0; ++r, j = 0) {
      if (loops::kPrefetches<Op> && r + 2 < out.rows) loops::prefetch_row(op, r + 2, width);
      const auto row = op.row(r);
      for (; j * width < out.cols && left > 0; ++j, i = 0) {
        const int64_t count = std::min(width - i, left);
        loops::write_run(op, op.run(row, j), i, i + count, &out(r, j * width), out.col_stride);
        left -= count;
      }
    }
  });
}

}  // namespace nerv
