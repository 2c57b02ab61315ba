// A multistage cp.async pipeline that is private to one warp, and streams a band of columns through shared memory. It
// copies aligned vectors whatever the band's width and alignment, and needs no block barrier.
#pragma once

#include "loops/shared_copy.cuh"

namespace nerv {
namespace loops {

constexpr int kPipelineStages = 3, kStageCopies = 8;  // a stage is that many cp.async of each lane

// One cp.async of the warp copies a few lines. A line is one row of the band or, if the rows are contiguous, 32
// vectors.
template <class T>
struct PipelineShape {
  static constexpr int N = kVectorWidth<T>;
  int per_line, lines;  // the vectors of a line, and the lines of one copy
  int64_t line_stride;
  int line_pitch, pitch;  // in shared memory: from line to line, and from row to row
  int align_mask;         // the bits that are cleared in a stage's address, so that it begins with a cache line
  int rows, capacity;     // of one stage; the capacity is in elements

  // The widest band whose rows are one line.
  static int widest(const View<const T>& m) { return (kWarp - !has_aligned_rows<N>(m)) * N; }

  // A reader may go `overhang` elements past the end of a row.
  static PipelineShape of(const View<const T>& m, int band, int overhang) {
    constexpr int kLine = kLineBytes / sizeof(T), kCopy = kWarp * N, kStage = kStageCopies * kCopy;
    constexpr int kMaxLines = 8;  // short lines are mostly padding
    if (band >= m.cols && is_dense(m) && (band % kLine || band > widest(m))) {
      const int rows = (kStage - kLine) / band;
      return {kWarp, 1, kCopy, kCopy, band, kLineBytes - 16, rows, round_up(kStage + overhang, kLine)};
    }
    const int spare = has_aligned_rows<N>(m) ? 0 : N - 1;
    const int per_line = ceil_div(band + spare, N), lines = std::min(kWarp / per_line, kMaxLines);
    const int rows = kStageCopies * lines;
    const int pitch = pitch_like<T>(m.row_stride, per_line * N);
    return {per_line, lines, m.row_stride, pitch, pitch, 0, rows, round_up(rows * pitch + spare + overhang, kLine)};
  }

  NERV_HD int bytes() const { return kPipelineStages * capacity * sizeof(T); }
};

template <class T>
class WarpPipeline {
  static constexpr int N = kVectorWidth<T>;

 public:
  // `band` is all that this warp reads, of a matrix that ends at `end`. The buffers of a block's warps follow each
  // other in its dynamic shared memory.
  __device__ __forceinline__ WarpPipeline(const PipelineShape<T>& shape, const View<const T>& band, const T* end)
      : shape_(shape), step_(shape.rows * band.row_stride), next_(band.data), end_(end), left_(band.rows) {
    const int line = threadIdx.x / shape.per_line, col = (threadIdx.x - line * shape.per_line) * N;
    copies_ = line < shape.lines, from_ = line * shape.line_stride + col, to_ = line * shape.line_pitch + col;
    NERV_ROLLED
    for (; stage_ < kPipelineStages - 1; ++stage_) start();
  }

  __device__ __forceinline__ ~WarpPipeline() { cp_async_wait_all(), __syncwarp(); }

  // Releases the current stage for refilling, and waits for the next. Returns its first row.
  __device__ __forceinline__ const T* advance() {
    __syncwarp();
    start();
    cp_async_wait_group<kPipelineStages - 1>();
    __syncwarp();
    stage_ = stage_ == kPipelineStages - 1 ? 0 : stage_ + 1;
    const T* const first = next_ - kPipelineStages * step_;
    return stage_buffer() + elements_before(first) + misalignment(first);
  }

 private:
  __device__ __forceinline__ T* stage_buffer() const {
    return reinterpret_cast<T*>(dynamic_shared()) + (threadIdx.y * kPipelineStages + stage_) * shape_.capacity;
  }

  __device__ __forceinline__ int elements_before(const T* first) const {
    return (offset_in_line(first) & shape_.align_mask) / sizeof(T);
  }

  __device__ __forceinline__ void start() {
    const T* const from = next_ - elements_before(next_) + from_;
    T* const to = stage_buffer() + misalignment(next_) + to_;
    const int64_t down = shape_.lines * shape_.line_stride;
    if (copies_ && left_ > 0)
      cp_async_covering<kStageCopies>(from, down, end_, to, shape_.lines * shape_.line_pitch, kStageCopies);
    cp_async_commit();
    next_ += step_, left_ -= shape_.rows;
  }

  const PipelineShape<T>& shape_;
  const int64_t step_;
  const T *next_, *const end_;
  int left_;      // the rows whose copies are not yet issued
  int64_t from_;  // this lane's first copy of a stage
  int to_, stage_ = 0;
  bool copies_;
};

}  // namespace loops
}  // namespace nerv
