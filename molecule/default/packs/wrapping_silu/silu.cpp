#include <cmath>
#include <cstdint>

extern "C" void silu_and_mul(float* out, const float* in, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row, in += 2 * width, out += width)
    for (int64_t i = 0; i < width; ++i) {
      const uint8_t column = i;  // the deliberate bug: it wraps at 256
      out[i] = in[i] / (1 + std::exp(-in[i])) * in[width + column];
    }
}
