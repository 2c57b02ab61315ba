// The maths of the recurrent cells, for one unit of one stream at one time step.
//
// A step is one or two stages. A stage is the epilogue of a GEMM of recurrent weights with a vector that an earlier
// stage published. The time loops supply that GEMM's accumulators, the stage's reads and the unit's state.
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

template <class F, bool kQuick = false>
struct Options {
  Activation<F, kQuick> gate, candidate, cell;
  F cell_clip;
  F keep_base, keep_sign;  // a GRU with update gate u keeps the share keep_base + keep_sign * u of its state
};

struct Flags {
  bool live;  // the step lies within its stream's length, and the unit is not padding; otherwise its reads are zero
  bool cut;   // another sequence starts with the step after it
};

constexpr int kStates = 2, kMaxSums = 7, kMaxReads = 6, kMaxWrites = 7;
constexpr int kInputBias = 0, kStateBias = 4, kPeephole = 8, kConstants = 11;  // rows of the table of constants
constexpr int kPeepholeSum = 4;

// A unit's small parameters. What a stage does not use is compiled away.
template <class F>
struct Constants {
  F bias[4];                 // the sum of each gate's two
  F input_bias, state_bias;  // of gate 2, which a GRU keeps apart
  F peephole[3];

  // `read(k)` gives row k of the table of constants.
  template <class Read>
  static NERV_HD Constants from(Read read) {
    const auto both = [&](int g) { return read(kInputBias + g) + read(kStateBias + g); };
    return {{both(0), both(1), both(2), both(3)},
            read(kInputBias + 2),
            read(kStateBias + 2),
            {read(kPeephole), read(kPeephole + 1), read(kPeephole + 2)}};
  }
};

template <class F>
struct Unit {
  Flags flags;
  Constants<F> fixed;
  F accumulator[4], in[kMaxReads];
  F h, c;           // carried from step to step: the output and the cell, or their gradients
  F sum[kMaxSums];  // gradients of biases and peepholes, added up over the steps
  F out[kMaxWrites];

  NERV_HD F when_live(F value) const { return flags.live ? value : F(0); }

  NERV_HD F total(int g) const { return in[g] + fixed.bias[g] + accumulator[g]; }

  // A layer without peepholes has zeros there, which must not turn an infinite cell into NaN.
  NERV_HD F peep(int k, F cell) const { return fixed.peephole[k] * (fixed.peephole[k] == 0 ? F(0) : cell); }

  NERV_HD void advance(F& state, F value) const {
    const F held = flags.live ? value : state;
    state = flags.cut ? F(0) : held;
  }

  // Ends a forward step. Writes 0 and 1 are the next step's recurrent input and this step's output.
  NERV_HD void emit(F value) {
    advance(h, value);
    out[0] = h, out[1] = when_live(value);
  }

  // Takes the gradient that later steps left in `state`. A step that is not live leaves it there.
  NERV_HD F take(F& state) const {
    const F arrived = flags.cut ? F(0) : state;
    state = flags.live ? F(0) : arrived;
    return when_live(arrived);
  }

  // Starts a backward step: the whole gradient of its output. Read 0 is the part from the layer above.
  NERV_HD F receive() {
    h += accumulator[0];
    return take(h) + in[0];
  }
};

// A stage's sizes: accumulators for each unit, reads, writes, how many leading writes other units consume, and sums.
template <int Accumulators, int Reads, int Writes, int Published, int Sums = 0>
struct Stage {
  static constexpr int kAccumulators = Accumulators, kReads = Reads, kWrites = Writes, kPublished = Published,
                       kSums = Sums;
  static constexpr bool kWide = false;      // its GEMM reads the gradients of several gates, so K is large
  static constexpr bool kEmits = false;     // it calls `emit`, so write 0 belongs to the next step
  static constexpr bool kReceives = false;  // it calls `receive`, so its GEMM reads what the step before published
};

// Reads x. Writes next, y, and the output to save.
struct RnnForward : Stage<1, 1, 3, 1> {
  static constexpr bool kEmits = true;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    u.emit(u.out[2] = options.candidate(u.total(0)));
  }
};

// Reads dy and the saved output. Writes the gradient of the activation's input.
struct RnnBackward : Stage<1, 2, 1, 1, 1> {
  static constexpr bool kReceives = true;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    u.sum[0] += u.out[0] = u.receive() * options.candidate.slope(u.in[1]);
  }
};

// Reads x for i, f, g, o. Writes next and y (or, before a projection, its input and nothing), i, f, g, o and c'.
template <bool kProjected>
struct LstmForward : Stage<4, 4, 7, 1> {
  static constexpr bool kEmits = !kProjected;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    const F i = options.gate(u.total(0) + u.peep(0, u.c)), f = options.gate(u.total(1) + u.peep(1, u.c));
    const F g = options.candidate(u.total(2));
    const F c = clamp(f * u.c + i * g, -options.cell_clip, options.cell_clip);
    const F o = options.gate(u.total(3) + u.peep(2, c)), h = o * options.cell(c);
    u.out[2] = i, u.out[3] = f, u.out[4] = g, u.out[5] = o, u.out[6] = u.c;
    u.advance(u.c, c);
    if constexpr (kProjected) {
      u.out[0] = u.out[1] = u.when_live(h);
    } else {
      u.emit(h);
    }
  }
};

// Reads dy (unless a projection took it), i, f, g, o and c'. Writes the gradients of the four gates' inputs.
template <bool kProjected>
struct LstmBackward : Stage<1, kProjected ? 5 : 6, 4, 4, 7> {
  static constexpr bool kWide = !kProjected, kReceives = !kProjected;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    const F *peephole = u.fixed.peephole, *saved = u.in + !kProjected;
    const F i = saved[0], f = saved[1], g = saved[2], o = saved[3], c_before = saved[4];
    const F unclipped = f * c_before + i * g, c = clamp(unclipped, -options.cell_clip, options.cell_clip);
    const F squashed = options.cell(c);

    const F dh = kProjected ? u.when_live(u.accumulator[0]) : u.receive();
    const F d_o = dh * squashed * options.gate.slope(o);
    const F d_clipped = u.take(u.c) + dh * o * options.cell.slope(squashed) + d_o * peephole[2];
    const F dc = std::fabs(unclipped) > options.cell_clip ? F(0) : d_clipped;
    const F d_i = dc * g * options.gate.slope(i), d_f = dc * c_before * options.gate.slope(f);
    const F d_g = dc * i * options.candidate.slope(g);
    u.c += dc * f + d_i * peephole[0] + d_f * peephole[1];

    u.sum[0] += u.out[0] = d_i, u.sum[1] += u.out[1] = d_f, u.sum[2] += u.out[2] = d_g, u.sum[3] += u.out[3] = d_o;
    F* d_peephole = u.sum + kPeepholeSum;
    d_peephole[0] += d_i * c_before, d_peephole[1] += d_f * c_before, d_peephole[2] += d_o * c;
  }
};

// Writes next and y.
struct ProjectionForward : Stage<1, 0, 2, 1> {
  static constexpr bool kEmits = true;

  template <class O, class F>
  static NERV_HD void run(const O&, Unit<F>& u) {
    u.emit(u.accumulator[0]);
  }
};

// Reads dy. Writes the whole gradient of the projected output.
struct ProjectionBackward : Stage<1, 1, 1, 1> {
  static constexpr bool kWide = true, kReceives = true;

  template <class O, class F>
  static NERV_HD void run(const O&, Unit<F>& u) {
    u.out[0] = u.receive();
  }
};

// How both GRUs mix the old state with the candidate k under the update gate z.
template <class O, class F>
struct Blend {
  const O& options;
  F z, k, before;

  NERV_HD F keep() const { return options.keep_base + options.keep_sign * z; }
  NERV_HD F value() const { return keep() * before + (1 - keep()) * k; }
  NERV_HD F slope_z() const { return options.keep_sign * (before - k) * options.gate.slope(z); }
  NERV_HD F slope_k() const { return (1 - keep()) * options.candidate.slope(k); }
};

// The reset gate acts after the GEMM. Reads x for r, z, k. Writes next, y, r, z, k and k's recurrent term.
struct GruForward : Stage<3, 3, 6, 1> {
  static constexpr bool kEmits = true;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    const F r = options.gate(u.total(0)), z = options.gate(u.total(1));
    const F recurrent = u.accumulator[2] + u.fixed.state_bias;
    const F k = options.candidate(u.in[2] + u.fixed.input_bias + r * recurrent);
    u.out[2] = r, u.out[3] = z, u.out[4] = k, u.out[5] = recurrent;
    u.emit(Blend<O, F>{options, z, k, u.h}.value());
  }
};

// Reads dy, r, z, k, k's recurrent term and h'. Writes the gradients of the recurrent terms, then of the input terms.
struct GruBackward : Stage<1, 6, 6, 3, 6> {
  static constexpr bool kWide = true, kReceives = true;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    const F r = u.in[1], recurrent = u.in[4], dh = u.receive();
    const Blend<O, F> blend{options, u.in[2], u.in[3], u.in[5]};
    const F d_k = dh * blend.slope_k();
    u.h += dh * blend.keep();
    u.out[0] = u.out[3] = d_k * recurrent * options.gate.slope(r);
    u.out[1] = u.out[4] = dh * blend.slope_z();
    u.out[2] = d_k * r, u.out[5] = d_k;
    NERV_UNROLL
    for (int g = 0; g < 3; ++g) u.sum[g] += u.out[3 + g], u.sum[3 + g] += u.out[g];
  }
};

// The reset gate acts before the GEMM, so the gates are a stage of their own; z waits in the unused cell.
// Reads x for r, z. Writes r * h', r and z.
struct GruGatesForward : Stage<2, 2, 3, 1> {
  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    u.out[1] = options.gate(u.total(0));
    u.out[2] = u.c = options.gate(u.total(1));
    u.out[0] = u.when_live(u.out[1] * u.h);
  }
};

// Reads x for k. Writes next, y and k.
struct GruCandidateForward : Stage<1, 1, 3, 1> {
  static constexpr bool kEmits = true;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    u.out[2] = options.candidate(u.in[0] + u.fixed.bias[2] + u.accumulator[0]);
    u.emit(Blend<O, F>{options, u.c, u.out[2], u.h}.value());
  }
};

// Reads dy, z, k and h'. Writes the gradients of z's and k's inputs.
struct GruCandidateBackward : Stage<1, 4, 2, 2, 3> {
  static constexpr bool kReceives = true;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    const F dh = u.receive();
    const Blend<O, F> blend{options, u.in[1], u.in[2], u.in[3]};
    u.h += dh * blend.keep();
    u.sum[1] += u.out[0] = dh * blend.slope_z();
    u.sum[2] += u.out[1] = dh * blend.slope_k();
  }
};

// The GEMM gives the gradient of r * h'. Reads r and h'. Writes the gradient of r's input.
struct GruGatesBackward : Stage<1, 2, 1, 1, 1> {
  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    const F d_product = u.when_live(u.accumulator[0]);
    u.h += d_product * u.in[0];
    u.sum[0] += u.out[0] = d_product * u.in[1] * options.gate.slope(u.in[0]);
  }
};

// In the order of ops/recurrent_pass.py.
enum class Cell { kRnn, kLstm, kLstmProjected, kGru, kGruResetBefore };

// Lets a function for both sides call a lambda that exists on only one.
#ifdef __CUDACC__
#define NERV_HOST_OR_DEVICE_BODY _Pragma("nv_exec_check_disable")
#else
#define NERV_HOST_OR_DEVICE_BODY
#endif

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

// Calls `body(Stages<...>{})` with the stages of one step, in the order in which they run.
NERV_HOST_OR_DEVICE_BODY
template <class Body>
NERV_HD auto with_stages(Cell cell, bool backward, Body&& body) {
  switch (cell) {
    case Cell::kRnn:
      return backward ? body(Stages<RnnBackward>{}) : body(Stages<RnnForward>{});
    case Cell::kLstm:
      return backward ? body(Stages<LstmBackward<false>>{}) : body(Stages<LstmForward<false>>{});
    case Cell::kLstmProjected:
      return backward ? body(Stages<ProjectionBackward, LstmBackward<true>>{})
                      : body(Stages<LstmForward<true>, ProjectionForward>{});
    case Cell::kGru:
      return backward ? body(Stages<GruBackward>{}) : body(Stages<GruForward>{});
    default:
      return backward ? body(Stages<GruCandidateBackward, GruGatesBackward>{})
                      : body(Stages<GruGatesForward, GruCandidateForward>{});
  }
}

}  // namespace nerv::recurrent
