// y = x W^T + bias, with int8 weights. Inputs are rounded to 16 bits, since a model's outliers
// leave 8 bits too little for the rest. `Int8.rounded` in weights.py says how.
#pragma once
#include "../linear.h"
#include "dots.h"

constexpr int BYTE_ROWS = TILE_ROWS / ByteSums::VECTORS;

// A word has four inputs of one output. A widened panel has a word for each of their two turns.
template <bool WIDENED>
struct BytePanel {
  const std::uint32_t* data;

  INLINE Words weights(int quad, int turn, int half) const {
    const std::uint32_t* at = data + (WIDENED ? 2 * quad + turn : quad) * PANEL_COLUMNS;
    const Words words = read_as<Words>(at + half * LANES);
    return WIDENED ? words : ByteSums::weights(words, turn);
  }
  INLINE void advance() { data += DEPTH_STEP / 4 * (1 + WIDENED) * PANEL_COLUMNS; }
};

// For many tokens, widening once is cheaper than widening for each tile of them.
inline BytePanel<true> widen(BytePanel<false> panel, i64 depth) {
  float* const wide = scratch<1>(depth / 2 * PANEL_COLUMNS);
  float* to = wide;
  for (i64 done = 0; done < depth; done += DEPTH_STEP, panel.advance())
    UNROLL for (int i = 0; i < DEPTH_STEP; i++, to += LANES)
      store(to, (Floats)panel.weights(i / 4, i / 2 % 2, i % 2));
  return {reinterpret_cast<const std::uint32_t*>(wide)};
}

// Writes a row's inputs as multiples of the step that it returns, DEPTH_STEP to each `stride`.
inline float round_row(std::int16_t* to, i64 stride, const float* x, const Weight& w) {
  const i64 count = w.in_features;
  const auto input = [&](i64 k) ALWAYS { return load(x + k, count - k) * load(w.input_scales + k); };
  Floats peaks = {}, totals = {};
  for (i64 k = 0; k < count; k += LANES) {
    const Floats sizes = magnitude(input(k));
    peaks = larger(peaks, sizes), totals += sizes;
  }
  const float total = sum(totals);
  int exponent = 0;
  std::frexp(std::max({largest(peaks) / 32512, total * 0x1p-23f, 0x1p-100f}), &exponent);
  const float inverse = std::ldexp(1.0f, -exponent);
  for (i64 k = 0; k < count; k += DEPTH_STEP, to += stride) {
    Shorts narrow[std::max(2, DEPTH_STEP / LANES)] = {};
    UNROLL for (int i = 0; i < DEPTH_STEP / LANES; i++)
      narrow[i] = __builtin_convertvector(rounded(input(k + i * LANES) * inverse), Shorts);
    UNROLL for (int i = 0; i < DEPTH_STEP / LANES; i += 2) {
      const Words arranged = ByteSums::arrange(read_as<Pairs>(narrow + i));
      std::memcpy(to + i * LANES, &arranged, 2 * std::min(DEPTH_STEP, 2 * LANES));
    }
  }
  return std::isfinite(total) ? 1 / inverse : NAN;
}

// Some rows of the inputs, as [depth / DEPTH_STEP, rows, DEPTH_STEP], and where their outputs go.
struct ByteRows {
  const std::int16_t* x;
  const float* steps;
  float* y;
};

// Not a part of the tile, whose every size would have a copy to compile.
__attribute__((noinline)) inline void scale_sums(const ByteRows& rows, i64 count,
                                                 const Integers (*sums)[2], const Weight& w,
                                                 i64 column) {
  const i64 stride = w.out_features;
  for (int half = 0; half < 2; half++, column += LANES) {
    const Floats scales = load(w.scales + column), bias = w.bias ? load(w.bias + column) : Floats{};
    for (i64 r = 0; r < count; r++) {
      const Floats values = __builtin_convertvector(sums[r][half], Floats) * rows.steps[r];
      store(rows.y + r * stride + column, values * scales + bias, stride - column);
    }
  }
}

// `ahead` is this tile's share of the next panel.
template <int ROWS, int PANELS, class Panel>
__attribute__((noinline)) void byte_tile(Integers (*totals)[2], const std::int16_t* x,
                                         const Panel* starts, i64 depth, const char* ahead,
                                         i64 ahead_step, Warming::Cursor& warming) {
  Panel panels[PANELS];
  std::copy_n(starts, PANELS, panels);
  Warming::Cursor cursor = warming;
  ByteSums left[PANELS][ROWS], right[PANELS][ROWS];
  for (i64 done = 0; done < depth; done += DEPTH_STEP, x += ROWS * DEPTH_STEP) {
    cursor.advance();
    UNROLL for (int p = 0; p < PANELS; p++) {
      UNROLL for (int i = 0; i < DEPTH_STEP / 2; i++) {
        const int quad = i / 2, turn = i % 2;
        if (PANELS == 1 && turn == 0) prefetch(ahead, 4 * PANEL_COLUMNS), ahead += ahead_step;
        const Words w_left = panels[p].weights(quad, turn, 0);
        const Words w_right = panels[p].weights(quad, turn, 1);
        UNROLL for (int r = 0; r < ROWS; r++) {
          const Words inputs = splat_word(x + r * DEPTH_STEP + 2 * i);
          left[p][r].add(turn, w_left, inputs);
          right[p][r].add(turn, w_right, inputs);
        }
      }
      panels[p].advance();
    }
  }
  warming = cursor;
  UNROLL for (int p = 0; p < PANELS; p++)
    UNROLL for (int r = 0; r < ROWS; r++)
      totals[p * ROWS + r][0] = left[p][r].total(), totals[p * ROWS + r][1] = right[p][r].total();
}

inline void multiply_eight_bit(Pool& pool, float* y, const float* x, i64 tokens, const Weight& w,
                               const Warming& warming) {
  const i64 depth = ceil_div(w.in_features, DEPTH_STEP) * DEPTH_STEP;
  const i64 tiles = ceil_div(tokens, BYTE_ROWS), panels = ceil_div(w.out_features, PANEL_COLUMNS);
  const auto first_row = [=](i64 tile) { return tile * tokens / tiles; };
  float* const room = scratch(tokens * (depth / 2 + 1));
  auto* const packed = reinterpret_cast<std::int16_t*>(room);
  float* const steps = room + tokens * depth / 2;
  pool.for_each(tiles, [&](i64 tile) {
    const i64 row = first_row(tile), rows = first_row(tile + 1) - row;
    for (i64 r = 0; r < rows; r++)
      steps[row + r] = round_row(packed + row * depth + r * DEPTH_STEP, rows * DEPTH_STEP,
                                 x + (row + r) * w.in_features, w);
  });
  const auto panel_at = [&](i64 p) {
    return BytePanel<false>{static_cast<std::uint32_t*>(w.data) + p * PANEL_COLUMNS * depth / 4};
  };

  if (tokens <= FEW_TOKENS) {
    return with_constant<FEW_TOKENS>(tokens, [&](auto rows) {
      constexpr int ROWS = decltype(rows)::value, STREAMS = ROWS == 1 ? 4 : 2;
      const i64 tasks = ceil_div(panels, STREAMS);
      pool.for_each(tasks, [&](i64 task) {
        BytePanel<false> starts[STREAMS];
        for (int s = 0; s < STREAMS; s++) starts[s] = panel_at(std::min(task + s * tasks, panels - 1));
        Integers sums[STREAMS * ROWS][2];
        auto cursor = warming.share(task, tasks, depth / DEPTH_STEP);
        byte_tile<ROWS, STREAMS>(sums, packed, starts, depth, nullptr, 0, cursor);
        for (i64 s = 0, p = task; p < panels; s++, p += tasks)
          scale_sums({packed, steps, y}, ROWS, sums + s * ROWS, w, p * PANEL_COLUMNS);
      });
    });
  }

  const i64 cached_tiles = 2 * ROW_BLOCK_BYTES / (BYTE_ROWS * depth * 2);
  const i64 blocks = ceil_div(tiles, std::max<i64>(8, cached_tiles));
  pool.for_each(blocks * panels, [&](i64 task) {
    const i64 block = task / panels, p = task % panels;
    const i64 first_tile = block * tiles / blocks, count = (block + 1) * tiles / blocks - first_tile;
    const char* ahead = reinterpret_cast<const char*>(panel_at((p + 1) % panels).data);
    const i64 ahead_step = ceil_div(4 * PANEL_COLUMNS, count);
    auto cursor = warming.share(task, blocks * panels, count * depth / DEPTH_STEP);
    const auto panel = [&] {
      if constexpr (ByteSums::WIDENS) return widen(panel_at(p), depth);
      else return panel_at(p);
    }();
    for (i64 tile = first_tile; tile < first_tile + count; tile++, ahead += ahead_step * depth / 4) {
      const i64 row = first_row(tile), rows = first_row(tile + 1) - row;
      const ByteRows part{packed + row * depth, steps + row, y + row * w.out_features};
      for (i64 r = 0; r < rows; r++)
        prefetch_for_writing(part.y + r * w.out_features + p * PANEL_COLUMNS, PANEL_COLUMNS);
      Integers sums[BYTE_ROWS][2];
      with_constant<BYTE_ROWS>(rows, [&](auto size) {
        byte_tile<size, 1>(sums, part.x, &panel, depth, ahead, ahead_step, cursor);
      });
      scale_sums(part, rows, sums, w, p * PANEL_COLUMNS);
    }
  });
}
