// Keeps a backward pass of the persistent kernel within the memory that cuDNN would take.
//
// That kernel polls the gates' gradients, which must be marked as unwritten before it starts. So it cannot write them
// over gates that it has yet to read, and it usually has a second buffer. That is too much for an LSTM whose width is
// padded or whose batch is packed. The pass then runs in a few segments of time, with a launch for each. A segment's
// gates are first copied to a scratch buffer, and their gradients take their place.
#pragma once

#include "recurrent/arguments.h"
#include "recurrent/workspace.h"

namespace nerv::recurrent {

// How many segments the backward pass needs. One means that the second buffer is affordable.
inline int segments_for(const Arguments& in, int element_bytes) {
  constexpr int kMostSegments = 8;
  constexpr int64_t kNegligibleBytes = 8 << 20;
  const int64_t hidden = Width{in.hidden}.padded, gates = in.gates * hidden;
  const bool lstm = in.cell == Cell::kLstm || in.cell == Cell::kLstmProjected;
  if (!lstm || !in.allows_segments || in.schedule.rows * gates * element_bytes <= kNegligibleBytes) return 1;
  // The values for each row and unit that cuDNN 9 was measured to hold, and those that our forward pass has saved.
  const int64_t theirs = in.cell == Cell::kLstmProjected ? 10 : in.schedule.packed() ? 9 : 11, saved = 6;
  const int64_t left = theirs * in.hidden - saved * hidden;
  return ceil_div(gates, std::max(left, gates / kMostSegments));
}

// The scratch buffer of one direction.
template <class T>
class GateScratch {
 public:
  GateScratch(const Arguments& in, const Program<T>& program, Workspace<T>& space, Plane<T> gates, int segments)
      : in_(in), program_(program), space_(space), gates_(gates), capacity_(in.schedule.rows / segments + batch_) {}

  // The start of `wanted`, as far as its rows fit.
  Segment fit(Segment wanted) const {
    int count = 0;
    for (int rows = 0; count < wanted.count && (rows += streams(wanted.first + count)) <= capacity_;) ++count;
    return {wanted.first, count};
  }

  // Moves the gates of the next segment here, and queues the marks that replace them. In the plane that it returns,
  // each of the segment's rows keeps its number.
  Plane<T> set_aside(Segment segment) {
    int rows = 0;
    for (int i = 0; i < segment.count; ++i) rows += streams(segment.first + i);
    const int first_row = program_.time(0) == 0 ? rows_done_ : in_.schedule.rows - rows_done_ - rows;
    rows_done_ += rows;
    const View<T> place = gates_.from(first_row, 0).view(rows, gates_.stride);
    space_.before.add(Grid::of(memory_.block(0, 0, rows, place.cols)), Grid::of(place));
    space_.before.run();
    space_.before.fill(place, Rule::kUnwritten);
    return Plane<T>{memory_.data, gates_.stride}.from(-first_row, 0);
  }

  void release() { space_.release(memory_); }

 private:
  int streams(int iteration) const {
    return in_.schedule.packed() ? in_.batch_sizes[program_.time(iteration)] : batch_;
  }

  const Arguments& in_;
  const Program<T>& program_;
  Workspace<T>& space_;
  const Plane<T> gates_;
  const int batch_ = in_.schedule.batch;
  const int capacity_;  // in rows
  // In a packed batch, a stream that has ended reads past its step's rows, and drops what it reads.
  const View<T> memory_ = space_.allocate(capacity_ + in_.schedule.packed() * batch_, gates_.stride);
  int rows_done_ = 0;
};

}  // namespace nerv::recurrent
