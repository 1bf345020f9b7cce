// The rows of the tables that tables.py builds.
#pragma once
#include <cstdint>

using i64 = std::int64_t;

constexpr int CHUNK_TOKENS = 16;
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

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
