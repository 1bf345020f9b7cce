// The rows of the tables that tables.py builds, and the records that records.py packs.
#pragma once
#include <cstdint>

using i64 = std::int64_t;

constexpr int BLOCK_TOKENS = 16;
constexpr int NO_AFFINE = -1;

struct LoraChunk {
  std::int32_t first_token, tokens, slot;
};

struct LoraPlace {
  i64 a, b, rank, affine;
};

struct AttentionChunk {
  std::int32_t first_token, tokens, first_position, sequence;
};

struct Weight {
  i64 kind;  // a dtype's code, FOUR_BIT, or the address of a `Multiply`
  void* data;
  const float* scales;  // of quantised weights
  union {
    const std::uint8_t* zeros;  // of stored integers
    const float* input_scales;  // of weights that are multiplied in int8
    const float* floats;        // NVFP4's scale for each output, or a table of 16 values
  };
  i64 group_size;
  const float* bias;
  i64 out_features, in_features;
};

struct Projection {
  i64 first_module, widths[3];
};

struct Product {
  Weight weight;
  Projection projection;
};

struct Adapters {
  i64 dtype;
  void* arena;
  const LoraPlace* places;
  const float* scales;
  const LoraChunk* chunks;
  i64 modules, chunk_count;

  i64 entry(i64 chunk, i64 module) const { return chunks[chunk].slot * modules + module; }
};

struct Sequences {
  const AttentionChunk* chunks;
  const std::int32_t *tables, *slots;
  i64 chunk_count, table_stride;
};

struct Layer {
  Product qkv, out, gate_up, down;
  const float *attention_gain, *mlp_gain;
  const float *q_gain, *k_gain, *attention_output_gain, *mlp_output_gain;  // or null
  i64 window;
  float scale, cap;
};

struct LayerStep {
  void *keys, *values;
  i64 block_stride;
  const float* angles;
  i64 angle_width;
};

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
