#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <exception>
#include <thread>

namespace ts {

// Runs `function` with the GIL released.
//
// Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack,
// which aborts the process inside nanobind::gil_scoped_release. Here the thread sleeps until the process
// exits instead, as it does in later versions.
template <class Function>
void without_gil(Function function) {
  struct SleepIfUnwound {
    bool unwinding = true;
    ~SleepIfUnwound() {
      while (unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  };

  std::exception_ptr error;
  PyThreadState* const state = PyEval_SaveThread();
  try {
    function();
  } catch (...) {
    error = std::current_exception();
  }
  SleepIfUnwound guard;
  PyEval_RestoreThread(state);
  guard.unwinding = false;
  if (error) std::rethrow_exception(error);
}

}  // namespace ts
