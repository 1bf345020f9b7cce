// y = x W^T + bias, with fp32 activations and weights that are widened in registers.
// Each output is summed in the order of its inputs, whatever the batch and the thread count.
#pragma once
#include "threads.h"
#include "vector.h"

constexpr int PANEL_COLUMNS = 2 * LANES;
constexpr int DEPTH_STEP = 16;
constexpr int TILE_ROWS = REGISTERS / 2 - 2;
constexpr i64 ROW_BLOCK_BYTES = 128 << 10;  // activations that stay in L2 while weights stream by

template <class W>
INLINE void load_panel_row(const W* from, Floats& left, Floats& right) {
  if constexpr (std::is_same_v<W, BFloat16>) {
    // The two halves are interleaved, so that one load, a shift and a mask give both.
    Words pairs = read_as<Words>(from);
    left = (Floats)(pairs << 16);
    right = (Floats)(pairs & 0xffff0000);
  } else {
    left = load(from);
    right = load(from + LANES);
  }
}

// `x` is [depth / DEPTH_STEP, ROWS, DEPTH_STEP]. `ahead` is this tile's share of the next panel.
template <int ROWS, class W>
__attribute__((noinline)) void linear_tile(float* y, i64 y_stride, i64 columns, const float* x,
                                           const W* panel, const float* bias, i64 depth,
                                           const char* ahead, i64 ahead_step) {
  Floats left[ROWS], right[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    left[r] = bias ? load(bias) : Floats{};
    right[r] = bias ? load(bias + LANES) : Floats{};
    prefetch_for_writing(y + r * y_stride, PANEL_COLUMNS);
  }
  for (i64 done = 0; done < depth; done += DEPTH_STEP, x += ROWS * DEPTH_STEP) {
    for (int k = 0; k < DEPTH_STEP; k++) {
      Floats w_left, w_right;
      load_panel_row(panel, w_left, w_right);
      prefetch(ahead);
      panel += PANEL_COLUMNS;
      ahead += ahead_step;
      UNROLL for (int r = 0; r < ROWS; r++) {
        Floats value = splat(x[r * DEPTH_STEP + k]);
        left[r] += value * w_left;
        right[r] += value * w_right;
      }
    }
  }
  float edge[ROWS][PANEL_COLUMNS];
  bool whole = columns >= PANEL_COLUMNS;
  UNROLL for (int r = 0; r < ROWS; r++) {
    float* to = whole ? y + r * y_stride : edge[r];
    store(to, left[r]);
    store(to + LANES, right[r]);
  }
  for (int r = 0; !whole && r < ROWS; r++) std::copy_n(edge[r], columns, y + r * y_stride);
}

// Interleaves a tile's rows: one pointer then serves them all, and they cannot collide in L1.
inline void pack_tile(float* to, const float* x, i64 rows, i64 in_features) {
  for (i64 k = 0; k < in_features; k += DEPTH_STEP)
    for (i64 r = 0; r < rows; r++, to += DEPTH_STEP)
      UNROLL for (int i = 0; i < DEPTH_STEP; i += LANES)
        store(to + i, load(x + r * in_features + k + i, in_features - k - i));
}

inline void linear(i64 dtype, float* y, const float* x, void* weight, const float* bias,
                   i64 tokens, i64 out_features, i64 in_features) {
  if (tokens == 0) return;
  const i64 depth = ceil_div(in_features, DEPTH_STEP) * DEPTH_STEP;
  const i64 tiles = ceil_div(tokens, TILE_ROWS);
  const auto first_row = [=](i64 tile) { return tile * tokens / tiles; };
  float* packed = scratch(tokens * depth);
  parallel(tiles, [&](i64 tile) {
    i64 row = first_row(tile);
    pack_tile(packed + row * depth, x + row * in_features, first_row(tile + 1) - row, in_features);
  });

  const i64 panels = ceil_div(out_features, PANEL_COLUMNS);
  const i64 blocks = ceil_div(tiles, std::max<i64>(4, ROW_BLOCK_BYTES / (TILE_ROWS * depth * 4)));
  with_dtype(dtype, [&](auto* type) {
    const auto* weights = static_cast<decltype(type)>(weight);
    parallel(blocks * panels, [&](i64 task) {
      const i64 block = task / panels, p = task % panels, column = p * PANEL_COLUMNS;
      const i64 first_tile = block * tiles / blocks, last_tile = (block + 1) * tiles / blocks;
      const auto* panel = weights + column * depth;
      const auto* next = weights + (p + 1) % panels * PANEL_COLUMNS * depth;
      const char* ahead = reinterpret_cast<const char*>(next);
      const i64 ahead_step = ceil_div(PANEL_COLUMNS * sizeof *type, last_tile - first_tile);
      for (i64 tile = first_tile; tile < last_tile; tile++, ahead += ahead_step * depth) {
        const i64 row = first_row(tile);
        with_constant<TILE_ROWS>(first_row(tile + 1) - row, [&](auto rows) {
          linear_tile<rows>(y + row * out_features + column, out_features, out_features - column,
                            packed + row * depth, panel, bias ? bias + column : nullptr, depth,
                            ahead, ahead_step);
        });
      }
    });
  });
}
