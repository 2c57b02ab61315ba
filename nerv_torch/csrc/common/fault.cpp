#include "common/fault.h"

#include <atomic>
#include <stdexcept>
#include <string>

#include "common/check.h"
#include "common/device.h"

namespace nerv {
namespace {

#ifdef __CUDACC__

std::atomic<Fault::Record*> allocated{nullptr};

volatile Fault::Record* record_if_any() { return allocated; }

// One for the process, in pinned memory that every GPU can write.
volatile Fault::Record* record() {
  static Fault::Record* const pinned = [] {
    void* memory = nullptr;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // allows the allocation during a graph capture
    cudaThreadExchangeStreamCaptureMode(&mode);
    const cudaError_t status = cudaHostAlloc(&memory, sizeof(Fault::Record), cudaHostAllocPortable);
    cudaThreadExchangeStreamCaptureMode(&mode);
    check_cuda(status);
    return allocated = new (memory) Fault::Record{};
  }();
  return pinned;
}

// Kernels in flight may report the same input again, and must do so before the record is cleared.
void settle() { cudaDeviceSynchronize(); }

#else

// One for each calling thread; its workers reach it through the Fault.
volatile Fault::Record* record() {
  thread_local Fault::Record own{};
  return &own;
}

volatile Fault::Record* record_if_any() { return record(); }

void settle() {}

#endif

}  // namespace

Fault::Fault(const char* what) : record_(record()), op_(current_op()), what_(what) {}

// The pending fault's message, or null. Python calls this directly after a graph replay, which runs no op.
extern "C" __attribute__((visibility("default"))) const char* nerv_take_fault() {
  volatile Fault::Record* fault = record_if_any();
  if (!fault || !fault->pending) return nullptr;
  settle();
  thread_local std::string message;
  message = std::string(fault->op) + ": " + fault->what + " " + std::to_string(fault->value) + " is outside [" +
            std::to_string(fault->low) + ", " + std::to_string(fault->high) + ")";
  fault->pending = 0;
  return message.c_str();
}

void raise_pending_fault() {
  if (const char* message = nerv_take_fault()) throw std::runtime_error(message);
}

}  // namespace nerv
