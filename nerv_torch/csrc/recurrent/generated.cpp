// One pass of a generated cell over a whole sequence. ops/scan/loop.py allocates its tensors and explains the
// arguments.
#include <mutex>
#include <unordered_map>

#include "common/op.h"
#include "recurrent/arguments.h"
#include "recurrent/choice.h"

namespace nerv::recurrent {
namespace {

struct Library {
  const void* passes;  // Kernels<T>[2]
  int element_bytes;
};

std::mutex libraries_lock;
std::unordered_map<int64_t, Library> libraries;

template <class T>
const Kernels<T>& kernels_of(int64_t cell, bool backward) {
  const std::lock_guard lock(libraries_lock);
  const auto found = libraries.find(cell);
  NERV_CHECK(found != libraries.end() && found->second.element_bytes == sizeof(T), "cell ", cell,
             " is not loaded for this device and dtype");
  return static_cast<const Kernels<T>*>(found->second.passes)[backward];
}

// Reads a list of integers from its start.
class Integers {
 public:
  explicit Integers(const std::vector<int64_t>& values) : values_(values) {}
  int64_t next() { return values_.at(taken_++); }

 private:
  const std::vector<int64_t>& values_;
  size_t taken_ = 0;
};

bool is_given(const Tensor& tensor) { return tensor && tensor.numel() > 0; }

// `columns` of a matrix with at least that many rows, from `first` on. An absent or empty one gives a null plane.
template <class T>
Plane<T> plane_of(const Tensor& matrix, int64_t rows, int64_t first, int64_t columns) {
  if (!is_given(matrix)) return {};
  const View<T> m = matrix.view<T>();
  const bool aligned = !kOnGpu || (reinterpret_cast<uintptr_t>(m.data) | m.row_stride * sizeof(T)) % 16 == 0;
  NERV_CHECK(m.rows >= rows && 0 <= first && first + columns <= m.cols && m.col_stride == 1 && aligned &&
                 0 < m.row_stride && m.row_stride < INT32_MAX,
             "expected ", rows, " aligned rows of ", first + columns, " columns, got ", matrix);
  return {m.data + first, static_cast<int>(m.row_stride)};
}

struct Tensors {
  const Tensor& sequence;  // y or dy, which has the dtype of the pass
  const TensorList &weights, &constants, &reads, &initial, &published, &writes, &final, &sums;
};

template <class T>
class Pass {
  using F = Acc<T>;

 public:
  Pass(int64_t cell, bool backward, const Schedule& schedule, const std::vector<int64_t>& wiring,
       const Tensors& tensors)
      : in_(tensors), wiring_(wiring), kernels_(kernels_of<T>(cell, backward)), space_(in_.sequence, schedule) {
    program_.cell = Cell::kGenerated, program_.backward = backward, program_.schedule = schedule;
    const int count = wiring_.next();
    for (int s = 0; s < count; ++s) wire(s);
    if (in_.weights.empty()) return;

    // Each stage multiplies what the one before it published.
    Wiring<T>& last = program_.stages[count - 1];
    history_ = last.writes[0], middle_ = count == 2 ? program_.stages[0].writes[0] : Plane<T>{};
    for (int k = 0; k < kernels_.stages[count - 1].traits.published; ++k)
      last.writes[k] = backward ? program_.entering(last.writes[k]) : program_.leaving(last.writes[k]);
    program_.stages[0].operand = backward ? program_.leaving(history_) : program_.entering(history_);
    program_.stages[1].operand = middle_;
    for (int s = 0; s < count; ++s) {
      NERV_CHECK(program_.stages[s].k() == program_.stages[s].operand.stride, "weight ", s,
                 " does not suit its operand");
    }
  }

  void run(const std::vector<int64_t>& numbers, Path path, bool tf32) {
    const Schedule& schedule = program_.schedule;
    NERV_CHECK(numbers.size() <= kMaxNumbers, "expected at most ", kMaxNumbers, " numbers");
    for (size_t k = 0; k < numbers.size(); ++k) program_.options.number[k] = nerv::bit_cast<double>(numbers[k]);
    const Choice<T> loop(program_, kernels_, 1, path, tf32);
    NERV_CHECK(loop, "the time loop that was asked for cannot run this cell");
    load_constants_and_states();
    loop.prepare(program_, space_, program_.backward ? program_.entering(history_) : program_.leaving(history_),
                 middle_);

    // The first GEMM of a forward step multiplies these states, side by side.
    std::vector<int> operands(wiring_.next());
    for (int& state : operands) state = wiring_.next();
    const int width = program_.stages[program_.backward ? 0 : program_.stage_count() - 1].width();
    const int64_t row_bytes = history_.stride * sizeof(T);
    if (program_.backward) space_.before.fill(program_.final_block(history_), Rule::kZeros);
    for (size_t j = 0; !program_.backward && j < operands.size(); ++j) {
      space_.before.add(Grid::of(program_.initial_block(history_)).columns(j * width, width),
                        Grid::of(in_.initial.at(operands[j])), initial_state_rule(schedule));
    }
    space_.before.run();
    const bool moves_first_rows = schedule.packed() && row_bytes > 0;
    if (moves_first_rows && !program_.backward) copy_first_rows(schedule, history_.data, row_bytes, Toward::kSteps);

    Programs<T> programs({0, schedule.steps});
    programs.add(program_);
    loop.run(programs, in_.sequence);

    if (moves_first_rows && program_.backward) copy_first_rows(schedule, history_.data, row_bytes, Toward::kSpare);
    for (size_t j = 0; program_.backward && j < operands.size(); ++j) {
      if (!is_given(in_.final.at(operands[j]))) continue;
      // The first stage's GEMM, once more, for the step before the first.
      const View<const T>& weight = program_.stages[0].weight;
      gemm(program_.initial_block(history_), weight.block(j * width, 0, width, weight.cols).transposed(),
           View<F>{&program_.state(operands[j], 0, 0), schedule.batch, width, program_.width}, 1, 1, tf32);
    }
    store_states_and_sums();
  }

 private:
  void wire(int s) {
    const StageTraits& traits = kernels_.stages[s].traits;
    const Schedule& schedule = program_.schedule;
    Wiring<T>& io = program_.stages[s];
    io.units = Width{static_cast<int>(wiring_.next())};
    const int width = io.width();
    program_.width = std::max(program_.width, width);
    const auto next_plane = [&](const TensorList& matrices) {
      const Tensor& matrix = matrices.at(wiring_.next());
      return plane_of<T>(matrix, schedule.rows, wiring_.next(), width);
    };
    for (int k = 0; k < traits.reads; ++k) io.reads[k] = next_plane(in_.reads);
    for (int k = 0; k < traits.published; ++k)
      io.writes[k] = plane_of<T>(in_.published.at(s), schedule.rows + schedule.batch, k * width, width);
    for (int k = traits.published; k < traits.writes; ++k) io.writes[k] = next_plane(in_.writes);
    if (traits.accumulators == 0) return;
    const Grid weight = Grid::of(in_.weights.at(s));
    NERV_CHECK(weight.size[1] == traits.accumulators * width, "weight ", s, " does not suit its stage");
    io.weight = space_.input(weight, weight.size[1], weight.size[2]);
  }

  void load_constants_and_states() {
    const int batch = program_.schedule.batch, states = kernels_.stages[0].traits.states;
    const View<F> memory = space_.template allocate<F>(kMaxConstants + int64_t{states} * batch, program_.width);
    program_.constants = memory.data, program_.states = memory.row(kMaxConstants);
    int64_t row = 0;
    for (const Tensor& constant : in_.constants) {
      const int64_t count = wiring_.next();
      NERV_CHECK(row + count <= kMaxConstants, "expected at most ", kMaxConstants, " constants");
      space_.before.add(Grid::of(memory.block(row, 0, count, memory.cols), count), Grid::of(constant, count));
      row += count;
    }
    const Rule rule = program_.backward ? Rule::kState : initial_state_rule(program_.schedule);
    for (int k = 0; k < states; ++k)
      space_.before.add(state_grid(program_, k), k < in_.initial.size() ? Grid::of(in_.initial[k]) : Grid(), rule);
  }

  void store_states_and_sums() {
    const Rule rule = program_.backward ? initial_state_rule(program_.schedule) : Rule::kCopy;
    for (size_t k = 0; k < in_.final.size(); ++k)
      space_.after.add(Grid::of(in_.final[k]), state_grid(program_, k), rule);
    for (const Tensor& sum : in_.sums) {
      const int first = wiring_.next(), count = wiring_.next();
      if (sum) space_.after.add(Grid::of(sum, count), sums_grid(program_, first, count), Rule::kSumOfRows);
    }
    space_.deliver();
  }

  const Tensors& in_;
  Integers wiring_;
  const Kernels<T>& kernels_;
  Workspace<T> space_;
  Program<T> program_ = {};
  Plane<T> history_, middle_;
};

void generated_pass(int64_t cell, const std::vector<int64_t>& settings, const std::vector<int64_t>& wiring,
                    const std::vector<int64_t>& numbers, const OptionalTensor& lengths, const OptionalTensor& reset,
                    const OptionalTensor& starts, const TensorList& weights, const TensorList& constants,
                    const TensorList& reads, const TensorList& initial, const TensorList& published,
                    const TensorList& writes, const TensorList& final, const TensorList& sums) {
  Integers setting(settings);
  const int64_t batch = setting.next();
  const bool reverse = setting.next(), tf32 = setting.next();
  const Path path = static_cast<Path>(setting.next());
  const bool backward = setting.next();
  const Tensors tensors{
      (backward ? reads : writes).at(0), weights, constants, reads, initial, published, writes, final, sums};
  NERV_CHECK(batch > 0 && tensors.sequence.dim() == 2, "expected a matrix for ", batch, " streams, got ",
             tensors.sequence);
  const int64_t rows = tensors.sequence.size(0), steps = starts ? starts.numel() - 1 : rows / batch;
  const Schedule schedule = checked_schedule(steps, batch, rows, reverse, lengths, reset, starts);
  dispatch_floating(tensors.sequence, [&](auto type) {
    using T = typename decltype(type)::type;
    Pass<std::conditional_t<kOnGpu, T, Acc<T>>>(cell, backward, schedule, wiring, tensors).run(numbers, path, tf32);
  });
}
NERV_OP(generated_pass);

}  // namespace

extern "C" __attribute__((visibility("default"))) void nerv_add_cell(int64_t cell, const void* passes,
                                                                     int element_bytes) {
  const std::lock_guard lock(libraries_lock);
  libraries[cell] = {passes, element_bytes};
}

}  // namespace nerv::recurrent
