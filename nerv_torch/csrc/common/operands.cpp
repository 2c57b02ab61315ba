#include "common/operands.h"

#include <algorithm>

namespace nerv {
namespace {

// The bytes that a tensor may touch: `count` stretches of `length`, `pitch` apart.
struct Footprint {
  intptr_t begin;
  int64_t length, pitch = 0, count = 1;

  explicit Footprint(const Tensor& tensor) : begin(reinterpret_cast<intptr_t>(tensor.address())), length(1) {
    int outer = -1;
    for (int axis = 0; axis < tensor.dim(); ++axis) {
      length += (tensor.size(axis) - 1) * tensor.stride(axis);
      if (tensor.size(axis) > 1 && (outer < 0 || tensor.stride(axis) > tensor.stride(outer))) outer = axis;
    }
    if (outer >= 0) pitch = tensor.stride(outer), count = tensor.size(outer), length -= (count - 1) * pitch;
    length *= tensor.element_size(), pitch *= tensor.element_size();
  }

  intptr_t end() const { return begin + (count - 1) * pitch + length; }

  // Whether all of `other` lies in the gaps between the stretches, as two column ranges of one matrix do.
  bool interleaves(const Footprint& other) const {
    if (pitch == 0) return false;
    const int64_t phase = ((other.begin - begin) % pitch + pitch) % pitch;
    const int64_t reach = other.pitch % pitch == 0 ? other.length : other.end() - other.begin;
    return phase >= length && phase + reach <= pitch;
  }
};

bool same_elements(const Tensor& a, const Tensor& b) {
  if (a.address() != b.address() || a.dtype() != b.dtype() || !a.same_shape(b)) return false;
  for (int axis = 0; axis < a.dim(); ++axis) {
    if (a.size(axis) > 1 && a.stride(axis) != b.stride(axis)) return false;
  }
  return true;
}

// Elements are distinct if each axis steps over all that the axes of smaller stride span.
bool overlaps_itself(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.dim(); ++axis) {
    int64_t spanned = 0;
    for (int inner = 0; inner < tensor.dim(); ++inner) {
      if (inner != axis && tensor.stride(inner) <= tensor.stride(axis)) {
        spanned += (tensor.size(inner) - 1) * tensor.stride(inner);
      }
    }
    if (tensor.size(axis) > 1 && tensor.stride(axis) <= spanned) return true;
  }
  return false;
}

void check_overlap(const Tensor& out, std::initializer_list<const Tensor*> others, bool may_be_same) {
  if (out.numel() == 0) return;
  NERV_CHECK(!overlaps_itself(out), "elements of the output ", out, " share memory");
  const Footprint written(out);
  for (const Tensor* other : others) {
    if (other->numel() == 0 || (may_be_same && same_elements(out, *other))) continue;
    const Footprint used(*other);
    NERV_CHECK(used.end() <= written.begin || written.end() <= used.begin || written.interleaves(used) ||
                   used.interleaves(written),
               "the output ", out, " overlaps the argument ", *other, "; pass a copy");
  }
}

Cells cells(const char* name, const Tensor& tensor, int64_t row_stride, int64_t col_stride) {
  NERV_CHECK(!tensor || tensor.dtype() != Dtype::kOther, name, " has ", name_of(tensor.dtype()));
  return {tensor.address(), row_stride, col_stride, tensor.dtype()};
}

}  // namespace

bool is_floating(const Tensor& tensor) { return tensor.dtype() <= Dtype::kBFloat16; }

Shape matrix_shape(const char* name, const Tensor& tensor) {
  NERV_CHECK(tensor.dim() == 2, name, " must be a matrix, got ", tensor);
  return {tensor.size(0), tensor.size(1)};
}

void check_shape(const char* name, const Tensor& tensor, Shape shape) {
  NERV_CHECK(!tensor || tensor.has_shape({shape.rows, shape.cols}), name, " must have the shape [", shape.rows, ", ",
             shape.cols, "], got ", tensor);
}

int64_t vector_stride(const char* name, const Tensor& tensor, int64_t count) {
  if (!tensor) return 0;
  if (tensor.has_shape({count}) || tensor.has_shape({count, 1})) return tensor.stride(0);
  NERV_CHECK(tensor.has_shape({1, count}), name, " must be a vector of ", count, " elements, got ", tensor);
  return tensor.stride(1);
}

void check_apart(const Tensor& out, std::initializer_list<const Tensor*> others) { check_overlap(out, others, false); }

void check_same_or_apart(const Tensor& out, std::initializer_list<const Tensor*> others) {
  check_overlap(out, others, true);
}

PackedRows::PackedRows(const Tensor& matrix) : matrix_(matrix) {
  if (matrix.size(1) <= 1 || matrix.stride(1) == 1) return;
  copy_ = matrix.new_empty({matrix.size(0), matrix.size(1)}, matrix.dtype());
  NERV_CHECK(aoti_torch_copy_(copy_.handle(), matrix.handle(), 0) == 0, "torch could not copy ", matrix);
}

Cells matrix_cells(const char* name, const Tensor& tensor, Shape shape) {
  check_shape(name, tensor, shape);
  return tensor ? cells(name, tensor, tensor.stride(0), tensor.stride(1)) : Cells{};
}

Cells result_cells(const char* name, const Tensor& tensor, Shape shape, const Tensor& x) {
  NERV_CHECK(tensor.dtype() == x.dtype() || (tensor.dtype() == Dtype::kFloat32 && x.element_size() == 2), name,
             " must have the dtype of ", x, ", got ", tensor);
  return matrix_cells(name, tensor, shape);
}

Cells column_cells(const char* name, const Tensor& vector, int64_t count) {
  return cells(name, vector, vector_stride(name, vector, count), 0);
}

Cells index_cells(const char* name, const Tensor& vector, int64_t count) {
  NERV_CHECK(vector.dtype() != Dtype::kBool, name, " must hold numbers, got ", vector);
  return column_cells(name, vector, count);
}

Cells mask_cells(const Tensor& mask, int64_t rows) {
  NERV_CHECK(!mask || mask.dtype() == Dtype::kBool, "mask must be bool, got ", mask);
  return column_cells("mask", mask, rows);
}

Cells position_cells(const char* name, const Tensor& vector, Shape shape) {
  const int bits = vector.element_size() == 8 ? 53 : vector.element_size() < 4 ? 0 : is_floating(vector) ? 24 : 31;
  NERV_CHECK(!vector || shape.cols <= int64_t{1} << bits, name, " cannot number ", shape.cols, " columns, being ",
             vector);
  return index_cells(name, vector, shape.rows);
}

}  // namespace nerv
