// The epilogue of a split-K GEMM: it adds up the partial results of some rows, applies an activation, and stores them.
#pragma once

#include <array>

#include "common/activation.h"
#include "gemm/tile.cuh"

namespace nerv::tiled {

using TileRow = float[kTile + 4];

// out = Pass::apply(activation, result, extra), for each element. `extra` is a bias, or a forward output.
template <class T, class Pass>
struct Result {
  View<T> out;
  View<const typename Pass::Extra> extra;  // zeros if absent
  Activation activation;
};

// Each of kWarps warps takes whole rows, two at a time. While it works on two, it loads `extra` for the next two.
template <class T, class Pass, int kWarps>
class Epilogue {
 public:
  __device__ Epilogue(const Result<T, Pass>& result, int first_row, int first_col, int rows) {
    const int row = first_row + warp_, col = first_col + across_;
    width_ = static_cast<int>(result.out.cols) - col, rows_ = width_ > 0 ? rows : 0;
    out_ = at<T>(result.out, row, col), out_step_ = kWarps * result.out.row_stride;
    extra_ = at<const Extra>(result.extra, row, col), extra_step_ = kWarps * result.extra.row_stride / 4;
    extra_rows_ = result.extra ? rows_ : 0;
    load_extra(warp_);
  }

  // The partial results are `own`, and `parts - 1` more that start at `others` and lie `apart` rows from each other.
  __device__ __forceinline__ void run(Activation activation, const TileRow* own, const TileRow* others, int apart,
                                      int parts) {
    const auto run_with = [&](auto kind) {
      for (int first = warp_; first < rows_; first += kRowsAtOnce * kWarps) {
        const Extras extras = next_;
        load_extra(first + kRowsAtOnce * kWarps);
        Pack<float, 4> sums[kRowsAtOnce] = {};
        add(sums, own, first);
#pragma unroll 1
        for (int part = 0; part < parts - 1; ++part) add(sums, others + part * apart, first);
        store(kind, sums, extras, first);
      }
    };
    switch (activation) {
      case Activation::kLinear:
        return run_with(FixedActivation<int(Activation::kLinear)>{});
      case Activation::kSigmoid:
        return run_with(FixedActivation<int(Activation::kSigmoid)>{});
      case Activation::kRelu:
        return run_with(FixedActivation<int(Activation::kRelu)>{});
      default:
        return run_with(activation);
    }
  }

 private:
  using Extra = Pack<typename Pass::Extra, 4>;
  static constexpr int kRowsAtOnce = 2;
  using Extras = std::array<Extra, kRowsAtOnce>;

  __device__ __forceinline__ void load_extra(int first) {
    NERV_UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i, extra_ += extra_step_)
      if (first + i * kWarps < extra_rows_) next_[i] = *extra_;
  }

  __device__ __forceinline__ void add(Pack<float, 4> (&sums)[kRowsAtOnce], const TileRow* part, int first) const {
    NERV_UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const auto four = reinterpret_cast<const Pack<float, 4>&>(part[min(first + i * kWarps, rows_ - 1)][across_]);
      NERV_UNROLL
      for (int j = 0; j < 4; ++j) sums[i].at[j] += four.at[j];
    }
  }

  template <class Kind>
  __device__ __forceinline__ void store(Kind kind, const Pack<float, 4> (&sums)[kRowsAtOnce], const Extras& extras,
                                        int first) {
    Pack<T, 4> values[kRowsAtOnce];
    NERV_UNROLL
    for (int n = 0; n < 4 * kRowsAtOnce; ++n)
      values[n / 4].at[n % 4] = Pass::apply(kind, sums[n / 4].at[n % 4], extras[n / 4].at[n % 4]);
    NERV_UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i, out_ += out_step_) {
      const int width = first + i * kWarps < rows_ ? width_ : 0;
      if (width >= 4) *reinterpret_cast<Pack<T, 4>*>(out_) = values[i];
      NERV_UNROLL
      for (int j = 0; j < 3; ++j)
        if (j < width && width < 4) out_[j] = values[i].at[j];
    }
  }

  const int warp_ = threadIdx.x / 32, across_ = threadIdx.x % 32 * 4;
  int width_, rows_, extra_rows_;
  T* out_;
  const Extra* extra_;
  int64_t out_step_, extra_step_;
  Extras next_ = {};
};

}  // namespace nerv::tiled
