// NERV_ATEN(name) is ATen's kernel of that name, in the stable ABI, for the device being compiled for.
#pragma once

#ifdef __CUDACC__
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>
#define NERV_ATEN(name) aoti_torch_cuda_##name
#else
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#define NERV_ATEN(name) aoti_torch_cpu_##name
#endif
