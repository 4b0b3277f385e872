#include "host/workers.h"

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

#include "host/system.h"

namespace ts {

Job::Job(int64_t chunks, Chunk run_chunk)
    : chunks_(chunks),
      turns_(std::max<int64_t>(chunks, 1)),
      run_chunk_(std::move(run_chunk)),
      chunk_values_(chunks) {}

bool Job::work() {
  int64_t taken = 0;
  for (int64_t index; (index = claimed_.fetch_add(1, std::memory_order_relaxed)) < turns_; ++taken) {
    if (index < chunks_) chunk_values_[index] = run_chunk_(index);
  }
  if (taken == 0 || completed_.fetch_add(taken, std::memory_order_acq_rel) + taken < turns_) return false;
  const double sum = std::accumulate(chunk_values_.begin(), chunk_values_.end(), 0.0);
  value_ = std::isnan(sum) ? std::numeric_limits<double>::quiet_NaN() : sum;
  return true;
}

Workers::Workers(int threads) : shared_(std::make_unique<Shared>()), process_(process_id()) {
  if (threads < 1) throw std::invalid_argument("A pool needs at least one thread.");
  try {
    for (int i = 0; i < threads; ++i) {
      name_thread(shared_->threads.emplace_back(serve, std::ref(*shared_)), "trainstream");
    }
  } catch (const std::exception& error) {
    close();
    throw std::runtime_error("Could not start " + std::to_string(threads) + " update threads (" +
                             error.what() + "). Lower `threads`, or raise the limit on processes.");
  }
}

Workers::~Workers() {
  close();
  if (inherited()) static_cast<void>(shared_.release());  // Note [Fork]
}

void Workers::submit(std::shared_ptr<Job> job) {
  refuse_if_inherited();
  std::unique_lock lock(shared_->mutex);
  if (shared_->closing) throw std::runtime_error("This pool is closed. Create a new one for more work.");
  const bool idle = shared_->queue.empty();
  shared_->queue.push_back(job);
  lock.unlock();
  if (idle) wake_for(*shared_, *job);
}

bool Workers::wait_for(const Job& job, std::chrono::milliseconds timeout) {
  if (job.done()) return true;
  refuse_if_inherited();
  std::unique_lock lock(shared_->mutex);
  return shared_->job_done.wait_for(lock, timeout, [&] { return job.done(); });
}

void Workers::close() {
  if (inherited()) return;
  {
    std::lock_guard lock(shared_->mutex);
    shared_->closing = true;
  }
  shared_->work_ready.notify_all();
  std::lock_guard lock(shared_->join_mutex);
  for (std::thread& thread : shared_->threads) thread.join();
  shared_->threads.clear();
}

void Workers::serve(Shared& shared) {
  // A thread inherits its creator's mode, and torch.set_flush_denormal there must not change a result.
  std::fesetenv(FE_DFL_ENV);
  std::unique_lock lock(shared.mutex);
  while (true) {
    shared.work_ready.wait(lock, [&] {
      return shared.queue.empty() ? shared.closing : shared.queue.front()->has_unclaimed_chunks();
    });
    if (shared.queue.empty()) break;
    const std::shared_ptr<Job> job = shared.queue.front();
    lock.unlock();
    const bool completed = job->work();
    lock.lock();
    if (!completed) continue;
    job->done_.store(true, std::memory_order_release);
    shared.queue.pop_front();
    shared.job_done.notify_all();
    // This thread takes the next job's first chunk itself.
    if (!shared.queue.empty() && shared.queue.front()->turns_ > 1) shared.work_ready.notify_all();
  }
  // The others may have gone back to sleep while the last job ran.
  shared.work_ready.notify_all();
}

void Workers::wake_for(Shared& shared, const Job& job) {
  if (job.turns_ == 1) {
    shared.work_ready.notify_one();
  } else {
    shared.work_ready.notify_all();
  }
}

bool Workers::inherited() const { return process_id() != process_; }

void Workers::refuse_if_inherited() const {
  if (inherited()) {
    throw std::runtime_error(
        "This pool's threads stayed in the parent when the process forked. Create the optimizer in the "
        "process that trains, or start that process with 'spawn'.");
  }
}

}  // namespace ts
