// y = x W^T + bias, with 4-bit weights and inputs that are rounded to int8 in small blocks, so that
// an outlier costs only its neighbours their precision. `FourBit.rounded` in weights.py says how.
#pragma once
#include "../linear.h"
#include "dots.h"

constexpr i64 NIBBLE_ROWS = 64;  // that share one unpacking of the weights
constexpr i64 NIBBLE_STREAMS = 4;  // panels that are read side by side, for FEW_TOKENS
constexpr i64 AHEAD_WORDS = 256;

template <int SIZE>
struct Block {
  std::int8_t values[SIZE];  // of each eight, the even ones and then the odd, as nibbles unpack
  float step, total;  // the latter of the rounded inputs

  INLINE void round(const float* x, i64 count) {
    constexpr int VECTORS = SIZE / LANES;
    Floats inputs[VECTORS], peaks = {}, totals = {};
    UNROLL for (int v = 0; v < VECTORS; v++) {
      inputs[v] = load(x + v * LANES, count - v * LANES);
      peaks = larger(peaks, magnitude(inputs[v]));
    }
    step = std::max(largest(peaks) / 127, 0x1p-100f);
    Integers whole[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) {
      whole[v] = rounded(inputs[v] / step);
      totals += __builtin_convertvector(whole[v], Floats) + inputs[v] * 0.0f;  // NaN stays NaN
    }
    total = sum(totals) * step;
    for (int i = 0; i < SIZE; i++) values[i / 8 * 8 + i % 2 * 4 + i % 8 / 2] = whole[i / LANES][i % LANES];
  }
};

// Adds one block of a panel's inputs to the sums of `rows` tokens.
template <int SIZE>
INLINE void add_block(Floats (*sums)[2], const Block<SIZE>* blocks, i64 rows, FourBitPanel& panel) {
  if (panel.left_in_group == 0) panel.begin_group();
  prefetch(panel.data + AHEAD_WORDS, SIZE / 8 * PANEL_COLUMNS);
  UNROLL for (int half = 0; half < 2; half++) {
    Words nibbles[SIZE / 4];
    UNROLL for (int i = 0; i < SIZE / 4; i++)
      nibbles[i] = read_as<Words>(panel.data + i / 2 * PANEL_COLUMNS + half * LANES) >> i % 2 * 4 & 0x0f0f0f0f;
    const Floats scale = panel.scale[half], offset = panel.offset[half];
    for (i64 r = 0; r < rows; r++) {
      NibbleSums products;
      UNROLL for (int i = 0; i < SIZE / 4; i++)
        products.add(nibbles[i], splat_word(blocks[r].values + 4 * i));
      const Floats stepped = __builtin_convertvector(products.total(), Floats) * blocks[r].step;
      sums[r][half] = sums[r][half] - offset * blocks[r].total + stepped * scale;
    }
  }
  panel.data += SIZE / 8 * PANEL_COLUMNS;
  panel.left_in_group -= SIZE;
}

template <int SIZE>
void multiply_in_blocks(Pool& pool, float* y, const float* x, i64 tokens, const Weight& w,
                        const Warming& warming) {
  const i64 length = ceil_div(w.in_features, SIZE), groups = ceil_div(w.in_features, w.group_size);
  const i64 tiles = ceil_div(tokens, NIBBLE_ROWS), panels = ceil_div(w.out_features, PANEL_COLUMNS);
  const auto first_row = [=](i64 tile) { return tile * tokens / tiles; };
  // Each tile's are [length, rows].
  auto* blocks = reinterpret_cast<Block<SIZE>*>(scratch(tokens * length * sizeof(Block<SIZE>) / 4));
  pool.for_each(tokens, [&](i64 token) {
    const i64 tile = ((token + 1) * tiles - 1) / tokens;
    const i64 row = first_row(tile), rows = first_row(tile + 1) - row;
    for (i64 b = 0; b < length; b++)
      blocks[row * length + b * rows + token - row].round(x + token * w.in_features + b * SIZE,
                                                          w.in_features - b * SIZE);
  });

  const i64 tasks = ceil_div(panels, tokens <= FEW_TOKENS ? NIBBLE_STREAMS : 1);
  pool.for_each(tiles * tasks, [&](i64 index) {
    const i64 tile = index / tasks, task = index % tasks, streams = ceil_div(panels - task, tasks);
    const i64 row = first_row(tile), rows = first_row(tile + 1) - row;
    const auto column_of = [&](i64 stream) { return (task + stream * tasks) * PANEL_COLUMNS; };
    FourBitPanel readers[NIBBLE_STREAMS];
    Floats sums[NIBBLE_ROWS][2];
    for (i64 s = 0; s < streams; s++) {
      const i64 column = column_of(s);
      readers[s] = {static_cast<std::uint32_t*>(w.data) + column * length * SIZE / 8,
                    w.scales + column * groups, w.zeros + column * groups, w.group_size};
      for (i64 r = 0; r < rows; r++)
        UNROLL for (int half = 0; half < 2; half++)
          sums[s * rows + r][half] = w.bias ? load(w.bias + column + half * LANES) : Floats{};
    }
    auto cursor = warming.share(index, tiles * tasks, length);
    for (i64 b = 0; b < length; b++) {
      cursor.advance();
      for (i64 s = 0; s < streams; s++)
        add_block(sums + s * rows, blocks + row * length + b * rows, rows, readers[s]);
    }
    for (i64 s = 0; s < streams; s++)
      for (i64 r = 0; r < rows; r++)
        UNROLL for (int half = 0; half < 2; half++) {
          const i64 column = column_of(s) + half * LANES;
          store(y + (row + r) * w.out_features + column, sums[s * rows + r][half],
                w.out_features - column);
        }
  });
}

inline void multiply_four_bit(Pool& pool, float* y, const float* x, i64 tokens, const Weight& w,
                              const Warming& warming) {
  const bool by_32 = w.group_size % 32 == 0 && w.in_features % 32 == 0;
  (by_32 ? multiply_in_blocks<32> : multiply_in_blocks<16>)(pool, y, x, tokens, w, warming);
}
