// A product with the base's weight, and then with each token's adapter.
#pragma once
#include "linear.h"
#include "lora.h"

constexpr i64 FOUR_BIT = 3;  // after the codes of `with_dtype`

// By a weight of any format.
inline void multiply_base(float* y, const float* x, i64 tokens, const Weight& w,
                          const Warming& warming) {
  Pool& pool = Pool::instance();
  if (w.kind > FOUR_BIT) {
    reinterpret_cast<Multiply>(w.kind)(pool, y, x, tokens, w, warming);
  } else if (w.kind == FOUR_BIT) {
    const i64 groups = ceil_div(w.in_features, w.group_size);
    const auto panel_at = [&](i64 column, i64 depth) {
      return FourBitPanel{static_cast<std::uint32_t*>(w.data) + column * depth / 8,
                          w.scales + column * groups, w.zeros + column * groups, w.group_size};
    };
    multiply(pool, y, x, panel_at, w, tokens, warming);
  } else {
    with_dtype(w.kind, [&](auto* type) {
      using W = std::remove_pointer_t<decltype(type)>;
      const auto panel_at = [&](i64 column, i64 depth) {
        return DensePanel<W>{static_cast<W*>(w.data) + column * depth};
      };
      multiply(pool, y, x, panel_at, w, tokens, warming);
    });
  }
}

inline void project(float* y, const float* x, i64 tokens, const Product* product,
                    const Adapters* adapters) {
  if (tokens == 0) return;
  const Weight& w = product->weight;
  const i64 first_module = product->projection.first_module, *widths = product->projection.widths;
  Warming warming;
  with_dtype(adapters->dtype, [&](auto* type) {
    const auto* arena = static_cast<decltype(type)>(adapters->arena);
    for (i64 c = 0; c < adapters->chunk_count; c++) {
      if (c > 0 && adapters->chunks[c].slot == adapters->chunks[c - 1].slot) continue;
      for (int part = 0; part < 3 && widths[part] > 0; part++) {
        const LoraPlace& place = adapters->places[adapters->entry(c, first_module + part)];
        warming.add(arena + place.a, place.rank * w.in_features);
        warming.add(arena + place.b, place.rank * widths[part]);
      }
    }
  });
  multiply_base(y, x, tokens, w, warming);
  add_lora(y, x, w.in_features, &product->projection, adapters);
}
