// A warp's own stream of a band of columns through shared memory. It keeps whole stages of rows in flight, in aligned
// vectors whatever the band's width and alignment, and needs no barrier.
#pragma once

#include "loops/staging.cuh"

namespace nerv {
namespace loops {

constexpr int kRingStages = 3, kStageCopies = 8;  // the copies are each lane's

// The warp copies a few lines at once. A line is a row of the band or, if the rows touch, a vector for each lane.
template <class T>
struct RingShape {
  static constexpr int N = kVectorWidth<T>;
  int per_line, lines;  // the vectors of a line, and the lines of one copy
  int64_t line_stride;
  int line_pitch, pitch;  // in the ring: from line to line, and from row to row
  int lead;               // the bits that are cleared in a stage's address, so that it begins with a cache line
  int rows, room;         // of a stage; the room is in elements

  // The widest band whose rows are one line.
  static int widest(const View<const T>& m) { return (kWarp - !has_aligned_rows<N>(m)) * N; }

  // A reader may go `overhang` elements past the end of a row.
  static RingShape of(const View<const T>& m, int band, int overhang) {
    constexpr int kLine = kLineBytes / sizeof(T), kCopy = kWarp * N, kStage = kStageCopies * kCopy;
    constexpr int kMostLines = 8;  // short ones take more room than they fill
    if (band >= m.cols && is_dense(m) && (band % kLine || band > widest(m))) {
      const int rows = (kStage - kLine) / band;
      return {kWarp, 1, kCopy, kCopy, band, kLineBytes - 16, rows, round_up(kStage + overhang, kLine)};
    }
    const int spare = has_aligned_rows<N>(m) ? 0 : N - 1;
    const int per_line = ceil_div(band + spare, N), lines = std::min(kWarp / per_line, kMostLines);
    const int rows = kStageCopies * lines;
    const int pitch = pitch_like<T>(m.row_stride, per_line * N);
    return {per_line, lines, m.row_stride, pitch, pitch, 0, rows, round_up(rows * pitch + spare + overhang, kLine)};
  }

  NERV_HD int bytes() const { return kRingStages * room * sizeof(T); }
};

template <class T>
class Ring {
  static constexpr int N = kVectorWidth<T>;

 public:
  // `band` is all that this warp reads, of a matrix that ends at `end`. The rings of a block's warps follow each
  // other in its shared memory.
  __device__ __forceinline__ Ring(const RingShape<T>& shape, const View<const T>& band, const T* end)
      : shape_(shape), step_(shape.rows * band.row_stride), next_(band.data), end_(end), left_(band.rows) {
    const int line = threadIdx.x / shape.per_line, col = (threadIdx.x - line * shape.per_line) * N;
    copies_ = line < shape.lines, from_ = line * shape.line_stride + col, to_ = line * shape.line_pitch + col;
    NERV_ROLLED
    for (; turn_ < kRingStages - 1; ++turn_) start();
  }

  __device__ __forceinline__ ~Ring() { cp_async_wait_all(), __syncwarp(); }

  // Gives up the last stage, and waits for the next. Returns its first row.
  __device__ __forceinline__ const T* advance() {
    __syncwarp();
    start();
    cp_async_wait_group<kRingStages - 1>();
    __syncwarp();
    turn_ = turn_ == kRingStages - 1 ? 0 : turn_ + 1;
    const T* const first = next_ - kRingStages * step_;
    return stage() + lead_of(first) + skew_of(first);
  }

 private:
  __device__ __forceinline__ T* stage() const {
    return reinterpret_cast<T*>(staging_area()) + (threadIdx.y * kRingStages + turn_) * shape_.room;
  }

  __device__ __forceinline__ int lead_of(const T* first) const { return (in_line(first) & shape_.lead) / sizeof(T); }

  __device__ __forceinline__ void start() {
    const T* const from = next_ - lead_of(next_) + from_;
    T* const to = stage() + skew_of(next_) + to_;
    const int64_t down = shape_.lines * shape_.line_stride;
    if (copies_ && left_ > 0)
      start_covering<kStageCopies>(from, down, end_, to, shape_.lines * shape_.line_pitch, kStageCopies);
    cp_async_commit();
    next_ += step_, left_ -= shape_.rows;
  }

  const RingShape<T>& shape_;
  const int64_t step_;
  const T *next_, *const end_;
  int left_;      // the rows that are not yet started
  int64_t from_;  // this lane's first copy of a stage
  int to_, turn_ = 0;
  bool copies_;
};

}  // namespace loops
}  // namespace nerv
