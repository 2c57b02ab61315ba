// What differs between GPUs: one table, read at compile time by kernels and at run time by their launchers.
#pragma once

#include <iterator>

namespace nerv {

struct Traits {
  int architecture;   // 86 for sm_86
  bool has_mma;       // mma.sync for bf16 and tf32, cp.async, mbarriers and redux.sync
  bool has_clusters;  // thread block clusters, bulk copies and programmatic dependent launch
  bool has_wgmma;     // sm_90a alone: wgmma and setmaxnreg. Our GEMMs use TMA where they use wgmma
  int threads_per_sm;
  // Of the card named beside the row. Only NERV_TORCH_EMULATE reads these two; a real card is asked for its own.
  int sm_count, shared_bytes_per_block;
};

constexpr Traits kTraits[] = {
    {75, false, false, false, 1024, 40, 64 << 10},   // T4
    {80, true, false, false, 2048, 108, 163 << 10},  // A100
    {86, true, false, false, 1536, 82, 99 << 10},    // RTX 3090
    {89, true, false, false, 1536, 128, 99 << 10},   // RTX 4090
    {90, true, true, true, 2048, 132, 227 << 10},    // H100
    {100, true, true, false, 2048, 148, 227 << 10},  // B200
    {120, true, true, false, 1536, 170, 99 << 10},   // RTX 5090
};

// An architecture that is not listed takes the row before it.
constexpr int traits_row(int architecture) {
  int row = 0;
  while (row + 1 < static_cast<int>(std::size(kTraits)) && kTraits[row + 1].architecture <= architecture) ++row;
  return row;
}

// The row of the device code being compiled. Plain compute_90, without the "a", has Blackwell's instructions: it is
// the PTX that later GPUs compile, and the way that Hopper emulates them.
#if !defined(__CUDA_ARCH__)
constexpr int kCompiledRow = 0;
#elif __CUDA_ARCH__ == 900 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr int kCompiledRow = traits_row(100);
#else
constexpr int kCompiledRow = traits_row(__CUDA_ARCH__ / 10);
#endif
constexpr Traits kCompiled = kTraits[kCompiledRow];

// A GPU as launchers see it. The `has_` flags are those of the code that runs on it, which may have been compiled for
// an older architecture. The limits are the card's own, or those of the card that it emulates if they are lower.
struct Gpu : Traits {
  int index;
  int paired_sms;  // how many SMs clusters of two blocks can fill
};

// The GPU of the running op.
const Gpu& current_gpu();

}  // namespace nerv
