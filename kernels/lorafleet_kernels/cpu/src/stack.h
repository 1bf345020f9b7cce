// Whole layers in one call, as `_run_layers` in selftest.py spells out. A call for each operation
// costs a small model a fifth of its step, and each has to win the GIL back from an adapter's load.
#pragma once
#include "attention.h"
#include "pointwise.h"
#include "project.h"

// `delta` is yet to be added to `residual`, on the way in and on the way out.
inline void run_layers(float* residual, float* delta, i64 tokens, const Layer* layers,
                       const LayerStep* steps, i64 count, const Adapters* adapters,
                       const Sequences* sequences, i64 dtype, i64 heads, i64 kv_heads,
                       i64 head_dim, float eps, bool gelu, bool interleaved) {
  const i64 hidden = layers->qkv.weight.in_features, inner = layers->down.weight.in_features;
  const i64 qkv_width = layers->qkv.weight.out_features;
  const auto room = [&](i64 width) { return ceil_div(tokens * width, 16) * 16; };
  const i64 wide_room = room(std::max(qkv_width, 2 * inner));
  const i64 narrow_room = room(std::max({hidden, inner, heads * head_dim}));
  float *wide = scratch<2>(wide_room + narrow_room), *x = wide + wide_room;
  const auto norm_delta = [&](const float* gain) {
    if (gain) add_norm(delta, delta, nullptr, gain, 0, tokens, hidden, eps);
  };
  for (i64 i = 0; i < count; i++) {
    const Layer& layer = layers[i];
    const auto& [keys, values, block_stride, angles, angle_width] = steps[i];
    add_norm(x, residual, delta, layer.attention_gain, 0, tokens, hidden, eps);
    project(wide, x, tokens, &layer.qkv, adapters);
    if (layer.q_gain) {
      norm_heads(wide, layer.q_gain, 0, tokens, qkv_width, 0, heads, head_dim, eps);
      norm_heads(wide, layer.k_gain, 0, tokens, qkv_width, heads, kv_heads, head_dim, eps);
    }
    rotate_and_store(dtype, x, keys, values, block_stride, wide, angles, angle_width, interleaved,
                     sequences, tokens, heads, head_dim, kv_heads);
    attention(dtype, wide, x, keys, values, block_stride, sequences, heads, head_dim, kv_heads,
              layer.scale, layer.cap, layer.window);
    project(delta, wide, tokens, &layer.out, adapters);
    norm_delta(layer.attention_output_gain);
    add_norm(x, residual, delta, layer.mlp_gain, 0, tokens, hidden, eps);
    project(wide, x, tokens, &layer.gate_up, adapters);
    gate(x, wide, tokens, inner, gelu, 1);
    project(delta, x, tokens, &layer.down, adapters);
    norm_delta(layer.mlp_output_gain);
  }
}
