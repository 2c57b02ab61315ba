// Argument errors. Their text is built out of line, which keeps ops small and quick to compile.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <utility>

namespace nerv {

class Tensor;

// One part of a message. A tensor prints as "float32[2, 3]".
struct Text {
  std::string text;
  Text(const char* words);
  Text(const Tensor& tensor);
  Text(double number);
  Text(int64_t number);
  Text(int number) : Text(int64_t{number}) {}
  Text(size_t number) : Text(static_cast<int64_t>(number)) {}
};

// The name of the op that this thread is running.
const char*& current_op();

// Throws "<op>: <parts>", which Python sees as a RuntimeError.
[[noreturn]] void fail(std::initializer_list<Text> parts);

}  // namespace nerv

#define NERV_CHECK(condition, ...) \
  if (__builtin_expect(!(condition), 0)) ::nerv::fail({__VA_ARGS__})
