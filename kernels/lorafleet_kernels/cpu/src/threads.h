// A pool that needs no OpenMP. Each thread takes its own run of tasks in order, so that a task
// can prefetch for the next, and then helps with the others' runs. The caller waits for tasks,
// not for threads: a worker that has lost its core holds up only the task that it has begun.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "tables.h"

class Pool {
 public:
  // Never destroyed: its detached workers outlive static destructors.
  static Pool& instance() {
    static Pool* pool = new Pool;
    return *pool;
  }

  void grow_to(int count) {
    std::lock_guard<std::mutex> one_caller(caller_);
    while (threads_ < count && threads_ < MAX_THREADS)
      std::thread([this, self = threads_++] { work(self); }).detach();
  }

  int threads() const { return threads_; }

  // Called from within a task, it runs them all on that task's thread.
  template <class Task>
  void for_each(i64 count, const Task& task) {
    run(count, &task, [](const void* erased, i64 i) { (*static_cast<const Task*>(erased))(i); });
  }

 private:
  using Call = void (*)(const void* task, i64 index);

  __attribute__((noinline)) void run(i64 count, const void* task, Call call) {
    if (count <= 1 || threads_ == 1 || unfinished_ > 0) {
      for (i64 i = 0; i < count; i++) call(task, i);
      return;
    }
    std::lock_guard<std::mutex> one_caller(caller_);
    task_ = task;
    call_ = call;
    unfinished_ = count;
    for (int i = 0, threads = threads_; i < threads; i++) {
      runs_[i].end = ceil_div((i + 1) * count, threads);
      runs_[i].unclaimed = runs_[i].end - ceil_div(i * count, threads);
    }
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    drain(0);
    for (int spins = 0; unfinished_ > 0; spins++) relax(spins);
  }

  static constexpr int MAX_THREADS = 256;
  // Longer than the gaps within a step, and between two steps.
  static constexpr std::chrono::microseconds SPIN{2000};

  static void relax(int spins) {
    if (spins >= 64) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  // A claim reads the job only after it succeeds, and the job cannot change until it is finished.
  void drain(int self) {
    for (int i = 0, threads = threads_; i < threads; i++) {
      Run& run = runs_[(self + i) % threads];
      i64 done = 0;
      for (i64 left = run.unclaimed; left > 0;) {
        if (!run.unclaimed.compare_exchange_weak(left, left - 1)) continue;
        call_(task_, run.end - left);
        done++;
        left = run.unclaimed;
      }
      if (done) unfinished_ -= done;
    }
  }

  void work(int self) {
    for (;;) {
      drain(self);
      auto deadline = std::chrono::steady_clock::now() + SPIN;
      for (int spins = 0; runs_[self].unclaimed == 0; spins++) {
        relax(spins);
        if (std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock<std::mutex> lock(sleep_);
        sleepers_++;
        if (runs_[self].unclaimed == 0) wake_.wait(lock);
        sleepers_--;
        break;
      }
    }
  }

  std::mutex caller_, sleep_;
  std::condition_variable wake_;
  std::atomic<int> threads_{1}, sleepers_{0};
  const void* task_ = nullptr;
  Call call_ = nullptr;
  struct alignas(64) Run {
    std::atomic<i64> unclaimed{0};
    i64 end = 0;
  } runs_[MAX_THREADS];
  alignas(64) std::atomic<i64> unfinished_{0};
};

template <class Task>
void parallel(i64 count, const Task& task) {
  Pool::instance().for_each(count, task);
}

// For light work on each token: a task takes enough of them to be worth handing over.
template <class Task>
void for_each_token(i64 tokens, const Task& task) {
  constexpr i64 TOKENS_PER_TASK = 4;
  parallel(ceil_div(tokens, TOKENS_PER_TASK), [&](i64 i) {
    for (i64 t = i * TOKENS_PER_TASK; t < tokens && t < (i + 1) * TOKENS_PER_TASK; t++) task(t);
  });
}
