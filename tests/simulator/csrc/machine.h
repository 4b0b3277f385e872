// The whole simulated machine, behind one lock.
#pragma once

#include <mutex>

#include "allocations.h"
#include "timeline.h"

namespace simulator {

// The CUDA runtime's error codes.
enum CudaError : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kMemoryAllocation = 2,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
};

const char* describe(CudaError error);

struct Machine {
  Reports reports;
  Timeline timeline;
  Transfers transfers{reports};
  Memory memory{timeline, transfers, reports};

  // The calling thread or, inside a backward pass, the thread that started the pass.
  HostThread& host();

  const Usage& usage() { return memory.usage(host().clock.time); }

  // Blocks the host until `clock`.
  void synchronize(const Clock& clock);
  bool poll(const Clock& clock);

  // As cudaGetLastError: a failed call leaves its code with the thread until a kernel launch checks for it.
  CudaError fail(CudaError error);
  CudaError take_error();

  void restart();

 private:
  int restarts_ = 0;
};

// Holds the lock. Threads that hold the GIL take it, and so does a tensor's deleter: while it is held, never
// call the dispatcher or Python, nor drop a tensor.
class LockedMachine {
 public:
  LockedMachine();

  Machine* operator->() const { return &machine_; }

 private:
  std::lock_guard<std::mutex> lock_;
  Machine& machine_;
};

// Between these, autograd's device threads act for the calling thread.
void begin_backward();
void end_backward();

}  // namespace simulator
