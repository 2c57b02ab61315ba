// Temporary: launch variants for one comparison.
#pragma once

#include <cstdlib>

inline int knob(const char* name, int otherwise) {
  const char* const value = getenv(name);
  return value ? atoi(value) : otherwise;
}
