// The softmax between the two matrix products of prefill attention, which a CPU computes in float32.
#include <cfloat>
#include <cmath>

#include "dispatch.h"

using namespace hot_path;

Error hot_path_weigh_scores(const ScoresPlan* plan, void* scores, float* states, const void* shifts,
                            const float* slopes, Executor threads) {
  const ScoresPlan p = *plan;
  if (p.dtype != kFloat32 || shifts) return "on a CPU, scores are float32 and have no shifts";
  const int64_t rows = p.tokens * p.group;
  parallel_for(p.kv_heads * rows, 4 * p.columns, threads, [=](int64_t task) {
    const int64_t kv_head = task / rows, position = p.lead + task % rows / p.group;
    float *row = (float*)scores + task * p.columns, *state = states + kv_head * p.state_stride + task % rows * 3;
    const float slope = slopes ? slopes[kv_head * p.group + task % p.group] : 0;
    Floats tops = splat(-FLT_MAX), terms{};
    for (int64_t i = 0; i < p.columns; i += kLanes) {
      const Ints age = int32_t(position - i) - Ints{0, 1, 2, 3, 4, 5, 6, 7};
      const Floats biased = load(row + i) - slope * __builtin_convertvector(age, Floats);
      const Floats score = select((age >= 0) & (age < int32_t(p.window)), biased, splat(-INFINITY));
      store(row + i, score);
      tops = select(score > tops, score, tops);
    }
    float largest = -FLT_MAX;
    for (int lane = 0; lane < kLanes; ++lane) largest = std::max(largest, float(tops[lane]));
    for (int64_t i = 0; i < p.columns; i += kLanes) {
      const Floats weights = exp_nonpositive(load(row + i) - largest);
      store(row + i, weights);
      terms += weights;
    }
    const float total = sum(terms), per_total = total == 0 ? 0 : 1 / total;
    for (int64_t i = 0; i < p.columns; i += kLanes) store(row + i, load(row + i) * per_total);
    const float top = std::max(state[0], largest), mine = total * std::exp(largest - top);
    state[1] = state[1] * std::exp(state[0] - top) + mine;
    state[0] = top;
    state[2] = state[1] == 0 ? 0 : mine / state[1];
  });
  return nullptr;
}
