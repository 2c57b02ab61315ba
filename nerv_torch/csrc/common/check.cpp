#include "common/check.h"

#include <cstdio>
#include <stdexcept>

#include "common/tensor.h"

namespace nerv {

Text::Text(const char* words) : text(words) {}

Text::Text(int64_t number) : text(std::to_string(number)) {}

Text::Text(double number) {
  char digits[32];
  snprintf(digits, sizeof digits, "%g", number);
  text = digits;
}

Text::Text(const Tensor& tensor) : text(tensor ? name_of(tensor.dtype()) : "None") {
  if (!tensor) return;
  text += '[';
  for (int axis = 0; axis < tensor.dim(); ++axis) text += (axis ? ", " : "") + std::to_string(tensor.size(axis));
  text += ']';
}

const char*& current_op() {
  thread_local const char* name = "nerv";
  return name;
}

void fail(std::initializer_list<Text> parts) {
  std::string message = std::string(current_op()) + ": ";
  for (const Text& part : parts) message += part.text;
  throw std::runtime_error(message);
}

}  // namespace nerv
