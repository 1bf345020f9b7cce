// A pool that needs no OpenMP. The caller works too and waits for tasks, not for threads, so a
// worker that has lost its core to the HTTP process holds up only a task that it has begun.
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

  int threads() const { return workers_ + 1; }

  void grow_to(int count) {
    std::lock_guard<std::mutex> one_caller(caller_);
    for (; workers_ + 1 < count; workers_++) std::thread([this] { work(); }).detach();
  }

  template <class Task>
  void run(i64 count, const Task& task) {
    if (count <= 1 || workers_ == 0) {
      for (i64 i = 0; i < count; i++) task(i);
      return;
    }
    std::lock_guard<std::mutex> one_caller(caller_);
    task_ = &task;
    call_ = [](const void* erased, i64 i) { (*static_cast<const Task*>(erased))(i); };
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    drain();
    for (int spins = 0; unfinished_ > 0; spins++) relax(spins);
  }

 private:
  // Longer than the gaps within a step, and between two steps.
  static constexpr std::chrono::microseconds SPIN{2000};

  static void relax(int spins) {
    if (spins >= 64) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  // A claim reads the job only after it succeeds, and the job cannot change until it is finished.
  void drain() {
    for (i64 left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      call_(task_, count_ - left);
      unfinished_--;
      left = unclaimed_;
    }
  }

  void work() {
    for (;;) {
      drain();
      auto deadline = std::chrono::steady_clock::now() + SPIN;
      for (int spins = 0; unclaimed_ == 0; spins++) {
        relax(spins);
        if (std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock<std::mutex> lock(sleep_);
        sleepers_++;
        if (unclaimed_ == 0) wake_.wait(lock);
        sleepers_--;
        break;
      }
    }
  }

  std::mutex caller_, sleep_;
  std::condition_variable wake_;
  std::atomic<int> workers_{0}, sleepers_{0};
  const void* task_ = nullptr;
  void (*call_)(const void*, i64) = nullptr;
  i64 count_ = 0;
  alignas(64) std::atomic<i64> unclaimed_{0};
  alignas(64) std::atomic<i64> unfinished_{0};
};

template <class Task>
void parallel(i64 count, const Task& task) {
  Pool::instance().run(count, task);
}

// For light work on each token: a task takes enough of them to be worth handing over.
template <class Task>
void for_each_token(i64 tokens, const Task& task) {
  constexpr i64 TOKENS_PER_TASK = 8;
  parallel(ceil_div(tokens, TOKENS_PER_TASK), [&](i64 i) {
    for (i64 t = i * TOKENS_PER_TASK; t < tokens && t < (i + 1) * TOKENS_PER_TASK; t++) task(t);
  });
}
