// One stage on any GPU: a cuBLAS product, then one thread for each unit of each stream.
#pragma once

#include "common/device.h"
#include "product/gemm.h"
#include "recurrent/program.h"

namespace nerv::recurrent {

template <class S, class T>
__global__ void stage_kernel(const __grid_constant__ Program<T> program, const __grid_constant__ Phase<T> phase,
                             const Acc<T>* products, int t) {
  const int b = blockIdx.x, u = blockIdx.y * blockDim.x + threadIdx.x, row = t * program.schedule.batch + b;
  if (u >= phase.width) return;
  run_unit<S>(
      program, phase, program.schedule.flags(t, b), t, b, u,
      [&](int g) { return products[(int64_t{b} * S::kProducts + g) * phase.width + u]; },
      [&](int k, Acc<T> value) {
        if (phase.writes[k].data) *phase.writes[k].at(row, u) = T(value);
      });
}

template <class S, class T>
class Stepper {
 public:
  Stepper(const Program<T>& program, const Phase<T>& phase, const Tensor& neighbour, bool tf32)
      : program_(program), phase_(phase), tf32_(tf32) {
    const int64_t batch = program.schedule.batch, width = phase.weight.rows;
    products_ = neighbour.new_empty({batch, width}, dtype_of<Acc<T>>());
  }

  void step(int t) const {
    constexpr int kThreads = 256;
    const int batch = program_.schedule.batch;
    const View<Acc<T>> products = products_.view<Acc<T>>();
    product(phase_.operand.from(t * batch, 0).view(batch, phase_.depth()), phase_.weight.transposed(), products, 1, 0,
            tf32_);
    stage_kernel<S>
        <<<dim3(batch, ceil_div(phase_.width, kThreads)), kThreads, 0, stream_>>>(program_, phase_, products.data, t);
  }

 private:
  const Program<T>& program_;
  const Phase<T>& phase_;
  Tensor products_;
  bool tf32_;
  cudaStream_t stream_ = current_stream();
};

}  // namespace nerv::recurrent
