// One stage on any GPU: a cuBLAS GEMM, then a kernel for the cells.
#pragma once

#include "gemm/gemm.h"
#include "loops/launch.cuh"
#include "recurrent/stage_kernels_cuda.cuh"

namespace nerv::recurrent {

inline int most_pass_threads() { return current_gpu().sm_count * kPassBlocksPerSm * kPassBlock; }

template <class T>
int stepped_sum_rows(const Program<T>& program, const Kernels<T>& kernels) {
  int rows = kernels.elementwise ? program.schedule.batch : 0;
  for (int s = 0; s < program.stage_count(); ++s) {
    if (kernels.stages[s].traits.sums)
      rows = std::max(rows, streams_at_once(program, program.stages[s], most_pass_threads()));
  }
  return rows;
}

template <class T>
void run_elementwise(const Program<T>& program, const Kernels<T>& kernels) {
  const int64_t threads = int64_t{program.schedule.batch} * program.width / kElementwiseUnits;
  loops::launch_dependent(kernels.elementwise, ceil_div(threads, kPassBlock), kPassBlock, 0, program);
}

// Only the device knows where a packed step's rows lie, so they are copied to where cuBLAS can be told to look.
// A block copies one stream.
template <class T>
__global__ void operand_kernel(const __grid_constant__ Program<T> program, const __grid_constant__ Wiring<T> io, int i,
                               bool receives, T* to) {
  wait_for_prior_grid();
  const Rows rows = program.operand_rows(i, receives);
  const auto* const from = reinterpret_cast<const uint4*>(io.operand.at(rows.first + blockIdx.x, 0));
  for (int j = threadIdx.x; j < io.k() * sizeof(T) / 16; j += kPassBlock)
    reinterpret_cast<uint4*>(to + int64_t{blockIdx.x} * io.k())[j] = blockIdx.x < rows.count ? from[j] : uint4{};
}

template <class T>
class Stepper {
 public:
  Stepper(const Program<T>& program, const Wiring<T>& io, const StageKernels<T>& stage, const Tensor& neighbour,
          bool tf32)
      : program_(program), io_(io), stage_(stage), tf32_(tf32) {
    const int64_t batch = program.schedule.batch, height = io.weight.rows, k = io.k();
    results_ = neighbour.new_empty({batch, height}, dtype_of<Acc<T>>());
    if (program.schedule.packed() && k > 0) operand_ = neighbour.new_empty({batch, k}, dtype_of<T>());
  }

  void step(int i) const {
    const Schedule& schedule = program_.schedule;
    // Earlier steps have at least as many rows, which bounds those of a packed step.
    const int t = program_.time(i), streams = std::min(schedule.batch, schedule.rows / (t + 1));
    if (streams == 0) return;
    const Plane<T> operand = operand_ ? Plane<T>{operand_.data<T>(), io_.k()} : io_.operand.from(t * streams, 0);
    if (operand_)
      loops::launch_dependent(operand_kernel<T>, streams, kPassBlock, 0, program_, io_, i, stage_.traits.receives,
                              operand.data);
    const View<Acc<T>> results = results_.view<Acc<T>>().block(0, 0, streams, io_.weight.rows);
    if (io_.k() > 0) gemm(operand.view(streams, io_.k()), io_.weight.transposed(), results, 1, 0, tf32_);
    if (stage_.totals)
      loops::launch_dependent(stage_.totals, streams, kPassBlock, 0, program_, io_, i, results.data, 0);

    const int threads = most_pass_threads();
    const int64_t busy = std::min<int64_t>(threads, int64_t{streams} * io_.width() / kPassUnits<T>);
    loops::launch_dependent(stage_.cells, ceil_div(busy, kPassBlock), kPassBlock, 0, program_, io_, i, results.data,
                            threads);
  }

 private:
  const Program<T>& program_;
  const Wiring<T>& io_;
  const StageKernels<T>& stage_;
  Tensor results_, operand_;
  bool tf32_;
};

}  // namespace nerv::recurrent
