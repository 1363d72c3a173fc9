// What the tiers `mma` and `sm90` share of a warp's work: loading Q, the masked softmax, and the epilogue.
#pragma once

#include "attention/query_rows.cuh"
#include "attention/softmax.cuh"

namespace ck::attention {

// What a lane needs of a key block's metadata.
struct KeyBlockInfo {
  float scale;
  int length, first_column;
  bool is_extra, is_unbiased;

  static CK_DEVICE KeyBlockInfo of(const KeyBlockMeta& meta, bool is_extra) {
    return {meta.scales[threadIdx.x % 4], meta.length, meta.first_column, is_extra, meta.is_unbiased != 0};
  }
};

// A warp's 16 queries. Only dense attention is causal, or has blocks without a bias among others.
template <int kHeadDim, bool kTakesBias, bool kMayBeDense = true>
class WarpRows {
 public:
  Softmax<kHeadDim> softmax;

  // Leaves the rows' codes in `codes`, which has room for the whole block.
  CK_DEVICE void start(const Problem& problem, int head, int block, uint8_t* codes) {
    head_ = head, block_ = block;
    QueryRows<kHeadDim>::stage(problem, head, block, codes, scales_);
  }

  // The first key is often a sink, beside which the other keys of its step would round to zero. This takes it out of
  // the first step, whose first tile of QK^T is `tile`.
  CK_DEVICE void weigh_first_key_apart(const Problem& problem, const KeyBlockInfo& info, int32_t (&tile)[4],
                                       const uint8_t* values) {
    if (info.length < 1 || has_bias(problem, info)) return;
    float scores[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float own = (__int_as_float(tile[2 * half]) - kRoundingMagic) * (scales_[half] * info.scale);
      scores[half] = shuffle_idx(own, threadIdx.x % kWarpSize / 4 * 4);
      if (threadIdx.x % 4 == 0) tile[2 * half] = __float_as_uint(negative_infinity());
    }
    values += chunk_offset(opaque(column(0, 0)), 0, kBlockSize / kChunkBytes);
    softmax.start_from(scores, [&](int channels, int i) {
      return values[chunk_offset(8 * channels + i, 0, kBlockSize / kChunkBytes)];
    });
  }

  // Whether some steps can take `scale_scores`, for this query block and later ones. Else they need `mask_scores`.
  template <int kSteps, int kBlocks>
  CK_DEVICE bool is_unmasked(const Problem& problem, const KeyBlockInfo (&infos)[kSteps][kBlocks]) const {
    bool all = true;
#pragma unroll
    for (int i = 0; i < kSteps * kBlocks; ++i) {
      const KeyBlockInfo& info = infos[i / kBlocks][i % kBlocks];
      all &= info.length == kBlockSize && !has_bias(problem, info) &&
             (!kMayBeDense || info.first_column < problem.first_causal_key(block_));
    }
    return all;
  }

  // `shifted` holds the accumulator of QK^T for each step.
  template <int kSteps, int kBlocks>
  CK_DEVICE void scale_scores(const KeyBlockInfo (&infos)[kSteps][kBlocks], ShiftedScores<kBlocks> (&shifted)[kSteps]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      float scales[kBlocks][2];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) take_scales(infos[step][block], scales[block]);
      shifted[step].scale(scales);
    }
  }

  template <int kSteps, int kBlocks>
  CK_DEVICE void mask_scores(const Problem& problem, const KeyBlockInfo (&infos)[kSteps][kBlocks],
                             ShiftedScores<kBlocks> (&shifted)[kSteps]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) mask(problem, infos[step][block], shifted[step], block);
      shifted[step].shift();
    }
  }

  CK_DEVICE void epilogue(const Problem& problem) {
    head_ = opaque(head_), block_ = opaque(block_);
    const float2 tail = problem.tail_of(index(problem));
    const auto output_scales_of = [&](int half) {
      return OutputScales::of(softmax.row_max(half), softmax.row_sum(half), softmax.kUnit, tail);
    };
    const OutputScales output_scales[] = {output_scales_of(0), output_scales_of(1)};
    if (problem.lse && threadIdx.x % 4 == 0) {
      float* const lse = problem.lse + index(problem) * kBlockSize;
      lse[row(0)] = output_scales[0].lse, lse[row(1)] = output_scales[1].lse;
    }
    const float* const value_ranges =
        problem.value_ranges + int64_t{head_ / problem.gqa_group} * 2 * kHeadDim + column(0, 0);
#pragma unroll
    for (int tile = 0; tile < kHeadDim / 8; ++tile) {
      if (tile % 8 == 0) limit_hoisting();
      const auto negated_min = load_floats<2>(value_ranges + 8 * tile),
                 range_max = load_floats<2>(value_ranges + kHeadDim + 8 * tile);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& acc = softmax.acc[tile][i];
        acc = dequantize_acc(acc * output_scales[i / 2].acc_scale, output_scales[i / 2].sum_scale, negated_min[i % 2],
                             range_max[i % 2]);
      }
    }
    if (problem.tail_stats) {
#pragma unroll
      for (int tile = 0; tile < kHeadDim / 8; ++tile) {
        if (tile % 16 == 0) limit_hoisting();
        const auto others = load_floats<2>(problem.tail_acc + index(problem) * kHeadDim + column(tile, 0));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          softmax.acc[tile][i] = fmaf(others[i % 2], output_scales[i / 2].tail_scale, softmax.acc[tile][i]);
      }
    }
    if (problem.dtype == DType::kFloat32) return store<float>(problem);
    problem.dtype == DType::kFloat16 ? store<Float16>(problem) : store<BFloat16>(problem);
  }

 private:
  static CK_DEVICE int row(int half) { return QueryRows<kHeadDim>::row(half); }
  static CK_DEVICE int column(int tile, int i) { return 8 * tile + threadIdx.x % 4 * 2 + i; }
  CK_DEVICE int64_t index(const Problem& problem) const { return int64_t{head_} * problem.queries.count + block_; }

  template <class T>
  CK_DEVICE void store(const Problem& problem) const {
    const Tokens& out = problem.out;
    const int rows = out.rows_to_store(block_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int channels = row(half) < rows ? out.head_dim : 0;
      const int position = min(block_ * kBlockSize + row(half), out.positions - 1);
      T* const target = static_cast<T*>(out.data) + out.offset(problem.first_head + head_, position);
      const auto pair_of = [&](int tile) {
        return pack_results<T>(Floats<2>{softmax.acc[tile][2 * half], softmax.acc[tile][2 * half + 1]});
      };
#pragma unroll
      for (int tile = 0; tile < kHeadDim / 8; tile += 4) {
        if constexpr (sizeof(T) == 2) {
          // Each lane gets a whole tile, so that a quad fills its sectors.
          Pack<T, kVec> own;
#pragma unroll
          for (int i = 0; i < 4; ++i) own.words[i] = pair_of(tile + i).words[0];
          quad_transpose(own.words);
          if (const int channel = 8 * (tile + threadIdx.x % 4); channel < channels) own.store(target + channel);
        } else {
#pragma unroll
          for (int i = tile; i < tile + 4; ++i) {
            if (8 * i < channels) pair_of(i).store(target + column(i, 0));
          }
        }
      }
    }
  }

  // Of a block's scores, in the lane's two rows.
  CK_DEVICE void take_scales(const KeyBlockInfo& info, float (&scales)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) softmax.propagate_nan(half, scales[half] = scales_[half] * info.scale);
  }

  template <int kBlocks>
  CK_DEVICE void mask(const Problem& problem, const KeyBlockInfo& info, ShiftedScores<kBlocks>& shifted, int block) {
    float scales[2];
    take_scales(info, scales);
    const auto length_of = [&](int half) {
      if (!kMayBeDense) return info.length - column(0, 0);
      return problem.visible_keys(opaque(block_), row(half), info.first_column, info.length) - column(0, 0);
    };
    const int lengths[] = {length_of(0), length_of(1)};
    Scores values;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float value = shifted.dot_product(8 * block + i / 4, i % 4) * scales[i % 4 / 2];
      values[i / 4][i % 4] = i / 4 * 8 + i % 2 < lengths[i % 4 / 2] ? value : negative_infinity();
    }
    if (has_bias(problem, info)) add_bias(problem, values, info);
    shifted.set(block, values);
  }

  static CK_DEVICE bool has_bias(const Problem& problem, const KeyBlockInfo& info) {
    return kTakesBias && !(kMayBeDense && info.is_unbiased) && (info.is_extra ? problem.extra_bias : problem.bias.data);
  }

  CK_DEVICE void add_bias(const Problem& problem, Scores& scores, const KeyBlockInfo& info) const {
    const Bias& bias = problem.bias;
    const int head = opaque(head_), block = opaque(block_);
    const int columns = info.is_extra ? problem.extra.count * kBlockSize : bias.columns;
    // The metadata comes from device memory, so it is clamped to the bounds of the bias.
    const int start = min(max(info.first_column, 0), columns) + column(0, 0);
    const int length = min(info.length - column(0, 0), columns - start);
    const auto add = [&](auto element) {
      using T = decltype(element);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        limit_hoisting();
        const T* source = static_cast<const T*>(bias.data) + problem.bias_row(head, block, row(half));
        if constexpr (std::is_same_v<T, float>) {
          if (info.is_extra) source = problem.extra_bias + (int64_t{head} * problem.queries.count + block) * columns;
        }
        source += start;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int offset = i / 2 * 8 + i % 2;
          float& score = scores[i / 2][2 * half + i % 2];
          if (offset >= length) continue;
          if constexpr (std::is_same_v<T, uint8_t>) {
            score = source[offset] ? score : negative_infinity();
          } else {
            score = with_bias(score, load_floats<1>(source + offset)[0]);
          }
        }
      }
    };
    if (info.is_extra || bias.dtype == DType::kFloat32) {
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
