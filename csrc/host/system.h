// The calls that differ between operating systems.
#pragma once

#ifdef _WIN32
#include <process.h>
#else
#include <pthread.h>
#include <unistd.h>
#endif

#include <thread>

namespace ts {

inline long process_id() {
#ifdef _WIN32
  return _getpid();
#else
  return getpid();
#endif
}

// The name shows in top and in profilers.
inline void name_thread([[maybe_unused]] std::thread& thread, [[maybe_unused]] const char* name) {
#ifdef __linux__
  pthread_setname_np(thread.native_handle(), name);
#endif
}

}  // namespace ts
