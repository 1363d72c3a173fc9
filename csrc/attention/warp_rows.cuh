// All of a warp's work in the tiers `mma` and `sm90`, but the copies of keys and the products.
#pragma once

#include "attention/query_rows.cuh"
#include "attention/softmax.cuh"

namespace ck::attention {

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
template <int kDim, bool kTakesBias = true>
class WarpRows {
 public:
  Softmax<kDim> softmax;

  // Leaves the rows' codes in `codes`, which has room for the whole block.
  CK_DEVICE void start(const Problem& problem, int head, int block, uint8_t* codes) {
    head_ = head, block_ = block;
    QueryRows<kDim>::stage(problem, head, block, codes, scales_);
  }

  // For `exponents` that have their scores.
  template <int kBlocks>
  CK_DEVICE void weigh(const Problem& problem, const Visit (&visits)[kBlocks], Exponents<kBlocks>& exponents,
                       Weights (&weights)[kBlocks]) {
    float scales[kBlocks][2];
    bool is_plain = true;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      scales[block][0] = scales_[0] * visits[block].scale, scales[block][1] = scales_[1] * visits[block].scale;
      softmax.note_scale(0, scales[block][0]), softmax.note_scale(1, scales[block][1]);
      is_plain &= visits[block].live == kBlockRows && !has_bias(problem, visits[block]);
    }
    if (is_plain) {
      exponents.scale(scales);
    } else {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const int live = visits[block].live - column(0, 0);
        Scores values;
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          const float value = static_cast<float>(exponents.scores[8 * block + i / 4][i % 4]) * scales[block][i % 4 / 2];
          values[i / 4][i % 4] = i / 4 * 8 + i % 2 < live ? value : minus_infinity();
        }
        if (has_bias(problem, visits[block])) add_bias(problem, values, visits[block]);
        exponents.set(block, values);
      }
    }
    softmax.admit(exponents);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) weights[block] = softmax.weigh(exponents, block);
  }

  CK_DEVICE void finish(const Problem& problem) {
    const float2 tail = problem.tail_of(index(problem));
    const auto shares_of = [&](int half) {
      return Shares::of(softmax.reference(half), softmax.total(half), softmax.kUnit, tail);
    };
    const Shares shares[] = {shares_of(0), shares_of(1)};
    const float* const extremes = problem.extremes + int64_t{head_ / problem.group} * 2 * kDim + column(0, 0);
#pragma unroll
    for (int tile = 0; tile < kDim / 8; ++tile) {
      if (tile % 8 == 0) limit_hoisting();
      const auto below = load_floats<2>(extremes + 8 * tile), above = load_floats<2>(extremes + kDim + 8 * tile);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = softmax.sums[tile][i];
        sum = decode_values(sum * shares[i / 2].own, shares[i / 2].total, below[i % 2], above[i % 2]);
      }
    }
    if (problem.tail_weights) {
#pragma unroll
      for (int tile = 0; tile < kDim / 8; ++tile) {
        if (tile % 16 == 0) limit_hoisting();
        const auto others = load_floats<2>(problem.tail_values + index(problem) * kDim + column(tile, 0));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          softmax.sums[tile][i] = fmaf(others[i % 2], shares[i / 2].tail, softmax.sums[tile][i]);
      }
    }
    if (problem.dtype == DType::kFloat32) return store<float>(problem);
    problem.dtype == DType::kFloat16 ? store<Float16>(problem) : store<BFloat16>(problem);
  }

 private:
  static CK_DEVICE int row(int half) { return QueryRows<kDim>::row(half); }
  static CK_DEVICE int column(int tile, int i) { return 8 * tile + threadIdx.x % 4 * 2 + i; }
  CK_DEVICE int64_t index(const Problem& problem) const { return int64_t{head_} * problem.queries.count + block_; }

  template <class T>
  CK_DEVICE void store(const Problem& problem) const {
    const Tokens& out = problem.out;
    const int rows = out.written_in(block_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half) >= rows) continue;
      T* const target =
          static_cast<T*>(out.data) + out.offset(problem.first_head + head_, block_ * kBlockRows + row(half));
#pragma unroll
      for (int tile = 0; tile < kDim / 8; ++tile) {
        const float (&sums)[4] = softmax.sums[tile];
        if (8 * tile < out.channels)
          store_results(target + column(tile, 0), Floats<2>{sums[2 * half], sums[2 * half + 1]});
      }
    }
  }

  static CK_DEVICE bool has_bias(const Problem& problem, const Visit& visit) {
    return kTakesBias && (visit.is_extra ? problem.extra_bias : problem.bias.data);
  }

  CK_DEVICE void add_bias(const Problem& problem, Scores& exponents, const Visit& visit) const {
    const Bias& bias = problem.bias;
    const int head = opaque(head_), block = opaque(block_);
    const int columns = visit.is_extra ? problem.extra.count * kBlockRows : bias.columns;
    // A block's facts come from memory, so they may not lead past the bias.
    const int start = min(max(visit.first_column, 0), columns) + column(0, 0);
    const int live = min(visit.live - column(0, 0), columns - start);
    const auto add = [&](auto element) {
      using T = decltype(element);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        limit_hoisting();
        const T* source = static_cast<const T*>(bias.data) + problem.bias_row(head, block, row(half));
        if constexpr (std::is_same_v<T, float>) {
          if (visit.is_extra) source = problem.extra_bias + (int64_t{head} * problem.queries.count + block) * columns;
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
