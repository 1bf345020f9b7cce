// y = x W^T + bias, with fp32 activations and weights that are widened in registers.
// Each output is summed in the order of its inputs, whatever the batch and the thread count.
#pragma once
#include "panels.h"
#include "threads.h"

constexpr int TILE_ROWS = REGISTERS / 2 - 2;
constexpr i64 ROW_BLOCK_BYTES = 128 << 10;  // activations that stay in L2 while weights stream by

// `x` is [depth / DEPTH_STEP, ROWS, DEPTH_STEP]. `ahead` is this tile's share of the next panel.
template <int ROWS, class Panel>
__attribute__((noinline)) void linear_tile(float* y, i64 y_stride, i64 columns, const float* x,
                                           const Panel& start, const float* bias, i64 depth,
                                           const char* ahead, i64 ahead_step) {
  Panel panel = start;
  Floats left[ROWS], right[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    left[r] = bias ? load(bias) : Floats{};
    right[r] = bias ? load(bias + LANES) : Floats{};
    prefetch_for_writing(y + r * y_stride, PANEL_COLUMNS);
  }
  for (i64 done = 0; done < depth; done += DEPTH_STEP, x += ROWS * DEPTH_STEP) {
    panel.step([&](int k, Floats w_left, Floats w_right) ALWAYS {
      prefetch(ahead);
      ahead += ahead_step;
      UNROLL for (int r = 0; r < ROWS; r++) {
        Floats value = splat(x[r * DEPTH_STEP + k]);
        left[r] += value * w_left;
        right[r] += value * w_right;
      }
    });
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

// `panel_at(column, depth)` gives the reader of a panel.
template <class PanelAt>
void multiply(float* y, const float* x, const PanelAt& panel_at, const float* bias, i64 tokens,
              i64 out_features, i64 in_features) {
  using Panel = decltype(panel_at(0, 0));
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
  constexpr bool widened = std::is_same_v<Panel, FourBitPanel>;  // once for each block of tiles
  const i64 cached_tiles = ROW_BLOCK_BYTES / (TILE_ROWS * depth * 4);
  const i64 blocks = ceil_div(tiles, std::max<i64>(widened ? 16 : 4, cached_tiles));
  parallel(blocks * panels, [&](i64 task) {
    const i64 block = task / panels, p = task % panels, column = p * PANEL_COLUMNS;
    const i64 first_tile = block * tiles / blocks, last_tile = (block + 1) * tiles / blocks;
    const auto* next = panel_at((p + 1) % panels * PANEL_COLUMNS, depth).data;
    const char* ahead = reinterpret_cast<const char*>(next);
    const i64 ahead_step = ceil_div(Panel::ROW_BYTES, last_tile - first_tile);
    const auto run = [&](const auto& panel) {
      for (i64 tile = first_tile; tile < last_tile; tile++, ahead += ahead_step * depth) {
        const i64 row = first_row(tile);
        with_constant<TILE_ROWS>(first_row(tile + 1) - row, [&](auto rows) {
          linear_tile<rows>(y + row * out_features + column, out_features, out_features - column,
                            packed + row * depth, panel, bias ? bias + column : nullptr, depth,
                            ahead, ahead_step);
        });
      }
    };
    if constexpr (widened)
      if (tiles > 1) return run(panel_at(column, depth).widen(depth));
    run(panel_at(column, depth));
  });
}

inline void linear(i64 dtype, float* y, const float* x, void* weight, const float* bias,
                   i64 tokens, i64 out_features, i64 in_features) {
  with_dtype(dtype, [&](auto* type) {
    using W = std::remove_pointer_t<decltype(type)>;
    const auto panel_at = [&](i64 column, i64 depth) {
      return DensePanel<W>{static_cast<W*>(weight) + column * depth};
    };
    multiply(y, x, panel_at, bias, tokens, out_features, in_features);
  });
}

inline void four_bit_linear(float* y, const float* x, const std::uint32_t* words,
                            const float* scales, const std::uint8_t* zeros, i64 group_size,
                            const float* bias, i64 tokens, i64 out_features, i64 in_features) {
  const i64 groups = ceil_div(in_features, group_size);
  const auto panel_at = [&](i64 column, i64 depth) {
    return FourBitPanel{words + column * depth / 8, scales + column * groups,
                        zeros + column * groups, group_size};
  };
  multiply(y, x, panel_at, bias, tokens, out_features, in_features);
}
