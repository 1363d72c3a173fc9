// Sol-Attn's token_aug: scores every key of the candidate blocks against the mean query of a pair of blocks, lists the
// best, and adds the others to the pair's tail. A thread block takes 16 pairs, and its warps split the keys. The first
// pass is a histogram over thresholds, so the choice is deterministic.
//
// WarpLayout<kHeadDim> is a warp's fragment layout for 16 pairs by 64 keys, and the online softmax of their tails:
//   kRows, row(r): the pairs of a lane;  is_leader(): true in one of the lanes that share them
//   row_of(i), column(i): which of those pairs, and which key, a lane's score i is for
//   score(scores, means, scales, keys, meta, length): the keys from `length` on get -inf
//   add(scores, values); row_max(r), row_sum(r), kUnit, and sum(r, i), the accumulator of channel(i)
#pragma once

#include "attention/arguments.h"
#include "attention/probabilities.cuh"
#include "attention/quad_row.cuh"
#include "platform/warp.cuh"

namespace ck::attention::promotion {

constexpr int kPairs = 16, kWarps = 8, kThreads = kWarps * kWarpSize, kMaxPromoted = 256;
constexpr int kFineLevels = 96, kCoarseLevels = 32, kDoublingLevels = 31,
              kLevels = kFineLevels + kCoarseLevels + kDoublingLevels + 1;

struct Params {
  const float* query_means;
  float scale;
  KeyBlocks keys;
  const float* value_ranges;
  int query_blocks, pairs, budget;
  const uint32_t* candidates;
  const float* references;
  int32_t* promoted;  // (heads, pairs, budget): ascending keys, then -1
  float2* tail_stats;
  float* tail_acc;
};

// A threshold, as a margin above the reference score. ops/attention/sol/eager.py has the same.
CK_DEVICE float threshold_at(int level) {
  constexpr int kEvenLevels = kFineLevels + kCoarseLevels;
  if (level <= kFineLevels) return 0.25f * level - 8.0f;
  if (level <= kEvenLevels) return 2.0f * (level - kFineLevels) + 16.0f;
  return level < kLevels ? 80.0f * (1u << (level - kEvenLevels)) : __uint_as_float(0x7fc00000u);
}

// The highest threshold that a margin reaches, if it reaches the first. Exact, so that it agrees with the above.
CK_DEVICE int level_of(float margin) {
  if (margin < 16.0f) return __float2int_rd(4.0f * margin) + 32;
  if (margin < 80.0f) return __float2int_rd(0.5f * margin) - 8 + kFineLevels;
  return kFineLevels + kCoarseLevels +
         min((__float_as_uint(margin) - __float_as_uint(80.0f)) >> 23, uint32_t{kDoublingLevels});
}

template <int kHeadDim>
struct SharedStorage {
  alignas(16) uint8_t codes[kPairs * kHeadDim];  // of the pairs' mean queries
  float scales[kPairs];
  union {
    int counts[kPairs][kLevels + 1];
    float acc[kPairs][kHeadDim + 8];
  };
  int min_levels[kPairs], lengths[kPairs];
  int lists[kPairs][kMaxPromoted];
  float references[kWarps][kPairs], row_sums[kPairs];
};

template <int kHeadDim, class WarpLayout>
class Pairs {
 public:
  CK_DEVICE Pairs(const Params& params, SharedStorage<kHeadDim>& shared) : params_(params), shared_(shared) {
    const int per_head = (params.pairs + kPairs - 1) / kPairs;
    head_ = blockIdx.x / per_head, first_ = blockIdx.x % per_head * kPairs;
    if (const int pair = threadIdx.x / 4; pair < kPairs) {
      QuadRow<kHeadDim> sum;
      sum.load(params.query_means + member(pair, 0) * kHeadDim, kHeadDim);
      sum.add(params.query_means + member(pair, 1) * kHeadDim, 1.0f);
      const float scale = sum.store_query(shared.codes, pair, 0.5f * params.scale);
      if (threadIdx.x % 4 == 0) shared.scales[pair] = scale;
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      references_[r] = fmaxf(params.references[member(row(r), 0)], params.references[member(row(r), 1)]);
  }

  CK_DEVICE void find_thresholds() {
    for (int i = threadIdx.x; i < kPairs * (kLevels + 1); i += kThreads)
      shared_.counts[i / (kLevels + 1)][i % (kLevels + 1)] = 0;
    __syncthreads();
    // Once a level alone has more keys than the budget, none up to it needs counting. So most keys are skipped.
    float thresholds[2] = {threshold_at(0), threshold_at(0)};
    for_each_block([&](int, Scores& scores) {
      int full[2] = {-1, -1};
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int r = WarpLayout::row_of(i);
        const float margin = scores[i / 4][i % 4] - references_[r];
        if (!(margin >= thresholds[r])) continue;
        const int level = level_of(margin);
        if (atomicAdd(&shared_.counts[row(r)][level], 1) >= params_.budget) full[r] = max(full[r], level);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) thresholds[r] = full[r] < 0 ? thresholds[r] : threshold_at(full[r] + 1);
    });
    __syncthreads();
    if (threadIdx.x < kPairs) {
      int level = kLevels;
      for (int count = 0; level > 0 && (count += shared_.counts[threadIdx.x][level - 1]) <= params_.budget;) --level;
      shared_.min_levels[threadIdx.x] = level, shared_.lengths[threadIdx.x] = 0;
    }
    __syncthreads();
  }

  CK_DEVICE void promote_and_accumulate(WarpLayout& tails) {
    const int first_levels[] = {shared_.min_levels[row(0)], shared_.min_levels[row(kRows - 1)]};
    const float thresholds[] = {threshold_at(first_levels[0]), threshold_at(first_levels[1])};
    for_each_block([&](int block, Scores& scores) {
      uint32_t taken = 0;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        float& score = scores[i / 4][i % 4];
        if (score - references_[WarpLayout::row_of(i)] >= thresholds[WarpLayout::row_of(i)])
          taken |= 1u << i, score = negative_infinity();
      }
      for (; taken != 0; taken &= taken - 1) {
        const int i = __ffs(taken) - 1, r = row(WarpLayout::row_of(i)), slot = atomicAdd(&shared_.lengths[r], 1);
        if (slot < params_.budget) shared_.lists[r][slot] = block * kBlockSize + WarpLayout::column(i);
      }
      if (params_.tail_stats) tails.add(scores, params_.keys.values + index_of(block) * kBlockBytes<kHeadDim>);
    });
    __syncthreads();
  }

  CK_DEVICE void write_lists() const {
    for (int index = threadIdx.x; index < min(kPairs, params_.pairs - first_) * params_.budget; index += kThreads) {
      const int r = index / params_.budget, slot = index % params_.budget,
                list_length = min(shared_.lengths[r], params_.budget);
      const int key = slot < list_length ? shared_.lists[r][slot] : -1;
      int rank = slot < list_length ? 0 : slot;
      for (int other = 0; other < list_length; ++other) rank += shared_.lists[r][other] < key;
      params_.promoted[(int64_t{head_} * params_.pairs + first_ + r) * params_.budget + rank] = key;
    }
  }

  // The warps add their accumulators one after another, and the result is merged into the tails of both members.
  CK_DEVICE void write_tails(const WarpLayout& tails) const {
    const int warp = threadIdx.x / kWarpSize;
    float row_sums[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (WarpLayout::is_leader()) shared_.references[warp][row(r)] = tails.row_max(r);
      row_sums[r] = tails.row_sum(r);
    }
    for (int iter = 0; iter < kWarps; ++iter) {
      __syncthreads();
      if (iter != warp) continue;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float rescale = fast_exp2(tails.row_max(r) - max_of(row(r))) * WarpLayout::kUnit;
        const auto add = [&](float& sum, float term) { sum = fmaf(term, rescale, iter ? sum : 0.0f); };
        if (WarpLayout::is_leader()) add(shared_.row_sums[row(r)], row_sums[r]);
#pragma unroll
        for (int i = 0; i < kHeadDim / 2 / kRows; ++i)
          add(shared_.acc[row(r)][WarpLayout::channel(i)], tails.sum(r, i));
      }
    }
    __syncthreads();
    const float* const value_ranges = params_.value_ranges + int64_t{head_} * 2 * kHeadDim;
    for (int member = warp; member < min(2 * kPairs, params_.query_blocks - 2 * first_); member += kWarps) {
      const int64_t index = int64_t{head_} * params_.query_blocks + 2 * first_ + member;
      const float2 before = params_.tail_stats[index];
      const float pair_max = max_of(member / 2), joint_max = fmaxf(before.x, pair_max),
                  row_sum = shared_.row_sums[member / 2];
      const float kept = fast_exp2(before.x - joint_max), added = fast_exp2(pair_max - joint_max);
      for (int channel = threadIdx.x % kWarpSize; channel < kHeadDim; channel += kWarpSize) {
        float& value = params_.tail_acc[index * kHeadDim + channel];
        value = value * kept + added * dequantize_acc(shared_.acc[member / 2][channel], row_sum, value_ranges[channel],
                                                      value_ranges[kHeadDim + channel]);
      }
      sync_warp();
      if (threadIdx.x % kWarpSize == 0)
        params_.tail_stats[index] = make_float2(joint_max, before.y * kept + row_sum * added);
    }
  }

 private:
  static constexpr int kRows = WarpLayout::kRows;

  static CK_DEVICE int row(int r) { return WarpLayout::row(r); }
  CK_DEVICE int64_t index_of(int key_block) const { return int64_t{head_} * params_.keys.count + key_block; }

  // An index among all query blocks. A last odd one is its own partner.
  CK_DEVICE int64_t member(int pair, int which) const {
    return int64_t{head_} * params_.query_blocks + min(2 * (first_ + pair) + which, params_.query_blocks - 1);
  }

  CK_DEVICE float max_of(int pair) const {
    float joint_max = -FLT_MAX;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) joint_max = fmaxf(joint_max, shared_.references[warp][pair]);
    return joint_max;
  }

  // With the scores of each block that is a candidate for some pair. Masked scores are -inf.
  template <class Body>
  CK_DEVICE void for_each_block(Body body) const {
    const int words = (params_.keys.count + 31) / 32;
#pragma unroll 1
    for (int block = threadIdx.x / kWarpSize; block < params_.keys.count; block += kWarps) {
      const KeyBlockMeta& meta = params_.keys.meta[index_of(block)];
      int length[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int pair = min(first_ + row(r), params_.pairs - 1);
        const uint32_t bits = params_.candidates[(int64_t{head_} * params_.pairs + pair) * words + block / 32];
        length[r] = (bits >> block % 32 & (first_ + row(r) == pair)) * meta.length;
      }
      Scores scores;
      const uint8_t* const keys = params_.keys.keys + index_of(block) * kBlockBytes<kHeadDim>;
      WarpLayout::score(scores, shared_.codes, shared_.scales, keys, meta, length);
      body(block, scores);
    }
  }

  const Params& params_;
  SharedStorage<kHeadDim>& shared_;
  int head_, first_;
  float references_[kRows];
};

template <int kHeadDim, class WarpLayout>
__global__ void __launch_bounds__(kThreads, 1) promote_kernel(const Params params) {
  __shared__ SharedStorage<kHeadDim> shared;
  Pairs<kHeadDim, WarpLayout> pairs(params, shared);
  pairs.find_thresholds();
  WarpLayout tails;
  pairs.promote_and_accumulate(tails);
  pairs.write_lists();
  if (params.tail_stats) pairs.write_tails(tails);
}

template <template <int> class WarpLayout>
void promote_keys(Call& call, const Plan& plan) {
  const auto means = BlockStatistics::read(call, "query_means");
  Params params = {};
  params.query_means = means.data, params.scale = call.finite("scale");
  const Codes keys = Codes::read(call, "keys");
  if (keys.heads != means.heads || keys.head_dim != means.head_dim)
    throw WrongValue("keys: must have the heads and head_dim of query_means");
  params.keys = read_key_blocks(call, keys, "key_meta", "values");
  params.value_ranges = read_aligned_floats(call, "value_ranges", {keys.heads, 2, keys.head_dim});
  const int64_t blocks = means.blocks, pairs = ceil_div(blocks, 2);
  params.query_blocks = static_cast<int>(blocks), params.pairs = static_cast<int>(pairs);
  params.references = read_floats(call, "references", {keys.heads, blocks});
  params.candidates = read_bits(call, "candidates", keys.heads, pairs, keys.blocks);
  const Tensor promoted = call.tensor("promoted").dtype_is(DType::kInt32);
  promoted.require(promoted.columns() >= 1 && promoted.columns() <= kMaxPromoted, "must have room for 1 to 256 keys");
  params.promoted = promoted.shape_is({keys.heads, pairs, promoted.columns()}).contiguous().as<int32_t>();
  params.budget = static_cast<int>(promoted.columns());
  read_tail(call, keys.heads, blocks, keys.head_dim, params.tail_stats, params.tail_acc);
  dispatch_head_dim(keys.head_dim, [&](auto head_dim) {
    call.run(Launch<Params>{plan, promote_kernel<head_dim(), WarpLayout<head_dim()>>,
                            keys.heads * ceil_div(pairs, kPairs), kThreads, params});
  });
}

}  // namespace ck::attention::promotion
