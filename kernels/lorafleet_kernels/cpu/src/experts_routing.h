// From a router's logits to each token's experts and their weights.
#pragma once
#include "threads.h"
#include "vector.h"

struct Routing {
  i64 top_k, sigmoid, renormalise, groups, top_groups;
  double scale;
};

// Takes the best of the places that are not yet taken. It is one of them even if all are NaN.
inline i64 take_best(const float* merits, char* taken, i64 count) {
  i64 best = std::find(taken, taken + count, 0) - taken;
  for (i64 i = best + 1; i < count; i++)
    if (merits[i] > merits[best] && !taken[i]) best = i;
  taken[best] = 1;
  return best;
}

// Marks as taken the experts of all but the best groups.
inline void close_groups(const float* merits, char* taken, i64 experts, const Routing& rule) {
  const i64 size = experts / rule.groups;
  std::vector<float> worths(rule.groups);
  std::vector<char> open(rule.groups);
  for (i64 group = 0, first = 0; group < rule.groups; group++, first += size)
    for (int i = 0; i < 2; i++)
      worths[group] += merits[first + take_best(merits + first, taken + first, size)];
  for (i64 i = 0; i < rule.top_groups; i++) take_best(worths.data(), open.data(), rule.groups);
  for (i64 e = 0; e < experts; e++) taken[e] = !open[e / size];
}

inline void route(std::int32_t* chosen, float* weights, const float* logits, const float* bias,
                  i64 bias_stride, i64 tokens, i64 experts, const Routing* rule) {
  for_each_token(tokens, [&](i64 token) {
    const float* row = logits + token * experts;
    float *scores = scratch(3 * experts), *merits = scores + experts, total = 0;
    char* taken = reinterpret_cast<char*>(merits + experts);
    const float peak = *std::max_element(row, row + experts);
    for (i64 e = 0; e < experts; e++)
      total += scores[e] = rule->sigmoid ? 1 / (1 + std::exp(-row[e])) : std::exp(row[e] - peak);
    for (i64 e = 0; e < experts; e++) {
      if (!rule->sigmoid) scores[e] /= total;
      merits[e] = bias ? scores[e] + bias[token * bias_stride + e] : scores[e];
      taken[e] = 0;
    }
    if (rule->top_groups < rule->groups) close_groups(merits, taken, experts, *rule);
    const i64 first = token * rule->top_k, end = first + rule->top_k;
    float kept = 1e-20f;
    for (i64 i = first; i < end; i++) {
      chosen[i] = take_best(merits, taken, experts);
      kept += weights[i] = scores[chosen[i]];
    }
    for (i64 i = first; i < end; i++) weights[i] *= rule->scale / (rule->renormalise ? kept : 1);
  });
}
