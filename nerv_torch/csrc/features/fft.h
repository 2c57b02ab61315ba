// Small FFTs that stay in registers. V is a float type, or a SIMD register of them, and A is its element type.
#pragma once

#include "common/scalar.h"

namespace nerv::features {

template <class V>
struct Complex {
  V re, im;

  NERV_HD Complex operator+(const Complex& other) const { return {re + other.re, im + other.im}; }
  NERV_HD Complex operator-(const Complex& other) const { return {re - other.re, im - other.im}; }
  template <class A>
  NERV_HD Complex operator*(const Complex<A>& w) const {
    return {re * w.re - im * w.im, re * w.im + im * w.re};
  }
  NERV_HD Complex conjugate() const { return {re, -im}; }
  NERV_HD Complex times_minus_i() const { return {im, -re}; }
};

// z exp(-2 pi i k / 32), for k from 0 to 15. Unrolling makes k a constant.
template <class A, class V>
NERV_HD Complex<V> rotate(const Complex<V>& z, int k) {
  constexpr double kCos[9] = {1,
                              0.98078528040323044913,
                              0.92387953251128675613,
                              0.83146961230254523708,
                              0.70710678118654752440,
                              0.55557023301960222474,
                              0.38268343236508977173,
                              0.19509032201612826785,
                              0};
  const Complex<V> turned = k < 8 ? z : z.times_minus_i();
  return k % 8 == 0 ? turned : turned * Complex<A>{A(kCos[k % 8]), A(-kCos[8 - k % 8])};
}

// out[k] = sum of in[n * kStride] exp(-2 pi i n k / N), for N up to 32.
template <class A, int N, int kStride = 1, class V>
NERV_HD void fft(const Complex<V>* in, Complex<V>* out) {
  if constexpr (N == 1) {
    *out = *in;
  } else {
    fft<A, N / 2, 2 * kStride>(in, out);
    fft<A, N / 2, 2 * kStride>(in + kStride, out + N / 2);
    NERV_UNROLL
    for (int k = 0; k < N / 2; ++k) {
      const Complex<V> even = out[k], odd = rotate<A>(out[N / 2 + k], k * (32 / N));
      out[k] = even + odd, out[N / 2 + k] = even - odd;
    }
  }
}

// Twice the bins 0 to 16 of 32 real values, of which `pairs[n]` holds number 2 n and 2 n + 1.
template <class A, class V>
NERV_HD void real_fft_32(const Complex<V> (&pairs)[16], Complex<V> (&bins)[17]) {
  Complex<V> z[16];
  fft<A, 16>(pairs, z);
  NERV_UNROLL
  for (int k = 0; k <= 8; ++k) {
    const Complex<V> mirror = z[(16 - k) % 16].conjugate();
    const Complex<V> even = z[k] + mirror, odd = rotate<A>((z[k] - mirror).times_minus_i(), k);
    bins[k] = even + odd, bins[16 - k] = (even - odd).conjugate();
  }
}

}  // namespace nerv::features
