// Sol-Attn's token_aug: scores every key of the candidate blocks against the mean query of a pair of blocks, lists the
// best, and adds the others to the pair's tail. A thread block takes 16 pairs, and its warps share out the keys. The
// first pass counts the keys at each cut-off, so the choice depends on no order.
#include "attention/arguments.h"
#include "attention/quad_row.cuh"
#include "attention/softmax.cuh"
#include "core/mma.cuh"
#include "core/pack.cuh"

namespace ck::attention {
namespace {

constexpr int kPairs = 16, kWarps = 8, kThreads = kWarps * kWarp, kMostPromoted = 256;
constexpr int kFineLevels = 96, kCoarseLevels = 32, kDoublingLevels = 31,
              kLevels = kFineLevels + kCoarseLevels + kDoublingLevels + 1;

using Scores = float[8][4];

struct Params {
  const float* query_means;
  float scale;
  KeyBlocks keys;
  const float* extremes;
  int query_blocks, pairs, budget;
  const uint32_t* candidates;
  const float* references;
  int32_t* promoted;  // (heads, pairs, budget): ascending keys, then -1
  float2* tail_weights;
  float* tail_values;
};

// A cut-off, as a height above the reference. ops/attention/sol_eager.py has the same.
CK_DEVICE float lowest_at(int level) {
  constexpr int kEvenLevels = kFineLevels + kCoarseLevels;
  if (level <= kFineLevels) return 0.25f * level - 8.0f;
  if (level <= kEvenLevels) return 2.0f * (level - kFineLevels) + 16.0f;
  return level < kLevels ? 80.0f * (1u << (level - kEvenLevels)) : __uint_as_float(0x7fc00000u);
}

// The highest cut-off that a height reaches, for one that reaches the first. Exact, so that it agrees with the above.
CK_DEVICE int level_of(float height) {
  if (height < 16.0f) return __float2int_rd(4.0f * height) + 32;
  if (height < 80.0f) return __float2int_rd(0.5f * height) - 8 + kFineLevels;
  return kFineLevels + kCoarseLevels +
         min((__float_as_uint(height) - __float_as_uint(80.0f)) >> 23, uint32_t{kDoublingLevels});
}

template <int kDim>
struct Shared {
  alignas(16) uint8_t codes[kPairs * kDim];  // of the pairs' mean queries
  float scales[kPairs];
  union {
    int counts[kPairs][kLevels + 1];
    float sums[kPairs][kDim + 8];
  };
  int least_levels[kPairs], lengths[kPairs];
  int lists[kPairs][kMostPromoted];
  float references[kWarps][kPairs], totals[kPairs];
};

template <int kDim>
class Pairs {
 public:
  CK_DEVICE Pairs(const Params& params, Shared<kDim>& shared) : params_(params), shared_(shared) {
    const int per_head = (params.pairs + kPairs - 1) / kPairs;
    head_ = blockIdx.x / per_head, first_ = blockIdx.x % per_head * kPairs;
    if (const int pair = threadIdx.x / 4; pair < kPairs) {
      QuadRow<kDim> sum;
      sum.load(params.query_means + member(pair, 0) * kDim, kDim);
      sum.add(params.query_means + member(pair, 1) * kDim, 1.0f);
      const float scale = sum.store_query(shared.codes, pair, 0.5f * params.scale);
      if (in_quad() == 0) shared.scales[pair] = scale;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      references_[half] = fmaxf(params.references[member(row(half), 0)], params.references[member(row(half), 1)]);
  }

  CK_DEVICE void find_cut_offs() {
    for (int i = threadIdx.x; i < kPairs * (kLevels + 1); i += kThreads)
      shared_.counts[i / (kLevels + 1)][i % (kLevels + 1)] = 0;
    __syncthreads();
    // Once a level alone has more keys than the budget, none up to it needs counting. So most keys are passed over.
    float lowest[] = {lowest_at(0), lowest_at(0)};
    for_each_block([&](int, Scores& scores) {
      int full[] = {-1, -1};
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int half = i % 4 / 2;
        const float height = scores[i / 4][i % 4] - references_[half];
        if (!(height >= lowest[half])) continue;
        const int level = level_of(height);
        if (atomicAdd(&shared_.counts[row(half)][level], 1) >= params_.budget) full[half] = max(full[half], level);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) lowest[half] = full[half] < 0 ? lowest[half] : lowest_at(full[half] + 1);
    });
    __syncthreads();
    if (threadIdx.x < kPairs) {
      int level = kLevels;
      for (int count = 0; level > 0 && (count += shared_.counts[threadIdx.x][level - 1]) <= params_.budget;) --level;
      shared_.least_levels[threadIdx.x] = level, shared_.lengths[threadIdx.x] = 0;
    }
    __syncthreads();
  }

  CK_DEVICE void promote_and_weigh(Softmax<kDim>& softmax) {
    const int least[] = {shared_.least_levels[row(0)], shared_.least_levels[row(1)]};
    const float lowest[] = {lowest_at(least[0]), lowest_at(least[1])};
    for_each_block([&](int block, Scores& scores) {
      uint32_t taken = 0;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        float& score = scores[i / 4][i % 4];
        if (score - references_[i % 4 / 2] >= lowest[i % 4 / 2]) taken |= 1u << i, score = minus_infinity();
      }
      for (; taken != 0; taken &= taken - 1) {
        const int i = __ffs(taken) - 1, own = row(i % 4 / 2), place = atomicAdd(&shared_.lengths[own], 1);
        if (place < params_.budget) shared_.lists[own][place] = block * kBlockRows + column(i);
      }
      if (params_.tail_weights) add_to_tail(softmax, block, scores);
    });
    __syncthreads();
  }

  CK_DEVICE void write_lists() const {
    for (int index = threadIdx.x; index < min(kPairs, params_.pairs - first_) * params_.budget; index += kThreads) {
      const int own = index / params_.budget, place = index % params_.budget,
                length = min(shared_.lengths[own], params_.budget);
      const int key = place < length ? shared_.lists[own][place] : -1;
      int rank = place < length ? 0 : place;
      for (int other = 0; other < length; ++other) rank += shared_.lists[own][other] < key;
      params_.promoted[(int64_t{head_} * params_.pairs + first_ + own) * params_.budget + rank] = key;
    }
  }

  // The warps add their sums in turn, and the result joins the tails of both members.
  CK_DEVICE void write_tails(const Softmax<kDim>& softmax) const {
    const int warp = threadIdx.x / kWarp;
    if (in_quad() == 0)
      shared_.references[warp][row(0)] = softmax.reference(0), shared_.references[warp][row(1)] = softmax.reference(1);
    const float totals[] = {softmax.total(0), softmax.total(1)};
    for (int turn = 0; turn < kWarps; ++turn) {
      __syncthreads();
      if (turn != warp) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float share = power_of_two(softmax.reference(half) - top_of(row(half))) * softmax.kUnit;
        const auto add = [&](float& sum, float term) { sum = fmaf(term, share, turn ? sum : 0.0f); };
        if (in_quad() == 0) add(shared_.totals[row(half)], totals[half]);
#pragma unroll
        for (int i = 0; i < kDim / 4; ++i)
          add(shared_.sums[row(half)][i / 2 * 8 + 2 * in_quad() + i % 2], softmax.sums[i / 2][2 * half + i % 2]);
      }
    }
    __syncthreads();
    const float* const extremes = params_.extremes + int64_t{head_} * 2 * kDim;
    for (int member = warp; member < min(2 * kPairs, params_.query_blocks - 2 * first_); member += kWarps) {
      const int64_t index = int64_t{head_} * params_.query_blocks + 2 * first_ + member;
      const float2 before = params_.tail_weights[index];
      const float own_top = top_of(member / 2), top = fmaxf(before.x, own_top), total = shared_.totals[member / 2];
      const float kept = power_of_two(before.x - top), added = power_of_two(own_top - top);
      for (int channel = threadIdx.x % kWarp; channel < kDim; channel += kWarp) {
        float& value = params_.tail_values[index * kDim + channel];
        value = value * kept + added * decode_values(shared_.sums[member / 2][channel], total, extremes[channel],
                                                     extremes[kDim + channel]);
      }
      __syncwarp();
      if (threadIdx.x % kWarp == 0) params_.tail_weights[index] = make_float2(top, before.y * kept + total * added);
    }
  }

 private:
  static CK_DEVICE int in_quad() { return threadIdx.x % 4; }
  static CK_DEVICE int row(int half) { return half * 8 + threadIdx.x % kWarp / 4; }
  static CK_DEVICE int column(int i) { return i / 4 * 8 + 2 * in_quad() + i % 2; }

  // An index among all blocks of queries. A last odd one is its own partner.
  CK_DEVICE int64_t member(int pair, int which) const {
    return int64_t{head_} * params_.query_blocks + min(2 * (first_ + pair) + which, params_.query_blocks - 1);
  }

  CK_DEVICE float top_of(int pair) const {
    float top = -FLT_MAX;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) top = fmaxf(top, shared_.references[warp][pair]);
    return top;
  }

  // With the scores of each block that is a candidate for some pair. Those that do not count are minus infinity.
  template <class Body>
  CK_DEVICE void for_each_block(Body body) const {
    const int words = (params_.keys.count + 31) / 32;
#pragma unroll 1
    for (int block = threadIdx.x / kWarp; block < params_.keys.count; block += kWarps) {
      const int64_t index = int64_t{head_} * params_.keys.count + block;
      const float key_scale = params_.keys.facts[index].scales[in_quad()];
      int live[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int pair = min(first_ + row(half), params_.pairs - 1);
        const uint32_t bits = params_.candidates[(int64_t{head_} * params_.pairs + pair) * words + block / 32];
        live[half] = (bits >> block % 32 & (first_ + row(half) == pair)) * params_.keys.facts[index].live;
      }
      int32_t products[8][4] = {};
      multiply_keys(products, params_.keys.keys + index * kBlockBytes<kDim>);
      const float scales[] = {shared_.scales[row(0)] * key_scale, shared_.scales[row(1)] * key_scale};
      Scores scores;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float score = __fmul_rn(static_cast<float>(products[i / 4][i % 4]), scales[i % 4 / 2]);
        scores[i / 4][i % 4] = column(i) < live[i % 4 / 2] ? score : minus_infinity();
      }
      body(block, scores);
    }
  }

  // A sum does not depend on the order of its terms, so each lane reads whole chunks of both operands.
  CK_DEVICE void multiply_keys(int32_t (&products)[8][4], const uint8_t* keys) const {
    constexpr int kBand = 8 * kDim;
    const int own = chunk_offset(row(0), in_quad(), kDim / kChunkBytes);
    const uint8_t* const codes = shared_.codes + own;
    keys += own;
#pragma unroll(kDim == 256 ? 1 : 2)
    for (int offset = 0; offset < kBand; offset += 4 * kTileBytes) {
      const auto upper = Pack<uint8_t, 16>::load(codes + offset),
                 lower = Pack<uint8_t, 16>::load(codes + kBand + offset);
#pragma unroll
      for (int tile = 0; tile < 8; ++tile) {
        const auto key = Pack<uint8_t, 16>::load(keys + tile * kBand + offset);
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
          const uint32_t means[] = {upper.words[k], lower.words[k], upper.words[k + 1], lower.words[k + 1]};
          multiply_add(int8_t{}, products[tile], means, key.words[k], key.words[k + 1]);
        }
      }
    }
  }

  CK_DEVICE void add_to_tail(Softmax<kDim>& softmax, int block, Scores& scores) const {
    Exponents<1> exponents;
    exponents.set(0, scores);
    softmax.admit(exponents);
    const Weights weights = softmax.weigh(exponents, 0);
    const auto* const values =
        reinterpret_cast<const uint32_t*>(params_.keys.values +
                                          (int64_t{head_} * params_.keys.count + block) * kBlockBytes<kDim>) +
        threadIdx.x % kWarp;
#pragma unroll
    for (int tile = 0; tile < kDim / 8; ++tile) {
      int32_t products[4] = {};
      if (kDim == 256 && tile == 16) limit_reordering(weights.zero);
      const auto word = [&](int chunk) { return values[(4 * tile + chunk) * kWarp]; };
      multiply_add(uint8_t{}, products, weights.words[0], word(0), word(1));
      multiply_add(uint8_t{}, products, weights.words[1], word(2), word(3));
      softmax.add(tile, products, weights);
    }
  }

  const Params& params_;
  Shared<kDim>& shared_;
  int head_, first_;
  float references_[2];
};

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1) promote_kernel(const Params params) {
  __shared__ Shared<kDim> shared;
  Pairs<kDim> pairs(params, shared);
  pairs.find_cut_offs();
  Softmax<kDim> softmax;
  pairs.promote_and_weigh(softmax);
  pairs.write_lists();
  if (params.tail_weights) pairs.write_tails(softmax);
}

void promote_keys(Call& call) {
  const auto means = BlockStatistics::read(call, "query_means", 1);
  Params params = {means.data, call.finite("scale")};
  const Codes keys = Codes::read(call, "keys");
  if (keys.heads != means.heads || keys.dim != means.dim)
    throw WrongValue("keys: must have the heads and channels of query_means");
  params.keys = read_key_blocks(call, keys, "facts", "values");
  params.extremes = read_channels(call, "extremes", {keys.heads, 2, keys.dim});
  const int64_t blocks = means.blocks, pairs = ceil_div(blocks, 2);
  params.query_blocks = static_cast<int>(blocks), params.pairs = static_cast<int>(pairs);
  params.references = read_floats(call, "references", {keys.heads, blocks});
  params.candidates = read_bits(call, "candidates", keys.heads, pairs, keys.blocks);
  const Tensor promoted = call.tensor("promoted").dtype_is(DType::kInt32);
  promoted.require(promoted.columns() >= 1 && promoted.columns() <= kMostPromoted, "must have room for 1 to 256 keys");
  params.promoted = promoted.shape_is({keys.heads, pairs, promoted.columns()}).packed().as<int32_t>();
  params.budget = static_cast<int>(promoted.columns());
  read_tail(call, keys.heads, blocks, keys.dim, params.tail_weights, params.tail_values);
  with_dim(keys.dim, [&](auto dim) {
    call.run(Launch<Params>{
        {"mma", "promote_keys"}, promote_kernel<dim()>, keys.heads * ceil_div(pairs, kPairs), kThreads, params});
  });
}

const Binding kBinding("promote_keys", promote_keys);

}  // namespace
}  // namespace ck::attention
