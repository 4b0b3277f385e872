#include "machine.h"

#include <c10/util/ThreadLocalDebugInfo.h>
#include <pthread.h>

#include <atomic>

namespace simulator {
namespace {

std::mutex mutex;

// A DataLoader forks its workers, which must not inherit the lock from a thread that they do not have.
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

Machine& the_machine() {
  static Machine& machine = *new Machine;  // Never destroyed: tensors outlive static destructors.
  return machine;
}

// Autograd copies the caller's thread-local debug info to the threads that run its graph.
struct BackwardCaller : c10::DebugInfoBase {
  explicit BackwardCaller(std::shared_ptr<HostThread> thread) : thread(std::move(thread)) {}

  std::shared_ptr<HostThread> thread;
};

const std::shared_ptr<HostThread>& acting_thread() {
  if (auto* caller = c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::TEST_INFO)) {
    return static_cast<BackwardCaller*>(caller)->thread;
  }
  static std::atomic<int> threads_seen = 0;
  thread_local const auto self = std::make_shared<HostThread>(HostThread{.id = threads_seen++});
  return self;
}

thread_local struct {
  CudaError error = kSuccess;
  int restarts = 0;  // so that a restart clears the error on every thread
} last_failure;

}  // namespace

const char* describe(CudaError error) {
  switch (error) {
    case kSuccess:
      return "no error";
    case kInvalidValue:
      return "invalid argument";
    case kMemoryAllocation:
      return "out of memory";
    case kAlreadyRegistered:
      return "part or all of the requested memory range is already mapped";
    case kNotRegistered:
      return "pointer does not correspond to a registered memory region";
  }
  return "unrecognized error code";
}

LockedMachine::LockedMachine() : lock_(mutex), machine_(the_machine()) {}

HostThread& Machine::host() {
  HostThread& thread = *acting_thread();
  thread.clock.time = std::max(thread.clock.time, timeline.origin());
  return thread;
}

void Machine::synchronize(const Clock& clock) {
  ++host().syncs;
  timeline.order_after(host(), clock);
  transfers.land_known_to(clock);
}

bool Machine::poll(const Clock& clock) {
  if (!timeline.poll(host(), clock)) return false;
  timeline.order_after(host(), clock);
  transfers.land_known_to(clock);
  return true;
}

CudaError Machine::fail(CudaError error) {
  last_failure = {error, restarts_};
  return error;
}

CudaError Machine::take_error() {
  const CudaError error = last_failure.restarts == restarts_ ? last_failure.error : kSuccess;
  last_failure.error = kSuccess;
  return error;
}

void Machine::restart() {
  synchronize(timeline.all_streams());
  timeline.restart(host());
  memory.restart();
  reports.drain();
  ++restarts_;
}

void begin_backward() {
  c10::ThreadLocalDebugInfo::_push(c10::DebugInfoKind::TEST_INFO,
                                   std::make_shared<BackwardCaller>(acting_thread()));
}

void end_backward() { c10::ThreadLocalDebugInfo::_pop(c10::DebugInfoKind::TEST_INFO); }

}  // namespace simulator
