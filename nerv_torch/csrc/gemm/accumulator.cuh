// A tile of a GEMM's result, A::kExtent rows by B::kExtent columns, in the registers of the eight MMA warps.
//
// Each kind has `add(a, b)` for one K tile, and `each(body)`, which calls `body(row, col, pair)` with the results at
// `col` and `col + 1`. `Accumulator`, at the end, picks the kind for the GPU being compiled for.
#pragma once

#include "arch/mma.cuh"
#include "arch/wgmma.cuh"
#include "gemm/tile.cuh"

namespace nerv::tiled {

// By wgmma. Each of the two warpgroups has 64 rows.
template <class A, class B>
struct WgmmaAccumulator {
  using T = typename A::Value;
  static constexpr bool kAsynchronous = true, kTf32 = sizeof(T) == 4;
  static constexpr int kSteps = 4, kStep = A::kK / kSteps;
  unsigned warp, lane = threadIdx.x % 32;
  float values[B::kExtent / 8][4] = {};

  // A lane has two rows. Where it loads them itself from an M-major tile, they are permuted to avoid bank conflicts.
  static constexpr bool kPermuted = kTf32 && !A::kKMajor;
  static constexpr int kSecondRow = kPermuted ? 4 : 8;

  __device__ __forceinline__ unsigned row() const {
    return kPermuted ? warp / 2 * 32 + lane / 16 * 16 + warp % 2 * 8 + lane / 4 % 4 : warp * 16 + lane / 4;
  }

  template <class Operand>
  static __device__ __forceinline__ uint64_t descriptor(const Operand& tile, int mn, int k) {
    return wgmma_descriptor(shared_address(&tile) + Operand::offset(mn, k), Operand::kPartBytes);
  }

  __device__ __forceinline__ auto operand(const A& a, int k) const {
    if constexpr (kTf32) {
      const auto word = [&](int m, int half) { return a.template element<uint32_t>(row(), lane % 4, m, k + half); };
      return uint4{word(0, 0), word(kSecondRow, 0), word(0, 4), word(kSecondRow, 4)};
    } else {
      return descriptor(a, warp / 4 * 64, k);
    }
  }

  __device__ __forceinline__ void add(const A& a, const B& b) {
    decltype(operand(a, 0)) operands[kSteps];
    NERV_UNROLL
    for (int step = 0; step < kSteps; ++step) operands[step] = operand(a, step * kStep);
    wgmma_fence();
    NERV_UNROLL
    for (int step = 0; step < kSteps; ++step)
      wgmma<T, A::kKMajor, B::kKMajor>(values, operands[step], descriptor(b, 0, step * kStep));
    wgmma_commit();
  }

  __device__ __forceinline__ void finish() { wgmma_wait_all(values); }

  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
    NERV_UNROLL
    for (int i = 0; i < B::kExtent / 4; ++i)
      body(row() + i % 2 * kSecondRow, i / 2 * 8 + lane % 4 * 2,
           float2{values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]});
  }
};

// A warp's mma.sync operands for 32 of M or N and 32 bytes of K. A lane holds `words[j][half]` for four places `mn(j)`
// and both halves of K. kIsA orders ldmatrix's results so that each instruction finds its operands in a row.
template <class Operand, bool kIsA>
struct Fragments {
  using T = typename Operand::Value;
  static constexpr int kHalf = 16 / sizeof(T);
  // ldmatrix cannot transpose words. A lane loads four adjacent places instead, permuted to avoid bank conflicts.
  static constexpr bool kPermuted = sizeof(T) == 4 && !Operand::kKMajor;
  uint32_t words[4][2];

  static __device__ constexpr unsigned mn(unsigned j, unsigned g) {
    return kPermuted ? g % 2 * 16 + g / 2 * 4 + j : j * 8 + g;
  }

  __device__ __forceinline__ Fragments(const Operand& tile, unsigned first, int more, int k) {
    const unsigned lane = threadIdx.x % 32;
    NERV_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (kPermuted) {
        const uint4 four = tile.template element<uint4>(first + mn(0, lane / 4), lane % 4, more, k + i * kHalf);
        words[0][i] = four.x, words[1][i] = four.y, words[2][i] = four.z, words[3][i] = four.w;
      } else {
        const unsigned j = kIsA ? lane / 8 % 2 : lane / 16, half = kIsA ? lane / 16 : lane / 8 % 2, row = lane % 8;
        const uint4 four = ldmatrix<!Operand::kKMajor>(&tile.template element<T>(
            first + j * 8 + Operand::kKMajor * row, half * kHalf + !Operand::kKMajor * row, more + i * 16, k));
        words[2 * i][0] = four.x, words[2 * i + 1][1] = four.w;
        words[2 * i + 1][0] = kIsA ? four.y : four.z, words[2 * i][1] = kIsA ? four.z : four.y;
      }
    }
    if constexpr (sizeof(T) == 4 && !kCompiled.has_wgmma) {  // TMA would have rounded them
      NERV_UNROLL
      for (int i = 0; i < 8; ++i) words[i / 2][i % 2] = nudge_to_tf32(__uint_as_float(words[i / 2][i % 2]));
    }
  }
};

// By mma.sync, with operands of any layout. A warp has 32 columns of one or two bands of 32 rows.
template <class A, class B>
struct MmaAccumulator {
  using T = typename A::Value;
  using FragmentsA = Fragments<A, true>;
  using FragmentsB = Fragments<B, false>;
  static constexpr bool kAsynchronous = false;
  static constexpr int kAcross = B::kExtent / 32, kBands = A::kExtent / 32 * kAcross / kMmaWarps;
  unsigned warp, lane = threadIdx.x % 32;
  float values[kBands][2][4][4] = {};  // [band][16 rows][8 columns]

  __device__ unsigned first_row() const { return warp / kAcross * kBands * 32; }
  __device__ unsigned first_col() const { return warp % kAcross * 32; }

  __device__ __forceinline__ void add(const A& a_tile, const B& b_tile) {
    NERV_UNROLL
    for (int k = 0; k < A::kK; k += A::kK / 4) {
      const FragmentsB b(b_tile, first_col(), 0, k);
      NERV_UNROLL
      for (int band = 0; band < kBands; ++band) {
        const FragmentsA a(a_tile, first_row(), band * 32, k);
        NERV_UNROLL
        for (int i = 0; i < 8; ++i) {
          const int m = i / 4, n = i % 4;
          const auto &upper = a.words[2 * m], &lower = a.words[2 * m + 1];
          mma<T>(values[band][m][n], {upper[0], lower[0], upper[1], lower[1]}, b.words[n][0], b.words[n][1]);
        }
      }
    }
  }

  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
    NERV_UNROLL
    for (int i = 0; i < kBands * 16; ++i) {
      const int band = i / 16, j = i / 4 % 4, pair = i % 4;
      const auto& of_row = values[band][j / 2];
      // Adjacent columns are in one instruction's accumulator or, where B is permuted, in two.
      const int n = FragmentsB::kPermuted ? pair / 2 * 2 : pair, odd = FragmentsB::kPermuted ? pair % 2 : 0;
      const int mine = j % 2 * 2 + odd;
      body(first_row() + band * 32 + FragmentsA::mn(j, lane / 4), first_col() + FragmentsB::mn(n, lane % 4 * 2 + odd),
           float2{of_row[n][mine], FragmentsB::kPermuted ? of_row[n + 1][mine] : of_row[n][mine + 1]});
    }
  }
};

// Strict float32, by multiply-adds. A thread has 8 rows, and its warp's lanes lie 8 down and 4 across.
template <class A, class B>
struct FmaAccumulator {
  static constexpr bool kAsynchronous = false;
  static constexpr int kCols = B::kExtent / 16, kStep = 16;
  unsigned warp, lane = threadIdx.x % 32;
  float values[8][kCols] = {};

  // A 16-byte load takes half the time if each lane has the address of its neighbour, or of the next but one.
  __device__ __forceinline__ unsigned row() const { return warp / 4 * 64 + lane / 2 % 8 * (A::kKMajor ? 1 : 4); }
  __device__ __forceinline__ unsigned col() const { return warp % 4 * 4 * kCols + lane / 16 * 8 + lane % 2 * 4; }
  static __device__ constexpr unsigned down(int i) { return A::kKMajor ? i * 8 : i / 4 * 32 + i % 4; }
  static __device__ constexpr unsigned across(int j) { return j / 4 * 16 + j % 4; }

  // kStep values of K for each of a thread's rows or columns, which lie `place(i)` after `mn`.
  template <class Operand, int kCount, class Place>
  static __device__ __forceinline__ void load(float (&to)[kStep][kCount], const Operand& tile, unsigned mn,
                                              unsigned first_k, Place place) {
    NERV_UNROLL
    for (int n = 0; n < kStep * kCount; n += 4) {
      constexpr bool kAlongK = Operand::kKMajor;
      const int k = kAlongK ? n / 4 / kCount * 4 : n / kCount, i = kAlongK ? n / 4 % kCount : n % kCount;
      const auto four = tile.template element<Pack<float, 4>>(mn, first_k, place(i), k);
      NERV_UNROLL
      for (int j = 0; j < 4; ++j) (kAlongK ? to[k + j][i] : to[k][i + j]) = four.at[j];
    }
  }

  __device__ __forceinline__ void add(const A& a_tile, const B& b_tile) {
#pragma unroll 1
    for (unsigned step = 0; step < A::kK / kStep; ++step) {
      float a[kStep][8], b[kStep][kCols];
      load(a, a_tile, row(), step * kStep, down), load(b, b_tile, col(), step * kStep, across);
      NERV_UNROLL
      for (int k = 0; k < kStep; ++k) {
        NERV_UNROLL
        for (int n = 0; n < 8 * kCols; ++n) {  // in a zigzag, so that each reuses an operand of the one before
          const int i = n / kCols, j = i % 2 ? kCols - 1 - n % kCols : n % kCols;
          values[i][j] += a[k][i] * b[k][j];
        }
      }
    }
  }

  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
    NERV_UNROLL
    for (int n = 0; n < 8 * kCols; n += 2) {
      const int i = n / kCols, j = n % kCols;
      body(row() + down(i), col() + across(j), float2{values[i][j], values[i][j + 1]});
    }
  }
};

// Without kTensorCores the operands are float32. In tf32, wgmma can read only a K-major B.
template <class A, class B, bool kTensorCores = true>
using Accumulator =
    std::conditional_t<!kTensorCores, FmaAccumulator<A, B>,
                       std::conditional_t<kCompiled.has_wgmma && (sizeof(typename A::Value) == 2 || B::kKMajor),
                                          WgmmaAccumulator<A, B>, MmaAccumulator<A, B>>>;

}  // namespace nerv::tiled
