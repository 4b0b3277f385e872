// A pool of threads that runs jobs one after another, each spread over all the threads. Knows no Python.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace ts {

// Independent chunks of work. Its value is the sum of theirs in index order, whichever thread ran which.
class Job {
 public:
  using Chunk = std::function<double(int64_t index)>;  // must not throw

  Job(int64_t chunks, Chunk run_chunk);

  bool done() const { return done_.load(std::memory_order_acquire); }
  double value() const { return value_; }  // valid once done

 private:
  friend class Workers;

  bool has_unclaimed_chunks() const { return claimed_.load(std::memory_order_relaxed) < turns_; }
  // Runs chunks until none is left to claim. True for the one thread that completes the job.
  bool work();

  const int64_t chunks_;
  const int64_t turns_;  // at least one, so that an empty job also waits for those before it
  Chunk run_chunk_;
  std::vector<double> chunk_values_;
  double value_ = 0;
  std::atomic<int64_t> claimed_{0};
  std::atomic<int64_t> completed_{0};
  std::atomic<bool> done_{false};
};

class Workers {
 public:
  explicit Workers(int threads);
  ~Workers();
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  void submit(std::shared_ptr<Job> job);
  // False if the time ran out first.
  bool wait_for(const Job& job, std::chrono::milliseconds timeout);
  // Finishes the queued jobs and joins the threads. May be called again, and from several threads.
  void close();

 private:
  struct Shared {
    std::mutex mutex;
    std::condition_variable work_ready;
    std::condition_variable job_done;
    std::deque<std::shared_ptr<Job>> queue;  // only the front one runs
    bool closing = false;
    std::mutex join_mutex;
    std::vector<std::thread> threads;
  };

  static void serve(Shared& shared);
  static void wake_for(Shared& shared, const Job& job);

  // Note [Fork]
  // A forked child inherits this object without its threads, and perhaps with a mutex held. Locking,
  // joining or destroying any of `Shared` could hang there, so the child refuses work and leaks it.
  bool inherited() const;
  void refuse_if_inherited() const;

  std::unique_ptr<Shared> shared_;
  const long process_;
};

}  // namespace ts
