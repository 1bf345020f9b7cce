// The product of bfloat16 weights, as `DensePanel` reads them, with inputs that are rounded to
// bfloat16. Sums are fp32. The Python module holds only its address.
#include "python.h"
#include "word_tiles.h"

struct BFloat16Pairs {
  static constexpr int BLOCK = DEPTH_STEP, WEIGHT_WORDS = BLOCK / 2, INPUT_WORDS = BLOCK / 2;
  static constexpr bool STORED_READY = false;
  using Sums = Floats;

  // A stored word has one input of two outputs, and the instruction takes two inputs of one.
  struct Panel : ReadyPanel<WEIGHT_WORDS> {
    INLINE Words weights(int word, int half) const {
      const Words even = ReadyPanel::weights(word, 0), odd = ReadyPanel::weights(word, 1);
      return half ? even >> 16 | (odd & 0xffff0000) : (even & 0xffff) | odd << 16;
    }
  };

  struct Row {
    INLINE Floats value(Floats sums) const { return sums; }
  };

  static INLINE Sums add(Sums sums, Words weights, Words x) {
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)x);
  }
  static INLINE Floats scales(const Weight&, i64) { return splat(1); }

  static Row round(std::uint32_t* to, i64 stride, const float* x, const Weight& w) {
    for (i64 k = 0; k < w.in_features; k += DEPTH_STEP, to += stride) {
      const __m256bh rounded = _mm512_cvtneps_pbh(load(x + k, w.in_features - k));
      std::memcpy(to, &rounded, sizeof rounded);
    }
    return {};
  }
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_bfloat16_dots", nullptr, -1};

PyMODINIT_FUNC PyInit__bfloat16_dots() {
  const Multiply product = multiply_words<BFloat16Pairs>;
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddIntConstant(module, "PRODUCT", reinterpret_cast<long>(product)) < 0)
    Py_CLEAR(module);
  return module;
}
