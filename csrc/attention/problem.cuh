// What the attention kernels of both tiers compute, and all of their work but the copies and the products.
//
// A block of queries attends to the chosen blocks of keys, then to some extra blocks, and to a tail that is summed
// already. Dense attention is the case in which all blocks are chosen and there is nothing else.
#pragma once

#include "attention/softmax.cuh"

namespace ck::attention {

// Added to the scores, in natural-log units. With uint8, zero removes a key and anything else keeps it.
struct Bias {
  const void* data;
  DType dtype;
  int64_t batch_stride, head_stride, row_stride;
  int columns;
};

struct Problem {
  QueryBlocks queries;
  KeyBlocks keys;
  const float* extremes;
  int first_head;          // of `out` and `bias`; every other tensor starts there
  int group;               // of query heads that share their keys
  const uint32_t* chosen;  // (heads, query blocks, words). Null for all.
  Bias bias;

  KeyBlocks extra;          // `count` is that which one block of queries meets
  int extra_head_stride;    // in blocks
  int extra_pair_stride;    // between pairs of query blocks
  const float* extra_bias;  // (heads, query blocks, extra keys). May be null.

  float2* tail_weights;  // (heads, query blocks): an exponent, and the weights' sum over 2 to that. May be null.
  float* tail_values;    // (heads, query blocks, dim): their weighted sum, likewise
  Tokens out;
  DType out_dtype;

  // All blocks of queries in a head then meet the same keys, and can share their copies.
  bool is_dense() const { return !chosen && !extra.count; }
  CK_DEVICE int first_key_block(int head) const { return head / group * keys.count; }
};

// Where a block of keys lies.
template <int kDim>
struct Source {
  const uint8_t *keys, *values;
  const BlockFacts* facts;

  static CK_DEVICE Source of(const KeyBlocks& blocks, uint32_t index) {
    const size_t offset = size_t{index} * kBlockBytes<kDim>;
    return {blocks.keys + offset, blocks.values + offset, blocks.facts + index};
  }
};

// The blocks of keys that one block of queries meets, in order. A whole warp makes one.
class alignas(16) Itinerary {
 public:
  int chosen_count;

  CK_DEVICE Itinerary(const Problem& problem, int head, int block)
      : chosen_count(problem.keys.count), first_key_block_(problem.first_key_block(head)) {
    if (!problem.chosen) return;
    const uint32_t* const words = words_of(problem, head, block);
    chosen_count = 0;
#pragma unroll 1
    for (int first = threadIdx.x % kWarp * 32; first < problem.keys.count; first += 32 * kWarp) {
      chosen_count += __popc(words[first / 32] << max(0, first + 32 - problem.keys.count));
    }
    for (int distance = 1; distance < kWarp; distance *= 2)
      chosen_count += __shfl_xor_sync(0xffffffffu, chosen_count, distance);
  }

  // For each `visit` from 0 on: an index among all blocks of keys, or all extra ones.
  CK_DEVICE int next(const Problem& problem, int head, int block, int visit) {
    if (visit >= chosen_count) {
      return head * problem.extra_head_stride + block / 2 * problem.extra_pair_stride + (visit - chosen_count);
    }
    if (!problem.chosen) return first_key_block_ + visit;
#pragma unroll 1
    while (bits_ == 0) bits_ = words_of(problem, head, block)[++word_];
    const int bit = __ffs(bits_) - 1;
    bits_ &= bits_ - 1;
    return first_key_block_ + 32 * word_ + bit;
  }

  template <int kDim>
  CK_DEVICE Source<kDim> locate(const Problem& problem, int visit, uint32_t index) const {
    return Source<kDim>::of(visit >= chosen_count ? problem.extra : problem.keys, index);
  }

 private:
  static CK_DEVICE const uint32_t* words_of(const Problem& problem, int head, int block) {
    return problem.chosen + int64_t{head * problem.queries.count + block} * ((problem.keys.count + 31) / 32);
  }

  int first_key_block_, word_ = -1;
  uint32_t bits_ = 0;
};

// What a lane needs to know of a block of keys.
struct Visit {
  float scale;
  int live, first_column;
  bool is_extra;

  static CK_DEVICE Visit of(const BlockFacts& facts, bool is_extra) {
    return {facts.scales[threadIdx.x % 4], facts.live, facts.first_column, is_extra};
  }
};

// A warp's 16 queries.
template <int kDim>
class WarpRows {
 public:
  Softmax<kDim> softmax;

  CK_DEVICE void start(const Problem& problem, int head, int block) {
    head_ = head, block_ = block;
    const float* const scales = problem.queries.scales + index(problem) * kBlockRows;
    scales_[0] = scales[row(0)], scales_[1] = scales[row(1)];
  }

  template <int kBlocks>
  CK_DEVICE void weigh(const Problem& problem, const int32_t (&scores)[8 * kBlocks][4], const Visit (&visits)[kBlocks],
                       Weights<kBlocks>& weights) {
    float scales[kBlocks][2];
    bool is_plain = true;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      scales[block][0] = scales_[0] * visits[block].scale, scales[block][1] = scales_[1] * visits[block].scale;
      softmax.note_scale(0, scales[block][0]), softmax.note_scale(1, scales[block][1]);
      is_plain &=
          visits[block].live == kBlockRows && !(visits[block].is_extra ? problem.extra_bias : problem.bias.data);
    }
    Exponents<kBlocks> exponents;
    if (is_plain) {
      exponents.set(scores, scales);
    } else {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const int live = visits[block].live - column(0, 0);
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          const float exponent = static_cast<float>(scores[8 * block + i / 4][i % 4]) * scales[block][i % 4 / 2];
          exponents.values[8 * block + i / 4][i % 4] = i / 4 * 8 + i % 2 < live ? exponent : minus_infinity();
        }
        add_bias(problem, exponents.values + 8 * block, visits[block]);
      }
      exponents.shift();
    }
    softmax.weigh(exponents, weights);
  }

  CK_DEVICE void finish(const Problem& problem) {
    const float2 tail = problem.tail_weights ? problem.tail_weights[index(problem)] : make_float2(-FLT_MAX, 0.0f);
    float own_shares[2], totals[2], tail_shares[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = fmaxf(softmax.reference(half), tail.x), total = softmax.total(half);
      const float own = power_of_two(softmax.reference(half) - top) * softmax.kUnit, other = power_of_two(tail.x - top);
      const float whole = fmaf(total, own, tail.y * other), inverse = whole == 0.0f ? 0.0f : __fdividef(1.0f, whole);
      own_shares[half] = own * inverse, totals[half] = total * own_shares[half], tail_shares[half] = other * inverse;
    }
    const float* const extremes = problem.extremes + int64_t{head_ / problem.group} * 2 * kDim + column(0, 0);
#pragma unroll
    for (int tile = 0; tile < kDim / 8; ++tile) {
      if (tile % 8 == 0) limit_hoisting();
      const auto below = load_floats<2>(extremes + 8 * tile), above = load_floats<2>(extremes + kDim + 8 * tile);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = softmax.sums[tile][i];
        sum = decode_values(sum * own_shares[i / 2], totals[i / 2], below[i % 2], above[i % 2]);
      }
    }
    if (problem.tail_weights) {
#pragma unroll
      for (int tile = 0; tile < kDim / 8; ++tile) {
        if (tile % 16 == 0) limit_hoisting();
        const auto others = load_floats<2>(problem.tail_values + index(problem) * kDim + column(tile, 0));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          softmax.sums[tile][i] = fmaf(others[i % 2], tail_shares[i / 2], softmax.sums[tile][i]);
      }
    }
    if (problem.out_dtype == DType::kFloat32) return store<float>(problem);
    problem.out_dtype == DType::kFloat16 ? store<Float16>(problem) : store<BFloat16>(problem);
  }

 private:
  static CK_DEVICE int row(int half) { return threadIdx.x / kWarp % 4 * 16 + half * 8 + threadIdx.x % kWarp / 4; }
  static CK_DEVICE int column(int tile, int i) { return 8 * tile + threadIdx.x % 4 * 2 + i; }
  CK_DEVICE int64_t index(const Problem& problem) const { return int64_t{head_} * problem.queries.count + block_; }

  template <class T>
  CK_DEVICE void store(const Problem& problem) const {
    const Tokens& out = problem.out;
    // Dead rows of a plain order get a finite result, and those of another have no place.
    const int rows = out.order ? out.live_in(block_) : min(kBlockRows, out.positions - block_ * kBlockRows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half) >= rows) continue;
      T* const target =
          static_cast<T*>(out.data) + out.offset(problem.first_head + head_, block_ * kBlockRows + row(half));
#pragma unroll
      for (int tile = 0; tile < kDim / 8; ++tile) {
        const float (&sums)[4] = softmax.sums[tile];
        if (8 * tile < out.channels)
          store_floats(target + column(tile, 0), Floats<2>{sums[2 * half], sums[2 * half + 1]});
      }
    }
  }

  // Hides a number from the compiler, which would otherwise compute the addresses of this rare path ahead of the main
  // loop, and keep them in registers that the usual path needs.
  static CK_DEVICE int opaque(int number) {
    asm volatile("" : "+r"(number));
    return number;
  }

  CK_DEVICE void add_bias(const Problem& problem, float (*exponents)[4], const Visit& visit) const {
    const Bias& bias = problem.bias;
    if (!(visit.is_extra ? problem.extra_bias : bias.data)) return;
    const int own_head = opaque(head_), block = opaque(block_), head = problem.first_head + own_head;
    const int columns = visit.is_extra ? problem.extra.count * kBlockRows : bias.columns;
    // A block's facts come from memory, so they may not lead past the bias.
    const int start = min(max(visit.first_column, 0), columns) + column(0, 0);
    const int live = min(visit.live - column(0, 0), columns - start);
    const auto add = [&](auto element) {
      using T = decltype(element);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const T* source = static_cast<const T*>(bias.data) + head / problem.out.heads * bias.batch_stride +
                          head % problem.out.heads * bias.head_stride +
                          min(block * kBlockRows + row(half), problem.out.positions - 1) * bias.row_stride;
        if constexpr (std::is_same_v<T, float>) {
          if (visit.is_extra)
            source = problem.extra_bias + (int64_t{own_head} * problem.queries.count + block) * columns;
        }
        source += start;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int offset = i / 2 * 8 + i % 2;
          float& exponent = exponents[i / 2][2 * half + i % 2];
          if (offset >= live) continue;
          if constexpr (std::is_same_v<T, uint8_t>) {
            exponent = source[offset] ? exponent : minus_infinity();
          } else {
            exponent = fmaf(load_floats<1>(source + offset)[0], kLog2E, exponent);
          }
        }
      }
    };
    if (visit.is_extra || bias.dtype == DType::kFloat32) {
      add(float{});
    } else if (bias.dtype == DType::kUInt8) {
      add(uint8_t{});
    } else {
      bias.dtype == DType::kFloat16 ? add(Float16{}) : add(BFloat16{});
    }
  }

  int head_, block_;
  float scales_[2];
};

}  // namespace ck::attention
