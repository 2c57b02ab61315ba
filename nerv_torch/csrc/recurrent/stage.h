// What a time loop and a cell agree on.
//
// A step is one or two stages. A stage is the epilogue of a GEMM of recurrent weights with a vector that an earlier
// stage published. Its `run` has the maths for one unit of one stream, and the time loop supplies that GEMM's
// accumulators, the stage's reads and the unit's state. cells.h has the stock cells, and ops/scan generates others.
#pragma once

#include "common/scalar.h"

namespace nerv::recurrent {

// One of sigmoid, tanh, relu and identity. It is chosen by selects and not by branches, so the gates of a cell overlap
// on the GPU and vectorise on the CPU, and every choice shares one compiled kernel.
template <class F, bool kQuick>
struct Activation {
  F rate;   // 1 for sigmoid, 2 for tanh, 0 for the piecewise linear two
  F floor;  // 0 for relu, minus infinity for identity

  NERV_HD F operator()(F x) const {
    const F smooth = curve(x), linear = x < floor ? floor : x;
    return rate > 0 ? smooth : linear;
  }

  NERV_HD F curve(F x) const {
#ifdef __CUDA_ARCH__
    if constexpr (kQuick) {  // one instruction, whose error is below the rounding of a tensor core's operands
      const F half = rate / 2;
      asm("tanh.approx.f32 %0, %1;" : "=f"(x) : "f"(half * x));
      return half * x + (1 - half);
    }
#endif
    const Decay<F> e = decay(rate * std::fabs(x));
    const F sigmoid_top = x < 0 ? e.left : F(1), tanh_top = std::copysign(e.gone, x);
    return divide(rate > 1 ? tanh_top : sigmoid_top, 1 + e.left);
  }

  // The derivative, from the output y.
  NERV_HD F slope(F y) const {
    const F smooth = (1 - y) * (y + (rate - 1)), linear = y <= floor ? F(0) : F(1);
    return rate > 0 ? smooth : linear;
  }
};

// The most that a stage may have of each. ops/scan/stages.py has the same limits.
constexpr int kMaxAccumulators = 8, kMaxReads = 16, kMaxWrites = 16, kMaxStates = 12, kMaxSums = 32, kMaxConstants = 32,
              kMaxTotals = 32, kMaxNumbers = 16;

template <class F, bool kQuick = false>
struct Options {
  Activation<F, kQuick> gate, candidate, cell;
  F cell_clip;
  F keep_base, keep_sign;  // a GRU with update gate u keeps the share keep_base + keep_sign * u of its state
  F number[kMaxNumbers];   // those of a generated cell's formulas, which can change without a new build

  static NERV_HD F tanh(F x) { return Activation<F, kQuick>{2}.curve(x); }
};

struct Flags {
  bool live;  // the step lies within its stream's length, and the unit is not padding; otherwise its reads are zero
  bool cut;   // another sequence starts with the step after it
};

// The rows of a stock cell's table of constants.
constexpr int kInputBias = 0, kStateBias = 4, kPeephole = 8, kStockConstants = 11;

// A unit's small parameters. What a stage does not use is compiled away.
template <class F>
struct Constants {
  F bias[4];                 // the sum of each gate's two
  F input_bias, state_bias;  // of gate 2, which a GRU keeps apart
  F peephole[3];
  F row[kMaxConstants];  // the table as it is, for generated cells

  // `read(k)` gives row k of the table of constants.
  template <int kRows, class Read>
  static NERV_HD Constants from(Read read) {
    const auto both = [&](int g) { return read(kInputBias + g) + read(kStateBias + g); };
    Constants all{{both(0), both(1), both(2), both(3)},
                  read(kInputBias + 2),
                  read(kStateBias + 2),
                  {read(kPeephole), read(kPeephole + 1), read(kPeephole + 2)}};
    NERV_UNROLL
    for (int k = 0; k < kRows; ++k) all.row[k] = read(k);
    return all;
  }
};

template <class F>
struct Unit {
  Flags flags;
  Constants<F> fixed;
  F accumulator[kMaxAccumulators], in[kMaxReads];
  F state[kMaxStates];  // carried from stage to stage and from step to step, or the gradients of that
  F sum[kMaxSums];      // gradients of the constants, added up over the steps
  F out[kMaxWrites];
  F term[kMaxTotals], total[kMaxTotals];  // see Stage::kRounds

  // A stock cell's states: its output and its cell.
  NERV_HD F& h() { return state[0]; }
  NERV_HD F& c() { return state[1]; }

  NERV_HD F when_live(F value) const { return flags.live ? value : F(0); }

  NERV_HD F gate_input(int g) const { return in[g] + fixed.bias[g] + accumulator[g]; }

  // A layer without peepholes has zeros there, which must not turn an infinite cell into NaN.
  NERV_HD F peep(int k, F cell) const { return fixed.peephole[k] * (fixed.peephole[k] == 0 ? F(0) : cell); }

  NERV_HD void advance(F& carried, F value) const {
    const F held = flags.live ? value : carried;
    carried = flags.cut ? F(0) : held;
  }

  // Ends a forward step. Writes 0 and 1 are the next step's recurrent input and this step's output.
  NERV_HD void emit(F value) {
    advance(h(), value);
    out[0] = h(), out[1] = when_live(value);
  }

  // Takes the gradient that later steps left in `carried`. A step that is not live leaves it there.
  NERV_HD F take(F& carried) const {
    const F arrived = flags.cut ? F(0) : carried;
    carried = flags.live ? F(0) : arrived;
    return when_live(arrived);
  }

  // Starts a backward step: the whole gradient of its output. Read 0 is the part from the layer above.
  NERV_HD F receive() {
    h() += accumulator[0];
    return take(h()) + in[0];
  }
};

// A stage's sizes: accumulators for each unit, reads, writes, how many leading writes other units consume, and sums.
template <int Accumulators, int Reads, int Writes, int Published, int Sums = 0>
struct Stage {
  static constexpr int kAccumulators = Accumulators, kReads = Reads, kWrites = Writes, kPublished = Published,
                       kSums = Sums;
  static constexpr int kStates = 2, kConstants = 0;  // of the whole step; the latter counts `Constants::row`
  static constexpr bool kWide = false;               // its GEMM reads the gradients of several gates, so K is large
  static constexpr bool kOddK = false;               // a wide stage's K may be an odd number of gates
  static constexpr bool kEmits = false;              // what it publishes belongs to the next step
  static constexpr bool kReceives = false;           // its GEMM reads the gradients that the step before published

  // Two stages may differ in width, so each state and sum belongs to the units of one of them. These have a bit for
  // each.
  static constexpr uint32_t kOwnStates = 0b11, kOwnSums = (uint64_t{1} << Sums) - 1;

  // Sums over a stream's units, as in layer norm, come in kRounds rounds of kTerms. The loop calls `run` on a copy of
  // the unit for each round, and adds that round's `term`s up into its `total`s. A last call then has all totals. The
  // compiler drops whatever a call does not need.
  static constexpr int kRounds = 0, kTerms = 0;
};

// What the host must know of a stage.
struct StageTraits {
  int accumulators, reads, writes, published, states, sums, rounds, terms;
  bool wide, emits, receives;
};

template <class S>
constexpr StageTraits kTraitsOf{
    S::kAccumulators, S::kReads, S::kWrites, S::kPublished, S::kStates,  S::kOwnSums ? S::kSums : 0,
    S::kRounds,       S::kTerms, S::kWide,   S::kEmits,     S::kReceives};

// Lets a function for both sides call a lambda that exists on only one.
#ifdef __CUDACC__
#define NERV_HOST_OR_DEVICE_BODY _Pragma("nv_exec_check_disable")
#else
#define NERV_HOST_OR_DEVICE_BODY
#endif

// Calls `body` with each of 0 to kCount - 1, as a constant.
NERV_HOST_OR_DEVICE_BODY
template <int kCount, int kIndex = 0, class Body>
NERV_HD void each_constant(Body&& body) {
  if constexpr (kIndex < kCount) body(std::integral_constant<int, kIndex>{}), each_constant<kCount, kIndex + 1>(body);
}

template <class... Each>
struct Stages {
  static constexpr int kCount = sizeof...(Each);
};

// Calls `body(S{}, index)` for each stage.
NERV_HOST_OR_DEVICE_BODY
template <class... S, class Body>
NERV_HD void each_stage(Stages<S...>, Body&& body) {
  int index = 0;
  (body(S{}, index++), ...);
}

}  // namespace nerv::recurrent
