// The stages of the stock cells: RNN, LSTM with and without a projection, and two kinds of GRU.
#pragma once

#include "recurrent/stage.h"

namespace nerv::recurrent {

constexpr int kStockStates = 2, kStockSums = 7, kPeepholeSum = 4;

// Reads x. Writes next, y, and the output to save.
struct RnnForward : Stage<1, 1, 3, 1> {
  static constexpr bool kEmits = true;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    u.emit(u.out[2] = options.candidate(u.gate_input(0)));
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
  static constexpr uint32_t kOwnStates = kProjected ? 0b10 : 0b11;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    const F i = options.gate(u.gate_input(0) + u.peep(0, u.c())), f = options.gate(u.gate_input(1) + u.peep(1, u.c()));
    const F g = options.candidate(u.gate_input(2));
    const F c = clamp(f * u.c() + i * g, -options.cell_clip, options.cell_clip);
    const F o = options.gate(u.gate_input(3) + u.peep(2, c)), h = o * options.cell(c);
    u.out[2] = i, u.out[3] = f, u.out[4] = g, u.out[5] = o, u.out[6] = u.c();
    u.advance(u.c(), c);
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
  static constexpr uint32_t kOwnStates = kProjected ? 0b10 : 0b11;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    const F *peephole = u.fixed.peephole, *saved = u.in + !kProjected;
    const F i = saved[0], f = saved[1], g = saved[2], o = saved[3], c_before = saved[4];
    const F unclipped = f * c_before + i * g, c = clamp(unclipped, -options.cell_clip, options.cell_clip);
    const F squashed = options.cell(c);

    const F dh = kProjected ? u.when_live(u.accumulator[0]) : u.receive();
    const F d_o = dh * squashed * options.gate.slope(o);
    const F d_clipped = u.take(u.c()) + dh * o * options.cell.slope(squashed) + d_o * peephole[2];
    const F dc = std::fabs(unclipped) > options.cell_clip ? F(0) : d_clipped;
    const F d_i = dc * g * options.gate.slope(i), d_f = dc * c_before * options.gate.slope(f);
    const F d_g = dc * i * options.candidate.slope(g);
    u.c() += dc * f + d_i * peephole[0] + d_f * peephole[1];

    u.sum[0] += u.out[0] = d_i, u.sum[1] += u.out[1] = d_f, u.sum[2] += u.out[2] = d_g, u.sum[3] += u.out[3] = d_o;
    F* d_peephole = u.sum + kPeepholeSum;
    d_peephole[0] += d_i * c_before, d_peephole[1] += d_f * c_before, d_peephole[2] += d_o * c;
  }
};

// Writes next and y.
struct ProjectionForward : Stage<1, 0, 2, 1> {
  static constexpr bool kEmits = true;
  static constexpr uint32_t kOwnStates = 0b01;

  template <class O, class F>
  static NERV_HD void run(const O&, Unit<F>& u) {
    u.emit(u.accumulator[0]);
  }
};

// Reads dy. Writes the whole gradient of the projected output.
struct ProjectionBackward : Stage<1, 1, 1, 1> {
  static constexpr bool kWide = true, kReceives = true;
  static constexpr uint32_t kOwnStates = 0b01;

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
    const F r = options.gate(u.gate_input(0)), z = options.gate(u.gate_input(1));
    const F recurrent = u.accumulator[2] + u.fixed.state_bias;
    const F k = options.candidate(u.in[2] + u.fixed.input_bias + r * recurrent);
    u.out[2] = r, u.out[3] = z, u.out[4] = k, u.out[5] = recurrent;
    u.emit(Blend<O, F>{options, z, k, u.h()}.value());
  }
};

// Reads dy, r, z, k, k's recurrent term and h'. Writes the gradients of the recurrent terms, then of k's input term.
struct GruBackward : Stage<1, 6, 4, 3, 4> {
  static constexpr bool kWide = true, kOddK = true, kReceives = true;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    const F r = u.in[1], recurrent = u.in[4], dh = u.receive();
    const Blend<O, F> blend{options, u.in[2], u.in[3], u.in[5]};
    const F d_k = dh * blend.slope_k();
    u.h() += dh * blend.keep();
    u.sum[0] += u.out[0] = d_k * recurrent * options.gate.slope(r);
    u.sum[1] += u.out[1] = dh * blend.slope_z();
    u.sum[3] += u.out[2] = d_k * r, u.sum[2] += u.out[3] = d_k;
  }
};

// The reset gate acts before the GEMM, so the gates are a stage of their own; z waits in the unused cell.
// Reads x for r, z. Writes r * h', r and z.
struct GruGatesForward : Stage<2, 2, 3, 1> {
  static constexpr uint32_t kOwnStates = 0;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    u.out[1] = options.gate(u.gate_input(0));
    u.out[2] = u.c() = options.gate(u.gate_input(1));
    u.out[0] = u.when_live(u.out[1] * u.h());
  }
};

// Reads x for k. Writes next, y and k.
struct GruCandidateForward : Stage<1, 1, 3, 1> {
  static constexpr bool kEmits = true;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    u.out[2] = options.candidate(u.in[0] + u.fixed.bias[2] + u.accumulator[0]);
    u.emit(Blend<O, F>{options, u.c(), u.out[2], u.h()}.value());
  }
};

// Reads dy, z, k and h'. Writes the gradients of z's and k's inputs.
struct GruCandidateBackward : Stage<1, 4, 2, 2, 3> {
  static constexpr bool kReceives = true;
  static constexpr uint32_t kOwnSums = 0b110;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    const F dh = u.receive();
    const Blend<O, F> blend{options, u.in[1], u.in[2], u.in[3]};
    u.h() += dh * blend.keep();
    u.sum[1] += u.out[0] = dh * blend.slope_z();
    u.sum[2] += u.out[1] = dh * blend.slope_k();
  }
};

// The GEMM gives the gradient of r * h'. Reads r and h'. Writes the gradient of r's input.
struct GruGatesBackward : Stage<1, 2, 1, 1, 1> {
  static constexpr uint32_t kOwnStates = 0;

  template <class O, class F>
  static NERV_HD void run(const O& options, Unit<F>& u) {
    const F d_product = u.when_live(u.accumulator[0]);
    u.h() += d_product * u.in[0];
    u.sum[0] += u.out[0] = d_product * u.in[1] * options.gate.slope(u.in[0]);
  }
};

// In the order of ops/recurrent_pass.py.
enum class Cell { kRnn, kLstm, kLstmProjected, kGru, kGruResetBefore, kGenerated };

// Calls `body(Stages<...>{})` with the stages of one step of a stock cell, in the order in which they run.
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
