// y += scale * B(A x) for many adapters. One task owns one chunk's columns of one module, so
// no two threads add to the same output.
#pragma once
#include "product.h"
#include "threads.h"

constexpr int RANK_STEP = 32;  // larger ranks go in several passes
constexpr int SHRINK_ROWS = REGISTERS == 32 ? 4 : 2;
constexpr int SHRINK_RANKS = 4;

// low[r][j] = scale * dot(x[r], a[j]).
template <int ROWS, int RANKS, class W>
INLINE void shrink_tile(float* low, const float* x, const W* a, i64 depth, float scale) {
  Floats sums[ROWS][RANKS] = {};
  const auto step = [&](i64 k, auto lanes) __attribute__((always_inline)) {
    Floats weights[RANKS];
    UNROLL for (int j = 0; j < RANKS; j++) weights[j] = load(a + j * depth + k, lanes);
    UNROLL for (int r = 0; r < ROWS; r++) {
      Floats values = load(x + r * depth + k, lanes);
      UNROLL for (int j = 0; j < RANKS; j++) sums[r][j] += values * weights[j];
    }
  };
  i64 k = 0;
  for (; k + LANES <= depth; k += LANES) step(k, std::integral_constant<int, LANES>{});
  if (k < depth) step(k, depth - k);
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int j = 0; j < RANKS; j++) low[r * RANK_STEP + j] = scale * sum(sums[r][j]);
}

template <class W>
void shrink(float* low, const float* x, const W* a, i64 tokens, i64 rank, i64 depth, float scale) {
  for (i64 t = 0; t < tokens; t += SHRINK_ROWS) {
    with_constant<SHRINK_ROWS>(tokens - t, [&](auto rows) {
      float* to = low + t * RANK_STEP;
      i64 j = 0;
      for (; j + SHRINK_RANKS <= rank; j += SHRINK_RANKS)
        shrink_tile<rows, SHRINK_RANKS>(to + j, x + t * depth, a + j * depth, depth, scale);
      for (; j < rank; j++)
        shrink_tile<rows, 1>(to + j, x + t * depth, a + j * depth, depth, scale);
    });
  }
}

template <int ROWS, class W>
void expand(float* y, i64 y_stride, const float* low, const W* b, i64 rank, i64 width) {
  for_each_column_tile(width, [&](i64 column, auto vectors, auto lanes) {
    Floats sums[ROWS][vectors] = {};
    accumulate(sums, low, RANK_STEP, rank, [&](i64 j, int v) {
      return load(b + j * width + column + v * LANES, lanes);
    });
    UNROLL for (int r = 0; r < ROWS; r++) {
      UNROLL for (int v = 0; v < vectors; v++) {
        float* to = y + r * y_stride + column + v * LANES;
        store(to, load(to, lanes) + sums[r][v], lanes);
      }
    }
  });
}

// The tiles read several rows at once, a pattern that the hardware's prefetcher follows badly.
template <class W>
void prefetch(const W* from, i64 count) {
  for (i64 i = 0; i < count; i += 64 / sizeof(W)) __builtin_prefetch(from + i, 0, 2);
}

inline void add_lora(i64 dtype, float* y, const float* x, void* arena, const LoraPlace* places,
                     const float* scales, const LoraChunk* chunks, i64 chunk_count, i64 modules,
                     i64 first_module, i64 in_features, i64 width0, i64 width1, i64 width2) {
  const i64 starts[] = {0, width0, width0 + width1, width0 + width1 + width2};
  const i64 parts = 1 + (width1 > 0) + (width2 > 0), y_stride = starts[3];
  with_dtype(dtype, [&](auto* type) {
    const auto* weights = static_cast<decltype(type)>(arena);
    parallel(chunk_count * parts, [&](i64 task) {
      const LoraChunk chunk = chunks[task / parts];
      const i64 part = task % parts, width = starts[part + 1] - starts[part];
      const i64 entry = chunk.slot * modules + first_module + part;
      const LoraPlace place = places[entry];
      float* out = y + chunk.first_token * y_stride + starts[part];
      float low[CHUNK_TOKENS * RANK_STEP];
      for (i64 done = 0; done < place.rank; done += RANK_STEP) {
        const i64 rank = std::min<i64>(RANK_STEP, place.rank - done);
        const auto* a = weights + place.a + done * in_features;
        const auto* b = weights + place.b + done * width;
        if (chunk.tokens < CHUNK_TOKENS) {
          prefetch(a, rank * in_features);
          prefetch(b, rank * width);
        }
        shrink(low, x + chunk.first_token * in_features, a, chunk.tokens, rank, in_features,
               scales[entry]);
        for (i64 t = 0; t < chunk.tokens; t += PRODUCT_ROWS) {
          with_constant<PRODUCT_ROWS>(chunk.tokens - t, [&](auto rows) {
            expand<rows>(out + t * y_stride, y_stride, low + t * RANK_STEP, b, rank, width);
          });
        }
      }
    });
  });
}
