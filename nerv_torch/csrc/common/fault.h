// Errors that only a running kernel can see: a bad label, index or offset.
//
// The kernel skips the access, writes NaN and leaves a record in host memory. On the CPU the op raises it as it
// returns. On the GPU the next op to start after the write raises it, so nothing waits and the context stays usable.
#pragma once

#include "common/scalar.h"

namespace nerv {

class Fault {
 public:
  struct Record {
    const char *op, *what;
    int64_t value, low, high;
    int pending;
  };

  // Made on the host. `what` is a literal that names the values, such as "label".
  explicit Fault(const char* what);

  // "<op>: <what> <value> is outside [<low>, <high>)"
  NERV_HD void report(int64_t value, int64_t low, int64_t high) const {
    record_->op = op_;
    record_->what = what_;
    record_->value = value;
    record_->low = low;
    record_->high = high;
#ifdef __CUDA_ARCH__
    __threadfence_system();
#endif
    record_->pending = 1;
  }

  // Whether 0 <= value < count; reports it if not.
  NERV_HD bool within(int64_t value, int64_t count) const {
    const bool good = static_cast<uint64_t>(value) < static_cast<uint64_t>(count);
    if (!good) report(value, 0, count);
    return good;
  }

 private:
  volatile Record* record_;
  const char *op_, *what_;
};

void raise_pending_fault();

}  // namespace nerv
