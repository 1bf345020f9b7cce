// The light work between the matrix products, one token at a time.
#pragma once
#include "threads.h"
#include "vector.h"

inline void add_norm(float* out, float* residual, const float* delta, const float* gain,
                     i64 tokens, i64 width, float eps) {
  for_each_token(tokens, [&](i64 token) {
    const i64 row = token * width;
    Floats squares = {};
    for (i64 i = 0; i < width; i += LANES) {
      Floats values = load(residual + row + i, width - i);
      if (delta) values += load(delta + row + i, width - i);
      store(residual + row + i, values, width - i);
      squares += values * values;
    }
    const float inverse = 1 / std::sqrt(sum(squares) / width + eps);
    for (i64 i = 0; i < width; i++) out[row + i] = residual[row + i] * inverse * gain[i];
  });
}

inline void silu_gate(float* out, const float* gate_up, i64 tokens, i64 width) {
  for_each_token(tokens, [&](i64 token) {
    const float *gates = gate_up + token * 2 * width, *ups = gates + width;
    for (i64 i = 0; i < width; i += LANES) {
      Floats gate = load(gates + i, width - i), up = load(ups + i, width - i);
      store(out + token * width + i, gate / (1.0f + exponential(-gate)) * up, width - i);
    }
  });
}

inline void rotate(float* to, const float* head, const float* angles, i64 half) {
  for (i64 i = 0; i < half; i += LANES) {
    Floats cos = load(angles + i, half - i), sin = load(angles + half + i, half - i);
    Floats low = load(head + i, half - i), high = load(head + half + i, half - i);
    store(to + i, low * cos - high * sin, half - i);
    store(to + half + i, high * cos + low * sin, half - i);
  }
}

inline void rotate_and_store(i64 dtype, float* q, void* keys, void* values, const float* qkv,
                             const float* rotary, const std::int32_t* positions,
                             const std::int32_t* slots, i64 tokens, i64 heads, i64 head_dim,
                             i64 kv_heads) {
  with_dtype(dtype, [&](auto* type) {
    for_each_token(tokens, [&](i64 token) {
      const float* head = qkv + token * (heads + 2 * kv_heads) * head_dim;
      const float* angles = rotary + positions[token] * head_dim;
      for (i64 h = 0; h < heads; h++, head += head_dim)
        rotate(q + (token * heads + h) * head_dim, head, angles, head_dim / 2);
      const i64 block = slots[token] / BLOCK_TOKENS, place = slots[token] % BLOCK_TOKENS;
      float* rotated = scratch(head_dim);
      for (i64 h = 0; h < kv_heads; h++, head += head_dim) {
        const i64 page = (block * kv_heads + h) * head_dim * BLOCK_TOKENS;
        auto* key = static_cast<decltype(type)>(keys) + page + place;
        auto* value = static_cast<decltype(type)>(values) + page + place * head_dim;
        prefetch_for_writing(key, head_dim * BLOCK_TOKENS);
        prefetch_for_writing(value, head_dim);
        rotate(rotated, head, angles, head_dim / 2);
        for (i64 d = 0; d < head_dim; d++) narrow(key + d * BLOCK_TOKENS, rotated[d]);
        for (i64 d = 0; d < head_dim; d++) narrow(value + d, head[kv_heads * head_dim + d]);
      }
    });
  });
}
