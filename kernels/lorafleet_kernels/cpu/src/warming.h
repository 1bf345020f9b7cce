// Memory that a later kernel will read, fetched into the caches while this one is busy with
// arithmetic. A decode step reads each adapter for one token, and would otherwise wait for it.
#pragma once
#include "vector.h"

class Warming {
 public:
  static constexpr i64 LINE = 64;
  static constexpr i64 MOST_LINES = (8 << 20) / LINE;  // more might leave L3 before it is read

  struct Range {
    const char* end;
    i64 lines, lines_so_far;  // the latter with its own
  };

  // One task's share.
  struct Cursor {
    const Range* range = nullptr;
    const char* at = nullptr;
    i64 left = 0, pace = 0;

    INLINE void advance() {
      for (i64 count = std::min(left, pace); count > 0; count--, left--, at += LINE) {
        if (at >= range->end) range++, at = range->end - range->lines * LINE;
        prefetch(at);
      }
    }
  };

  template <class T>
  void add(const T* start, i64 count) {
    if (const i64 lines = std::min(count * i64(sizeof(T)) / LINE, MOST_LINES - lines_)) {
      lines_ += lines;
      ranges_.push_back({reinterpret_cast<const char*>(start) + lines * LINE, lines, lines_});
    }
  }

  // For one of `tasks`, which will advance `steps` times.
  Cursor share(i64 task, i64 tasks, i64 steps) const {
    const i64 first = task * lines_ / tasks, count = (task + 1) * lines_ / tasks - first;
    if (count == 0) return {};
    const Range& range = *std::partition_point(
        ranges_.begin(), ranges_.end(), [&](const Range& r) { return r.lines_so_far <= first; });
    return {&range, range.end - (range.lines_so_far - first) * LINE, count, ceil_div(count, steps)};
  }

 private:
  std::vector<Range> ranges_;
  i64 lines_ = 0;
};
