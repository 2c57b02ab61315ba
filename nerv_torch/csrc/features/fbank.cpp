// Kaldi's log mel filter banks, from the samples to the logarithm without leaving a tile of frames (frame_tile.h).
//
// The FFT has N = 32 M points, and takes two passes. A frame's cells are a matrix of 34 rows by M, and sample n starts
// in cell n. The first pass is a real FFT of 32 points down each column, and leaves the real part of its bin k in row k
// and the imaginary part in row 17 + k. The second is a complex FFT along each of those 17 rows. Element j of row k is
// then bin k + 32 j, or the mirror image of one below N / 2. Its power replaces its real part, and the filters' sums
// go where the imaginary parts were.
#include "common/logarithm.h"
#include "common/operands.h"
#include "features/fft.h"
#include "features/frame_tile.h"

#ifdef __CUDACC__
#define NERV_DEVICE __device__ __forceinline__
#else
#define NERV_DEVICE inline
#endif

namespace nerv {
namespace features {
namespace {

constexpr double kPi = 3.14159265358979323846;
constexpr int kRows = 17, kRadix = 16;
constexpr int kLongestWindow = 4096;

template <class A>
struct alignas(2 * sizeof(A)) FftBin {
  int cell;  // where its power is in a column, already times the cell step
  A rise;    // its weight in the filter that rises over it. The filter that falls has the rest
};

// What a call's frames have in common. Filter j rises from FFT bin `edges[j]`, peaks at the next edge, and then falls.
template <class A>
struct Tables {
  Pack<A, 32>* window;             // [M], by column
  Pack<Complex<A>, 16>* twiddles;  // [M]: exp(-2 pi i column k / N) for k from 1 to 16
  FftBin<A>* bins;                 // [N / 2]
  int* edges;                      // [filters + 2]
};

struct Framing {
  int64_t samples, frames;  // of each row of the audio
  int window, hop;
  Cells lengths;

  // The frames of row b, or -1 if its length is bad.
  NERV_HD int64_t count(int64_t b) const {
    const int64_t length = lengths ? lengths.index(b) : samples;
    return length < 0 || length > samples ? -1 : length < window ? 0 : (length - window) / hop + 1;
  }
};

NERV_HD double mel(double hertz) { return 1127 * log1p(hertz / 700); }

// Fills the tables, in float64, and counts each row's frames. Made anew in each call, they need no cache that a CUDA
// graph or another stream could trip over.
template <class A>
struct Prepare {
  Tables<A> tables;
  Framing framing;
  View<int64_t> counts;
  Fault fault;
  int m, filters, cell_step;
  int spacing;  // of the bins that Kaldi's FFT has, if ours is longer
  double hertz_per_bin, low_mel, mel_step;

  // Filter j peaks at position j + 1.
  NERV_HD double position(int k) const { return (mel(k * hertz_per_bin) - low_mel) / mel_step; }
  NERV_HD int edges_before(int k) const {
    return k < 0 ? 0 : k >= 16 * m ? filters + 2 : int(clamp(::ceil(position(k)), 0.0, filters + 2.0));
  }

  NERV_HD int cell_of(int k) const {
    const int own = k % 32 < kRows ? k : 32 * m - k;
    int j = own / 32, column = 0;
    for (int size = m; size > kRadix; size /= 2, j /= 2) column += j % 2 * (size / 2);
    return own % 32 * m + column + j;
  }

  NERV_HD void fill_window(int n) const {
    const double povey = n < framing.window ? ::pow(0.5 - 0.5 * ::cos(2 * kPi * n / (framing.window - 1)), 0.85) : 0;
    tables.window[n % m].at[n / m] = A(povey * 32768 / 2);  // to 16-bit values; real_fft_32 doubles
  }

  NERV_HD void fill_twiddle(int i) const {
    const double angle = -2 * kPi * (i / 16) * (i % 16 + 1) / (32 * m);
    tables.twiddles[i / 16].at[i % 16] = {A(::cos(angle)), A(::sin(angle))};
  }

  NERV_HD void fill_bin(int k) const {  // up to the Nyquist bin, which only ends the last filters
    const int last = edges_before(k * spacing);
    for (int j = edges_before((k - 1) * spacing); j < last; ++j) tables.edges[j] = k;
    if (k * spacing < 16 * m) tables.bins[k] = {cell_of(k * spacing) * cell_step, A(position(k * spacing) - last + 1)};
  }

  int64_t items() const { return 64 * m + 1 + counts.rows; }

  NERV_HD void operator()(int64_t tile, void*) const {
    block_for(kTileItems, [&](int item) {
      const int64_t i = tile * kTileItems + item, b = i - 64 * m - 1;
      if (i < 32 * m) {
        fill_window(i);
      } else if (i < 48 * m) {
        fill_twiddle(i - 32 * m);
      } else if (b < 0) {
        if ((i - 48 * m) * spacing <= 16 * m) fill_bin(i - 48 * m);
      } else if (b < counts.rows) {
        const bool good = !framing.lengths || fault.within(framing.lengths.index(b), framing.samples + 1);
        counts(b, 0) = good ? framing.count(b) : 0;
      }
    });
  }
};

// kM is M where the window has 25 M samples and a tile has all its frames, as at 8 and 16 kHz. It is 0 elsewhere.
template <class A, int kM>
struct Fbank {
  using Tile = FrameTile<A, kM ? 32 : 0>;
  using V = typename Tile::Cell;
  static constexpr int kPoints = kM ? kM : kRadix, kWindow = 25 * kM;

  // A frame's first sample in `audio`; or -1, and what its row of the result is filled with.
  struct Frame {
    int64_t start;
    A fill;
  };

  Tables<A> tables;
  Framing framing;
  Divisor frames_per_row;
  View<const A> audio;
  Cells out;
  int64_t total;
  int given_m, filters, tile_frames;
  A floor;

  static size_t bytes(int m, int frames) {
    return Tile::kMostFrames * sizeof(Frame) + 2 * kRows * m * Tile::pitch_for(frames) * sizeof(A);
  }

  NERV_HD int m() const { return kM ? kM : given_m; }
  NERV_HD int window() const { return kM ? kWindow : framing.window; }

  NERV_HD Frame find(int64_t number) const {
    if (number >= total) return {-1, 0};
    const auto [b, t] = frames_per_row.divide(number);
    const int64_t length = framing.lengths ? framing.lengths.index(b) : framing.samples;
    if (length < 0 || length > framing.samples) return {-1, not_a_number<A>()};
    return {t * framing.hop + window() <= length ? b * audio.row_stride + t * framing.hop : -1, 0};
  }

  // Removes the mean, and applies the pre-emphasis. Sample 0 has no predecessor, but the window is 0 there.
  NERV_DEVICE void load(const Tile& tile, int frame, const A* __restrict__ x) const {
    A* __restrict__ const cells = tile.data + frame;
    Tile::template with_mean<kWindow>(x, framing.window, [&](int n, A sample, A before, A mean) {
      cells[n * tile.pitch()] = (sample - mean) - A(0.97) * (before - mean);
    });
  }

  NERV_DEVICE void transform_column(int column, V* cells, int row_step) const {
    const Pack<A, 32> weights = tables.window[column];
    const auto sample = [&](int row) {
      return (kM ? row < 25 : row * m() + column < window()) ? cells[row * row_step] * weights.at[row] : V{};
    };
    Complex<V> pairs[16], bins[kRows];
    NERV_UNROLL
    for (int n = 0; n < 16; ++n) pairs[n] = {sample(2 * n), sample(2 * n + 1)};
    real_fft_32<A>(pairs, bins);
    const Pack<Complex<A>, 16> twiddles = tables.twiddles[column];
    NERV_UNROLL
    for (int k = 0; k < kRows; ++k) {
      const Complex<V> z = k ? bins[k] * twiddles.at[k ? k - 1 : 0] : bins[0];
      cells[k * row_step] = z.re, cells[(kRows + k) * row_step] = z.im;
    }
  }

  // Radix-2 steps, which turn each row's FFT into FFTs of kRadix adjacent cells.
  NERV_DEVICE void split_rows(const Tile& tile) const {
    for (int half = m() / 2; half >= kRadix; half /= 2) {
      tile.each_item(kRows * m() / 2, [&](int pair, V* column) {
        const int j = pair & (half - 1), other = half * tile.cell_step();
        V *re = column + (2 * pair - j) * tile.cell_step(), *im = re + kRows * m() * tile.cell_step();
        const Complex<V> a{*re, *im}, b{re[other], im[other]};
        const Complex<V> sum = a + b, difference = (a - b) * tables.twiddles[j * (m() / half)].at[15];
        *re = sum.re, *im = sum.im, re[other] = difference.re, im[other] = difference.im;
      });
    }
  }

  NERV_DEVICE void powers(V* re, int step) const {
    const V* const im = re + kRows * m() * step;
    Complex<V> values[kPoints], bins[kPoints];
    NERV_UNROLL
    for (int j = 0; j < kPoints; ++j) values[j] = {re[j * step], im[j * step]};
    fft<A, kPoints>(values, bins);
    NERV_UNROLL
    for (int j = 0; j < kPoints; ++j) re[j * step] = bins[j].re * bins[j].re + bins[j].im * bins[j].im;
  }

  // Each FFT bin between two edges is read once, for the filter that rises there and for the one that falls.
  NERV_DEVICE void sum_between_edges(int edge, const V* column, V& rising, V& falling) const {
    V up{}, down{};
    const int end = tables.edges[edge + 1];
    NERV_ROLLED
    for (int k = tables.edges[edge]; k < end; ++k) {
      const FftBin<A> bin = tables.bins[k];
      const V power = column[bin.cell];
      up += bin.rise * power, down += (1 - bin.rise) * power;
    }
    rising = up, falling = down;
  }

  NERV_DEVICE A logarithm(A energy) const {
    energy = energy < floor ? floor : energy;
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<A, float>) return __logf(energy);
#endif
    return log(energy);
  }

  template <class Value>
  NERV_DEVICE void store(int64_t row, int first, int count, const Value& value) const {
    const auto as = [&](auto* data) {
      auto* const to = data + row * out.row_stride + first;
      Tile::along(count, [&](int j) { to[j] = value(j); });
    };
    if (out.dtype == dtype_of<A>()) return as(static_cast<A*>(out.data));
    out.dtype == Dtype::kFloat16 ? as(static_cast<Half*>(out.data)) : as(static_cast<BFloat16*>(out.data));
  }

  NERV_DEVICE void operator()(int64_t number, void* scratch) const {
    Frame* const frames = static_cast<Frame*>(scratch);
    const Tile tile{reinterpret_cast<A*>(frames + Tile::kMostFrames), tile_frames};
    const int64_t first_row = number * tile.frames();
    const int step = tile.cell_step();
    if (tile.any_frame([&](int f) { return (frames[f] = find(first_row + f)).start >= 0; })) {
      tile.template each_frame<1>([&](int f) {
        if (frames[f].start >= 0) load(tile, f, audio.data + frames[f].start);
      });
      tile.each_item(m(), [&](int column, V* cells) { transform_column(column, cells + column * step, m() * step); });
      if constexpr (kM == 0) split_rows(tile);
      tile.each_item(kRows * m() / kPoints, [&](int part, V* cells) { powers(cells + part * kPoints * step, step); });
    }
    const int at_once = 8 * m(), rising = kRows * m(), falling = rising + at_once + 1;
    for (int first = 0; first < filters; first += at_once) {
      const int count = filters - first < at_once ? filters - first : at_once;
      tile.each_item(count + 1, [&](int j, V* cells) {
        sum_between_edges(first + j, cells, cells[(rising + j) * step], cells[(falling + j) * step]);
      });
      tile.template each_frame<Tile::kLanes>([&](int f) {
        if (first_row + f >= total) return;
        const Frame frame = frames[f];
        const A *up = tile.data + rising * tile.pitch() + f, *down = tile.data + (falling + 1) * tile.pitch() + f;
        store(first_row + f, first, count, [&](int j) {
          const A feature = logarithm(up[j * tile.pitch()] + down[j * tile.pitch()]);
          return frame.start >= 0 ? feature : frame.fill;
        });
      });
    }
  }
};

#ifdef __CUDACC__

template <class Op>
__global__ void __launch_bounds__(loops::kBlock, sizeof(Op::floor) == 4 ? 3 : 1) fbank_kernel(const Op op) {
  extern __shared__ __align__(16) unsigned char shared[];
  op(int64_t{blockIdx.x}, shared);
}

// As many as leave room for three blocks on the largest SMs, and for one on any.
template <class A>
int frames_of_a_tile(int m) {
  const size_t room = std::min(76 << 10, loops::most_shared_bytes());
  int frames = 32;
  while (frames > 1 && Fbank<A, 0>::bytes(m, frames) > room) frames /= 2;
  return frames;
}

template <class Op>
void run(const Op& op) {
  const size_t bytes = op.bytes(op.m(), op.tile_frames);
  loops::launch(fbank_kernel<Op>, ceil_div(op.total, op.tile_frames), loops::kBlock, bytes, op);
}

#else

template <class A>
int frames_of_a_tile(int) {
  return FrameTile<A, 0>::kMostFrames;
}

template <class Op>
void run(const Op& shared_op) {
  constexpr int64_t kTilesWorthAThread = 16;
  const int64_t tiles = ceil_div(shared_op.total, shared_op.tile_frames);
  parallel_for(tiles, kTilesWorthAThread, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    struct alignas(64) Line {
      char bytes[64];
    };
    const Op op = shared_op;
    std::vector<Line> scratch(ceil_div(op.bytes(op.m(), op.tile_frames), sizeof(Line)));
    for (int64_t tile = begin; tile < end; ++tile) op(tile, scratch.data());
  });
}

#endif

struct Filters {
  int count;
  double sample_rate, low, high, floor;
};

template <class A, int kM>
void compute(const Tensor& audio, const Framing& framing, const Filters& filters, int kaldi_points, Cells out,
             View<int64_t> counts) {
  using Op = Fbank<A, kM>;
  const int m = kM ? kM : std::max(kaldi_points / 32, kRadix), frames = frames_of_a_tile<A>(m);
  const int64_t bytes = 96 * m * sizeof(A) + (filters.count + 2) * sizeof(int);
  const Tensor memory = audio.new_empty({bytes}, Dtype::kUInt8);
  Tables<A> tables;
  tables.window = static_cast<Pack<A, 32>*>(memory.address());
  tables.twiddles = reinterpret_cast<Pack<Complex<A>, 16>*>(tables.window + m);
  tables.bins = reinterpret_cast<FftBin<A>*>(tables.twiddles + m);
  tables.edges = reinterpret_cast<int*>(tables.bins + 16 * m);

  const double low = mel(filters.low), step = (mel(filters.high) - low) / (filters.count + 1);
  const int cell_step = typename Op::Tile{nullptr, frames}.cell_step(), spacing = 32 * m / kaldi_points;
  const Prepare<A> prepare{
      tables, framing, counts, Fault("length"), m, filters.count, cell_step, spacing, filters.sample_rate / (32 * m),
      low,    step};
  for_tiles(prepare, ceil_div(prepare.items(), +kTileItems));

  const PackedRows samples(audio);
  run(Op{tables, framing, Divisor(framing.frames), samples.view<A>(), out, audio.size(0) * framing.frames, m,
         filters.count, frames, A(filters.floor)});
}

}  // namespace
}  // namespace features

// `audio` is [B, samples], and `out` has a row for each frame of each. An energy below `floor` counts as that.
void fbank(const Tensor& audio, const OptionalTensor& lengths, double sample_rate, int64_t window, int64_t hop,
           double low_freq, double high_freq, double floor, const Tensor& out, const OptionalTensor& counts) {
  using namespace features;
  const auto [rows, samples] = matrix_shape("audio", audio);
  const int64_t filters = matrix_shape("out", out).cols;
  NERV_CHECK(2 <= window && window <= kLongestWindow && 0 < hop && hop <= window, "a frame must have 2 to ",
             kLongestWindow, " samples and reach the next, not ", window, " in every ", hop);
  NERV_CHECK(0 < filters && filters <= kLongestWindow, "there cannot be ", filters, " filters");
  NERV_CHECK(0 <= low_freq && low_freq < high_freq && high_freq <= sample_rate / 2, "the filters cannot span ",
             low_freq, " to ", high_freq, " Hz at a sample rate of ", sample_rate);
  const int64_t frames = samples < window ? 0 : (samples - window) / hop + 1;
  const Framing framing{samples, frames, int(window), int(hop), index_cells("lengths", lengths, rows)};
  const Cells cells = matrix_cells("out", out, {rows * frames, filters});
  const bool takes_dtype = out.dtype() == audio.dtype() || (is_floating(out) && out.element_size() == 2);
  NERV_CHECK(takes_dtype && (out.stride(1) == 1 || out.numel() <= out.size(0)), "cannot write rows into ", out);
  check_apart(out, {&audio, &lengths, &counts});
  const View<int64_t> found{counts.data<int64_t>(), counts ? rows : 0, 1, vector_stride("counts", counts, rows)};
  const Filters bank{int(filters), sample_rate, low_freq, high_freq, floor};
  const int points = 1 << bits_for(window);
  dispatch<float, double>(audio, [&](auto type) {
    using A = typename decltype(type)::type;
    if constexpr (std::is_same_v<A, float>) {
      if (frames_of_a_tile<A>(points / 32) == FrameTile<A, 0>::kMostFrames) {
        if (window == 400) return compute<A, 16>(audio, framing, bank, points, cells, found);
        if (window == 200) return compute<A, 8>(audio, framing, bank, points, cells, found);
      }
    }
    compute<A, 0>(audio, framing, bank, points, cells, found);
  });
}

NERV_OP(fbank);

}  // namespace nerv
