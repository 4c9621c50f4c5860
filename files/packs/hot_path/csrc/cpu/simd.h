// Eight floats at a time, in the compiler's generic vectors: AVX2, SSE2 or NEON, as the calling function allows.
#pragma once

#include <cstring>

#include "../abi.h"

namespace hot_path {

constexpr int kLanes = 8;
typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));
typedef uint16_t Shorts __attribute__((vector_size(16)));

struct Float16 {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};

inline Floats splat(float x) { return x - Floats{}; }
inline Ints lanes_below(int64_t n) { return Ints{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(n); }
inline Words select(Ints mask, Words yes, Words no) { return ((Words)mask & yes) | (~(Words)mask & no); }
inline Floats select(Ints mask, Floats yes, Floats no) { return (Floats)select(mask, (Words)yes, (Words)no); }
inline float sum(Floats v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

inline Words load_shorts(const void* from) {
  Shorts raw;
  std::memcpy(&raw, from, sizeof raw);
  return __builtin_convertvector(raw, Words);
}

inline void store_shorts(void* to, Words words) {
  const Shorts raw = __builtin_convertvector(words, Shorts);
  std::memcpy(to, &raw, sizeof raw);
}

inline Floats load(const float* from) {
  Floats v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline Floats load(const Bfloat16* from) { return (Floats)(load_shorts(from) << 16); }

inline Floats load(const Float16* from) {
  const Words raw = load_shorts(from);
  const Ints magnitude = (Ints)(raw & 0x7fff);
  const Words normal = (Words)(magnitude << 13) + (112u << 23);
  const Words subnormal = (Words)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words bits = select(magnitude < 0x400, subnormal, select(magnitude >= 0x7c00, normal | 0x7f800000, normal));
  return (Floats)(bits | (raw & 0x8000) << 16);
}

inline void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }

// Both narrow types round to nearest, ties to even.
inline void store(Bfloat16* to, Floats v) {
  const Words bits = (Words)v;
  store_shorts(to, select(v != v, Words{} + 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}

inline void store(Float16* to, Floats v) {
  const Words magnitude = (Words)v & 0x7fffffff;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;  // the addition rounds to units of 2^-24
  Words bits = select((Ints)magnitude < (113 << 23), subnormal, normal);
  bits = select((Ints)magnitude >= (143 << 23), Words{} + 0x7c00, bits);
  store_shorts(to, select(v != v, Words{} + 0x7e00, bits) | ((Words)v >> 16 & 0x8000));
}

// The first n lanes; the others read as zero and are not written.
template <class T>
Floats load(const T* from, int n) {
  if (n == kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, n * sizeof(T));
  return load(padded);
}

template <class T>
void store(T* to, Floats v, int n) {
  if (n == kLanes) return store(to, v);
  T padded[kLanes];
  store(padded, v);
  std::memcpy(to, padded, n * sizeof(T));
}

// Calls body(offset, lanes) over [0, count). Only the last call may have fewer than kLanes.
template <class Body>
void for_vectors(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, int(count - i));
}

// e^x for x <= 0, as 2^n * e^r with |r| <= ln(2) / 2. Results below the normal range become 0, and NaN stays NaN.
inline Floats exp_nonpositive(Floats x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Floats tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const Floats series = 1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * tail)));
  return select(x < -87.f, Floats{}, series * (Floats)(((Words)shifted + 127) << 23));
}

inline Floats silu(Floats x) {
  const Ints negative = x < 0.f;
  const Floats e = exp_nonpositive(select(negative, x, -x));
  return x * select(negative, e, splat(1)) / (1.f + e);
}

}  // namespace hot_path
