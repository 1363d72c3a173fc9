// The online softmax of a warp's 16 rows, in the tiers `mma` and `sm90`. Fragments are laid out as in core/mma.cuh.
//
// A step takes one or two KV blocks. Probabilities become uint8 relative to the max of their own step, so that a row's
// max costs no other step its precision. PV of a step is then an integer from 0 to 2^24, and such an integer's bits,
// read as a float, are exactly 2^-149 times its value. So one FMA converts, scales and accumulates it.
#pragma once

#include "attention/probabilities.cuh"
#include "core/quads.cuh"
#include "core/scheduling.cuh"

namespace ck::attention {

// Rounds and saturates numbers that are not negative.
CK_DEVICE uint32_t pack_u8(float a, float b, float c, float d) {
#if CK_CUDA_ARCH >= 860
  // These cards do each conversion and packing of two in one instruction.
  uint32_t word;
  asm("{ .reg .s32 a, b, c, d; .reg .b32 high;\n"
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;\n"
      "cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, high; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
#else
  const auto byte = [](float x) { return integer_bits(fminf(x, 255.0f)); };
  return low_bytes(byte(a), byte(b), byte(c), byte(d));
#endif
}

// A step's scores, shifted so that each row's max is log2(255). They are evaluated lazily, so that the FMAs hide the
// latency of ex2.
template <int kBlocks>
class ShiftedScores {
 public:
  // QK^T is accumulated onto the bits of kRoundingMagic. Read as a float it is then exact, and needs no conversion.
  int32_t scores[8 * kBlocks][4];
  float maxes[2];  // of each row, before the shift

  CK_DEVICE void reset() {
#pragma unroll
    for (int i = 0; i < 32 * kBlocks; ++i) scores[i / 4][i % 4] = __float_as_uint(kRoundingMagic);
  }

  CK_DEVICE float dot_product(int tile, int i) const { return __int_as_float(scores[tile][i]) - kRoundingMagic; }

  // The usual step, without a mask or bias. `scales` has that of each block, for the lane's two rows.
  CK_DEVICE void scale(const float (&scales)[kBlocks][2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float tops[kBlocks], lane_maxes[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        int32_t top = max(scores[8 * block][2 * half], scores[8 * block][2 * half + 1]);
#pragma unroll
        for (int j = 8 * block + 1; j < 8 * block + 8; ++j)
          top = __vimax3_s32(top, scores[j][2 * half], scores[j][2 * half + 1]);
        tops[block] = __int_as_float(top);
        lane_maxes[block] = __fmul_rn(tops[block] - kRoundingMagic, scales[block][half]);
      }
      maxes[half] = quad_max(fmaxf(lane_maxes[0], lane_maxes[kBlocks - 1]));
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        // The offset is off by less than one unit of the dot product. Rounding it up keeps the largest probability from
        // vanishing however large the scores are.
        const float slope = scales[block][half], at_top = (lane_maxes[block] - maxes[half]) + kLog2Of255;
        lines_[block][half] = {slope, __fmaf_ru(-tops[block], slope, at_top)};
      }
    }
  }

  // For a step with a mask or bias: `set` each block, then `shift`. -inf removes a key.
  CK_DEVICE void set(int block, const Scores& masked) {
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[8 * block + i / 4][i % 4] = __float_as_uint(masked[i / 4][i % 4]);
  }

  CK_DEVICE void shift() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = -FLT_MAX;
#pragma unroll
      for (int i = 0; i < 16 * kBlocks; ++i) top = fmaxf(top, __int_as_float(scores[i / 2][2 * half + i % 2]));
      top = maxes[half] = quad_max(top);
#pragma unroll
      for (int i = 0; i < 16 * kBlocks; ++i) {
        int32_t& score = scores[i / 2][2 * half + i % 2];
        score = __float_as_uint(__int_as_float(score) - top);
      }
      lines_[0][half] = lines_[kBlocks - 1][half] = {1.0f, kLog2Of255};
    }
  }

  // The A fragment for 32 keys of PV.
  CK_DEVICE void to_probs(int fragment, uint32_t (&words)[4]) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int tile = 4 * fragment + word / 2 * 2, half = word % 2;
      const Line& line = lines_[tile / 8][half];
      const auto prob = [&](int i) {
        return fast_exp2(fmaf(__int_as_float(scores[tile + i / 2][2 * half + i % 2]), line.slope, line.offset));
      };
      words[word] = pack_u8(prob(0), prob(1), prob(2), prob(3));
    }
  }

 private:
  struct Line {
    float slope, offset;
  };

  Line lines_[kBlocks][2];
};

// A warp's probabilities for a step.
template <int kBlocks>
struct Probs {
  uint32_t words[2 * kBlocks][4];  // the A fragments for PV
  float maxes[2];                  // the score that 255 stands for in each row

  CK_DEVICE void compute(const ShiftedScores<kBlocks>& shifted) {
    maxes[0] = shifted.maxes[0], maxes[1] = shifted.maxes[1];
#pragma unroll
    for (int fragment = 0; fragment < 2 * kBlocks; ++fragment) shifted.to_probs(fragment, words[fragment]);
  }
};

// What a step's PV is multiplied by.
struct StepWeights {
  float of_rows[2];
  // Zero, but only known once all probabilities are. A load that adds it to its address cannot be hoisted to hold
  // registers.
  uint32_t zero;
};

template <int kHeadDim>
class Softmax {
 public:
  float acc[kHeadDim / 8][4] = {};

  // Enters a step into the row max and the row sum. PV does not depend on this, and may be under way.
  template <int kBlocks>
  CK_DEVICE StepWeights weigh(const Probs<kBlocks>& probs) {
    if (warp_any(fmaxf(probs.maxes[0] - row_max_[0], probs.maxes[1] - row_max_[1]) > kRescaleThreshold))
      rescale(probs.maxes);
    // The sum of the rounded probabilities, so that a constant V comes through exactly.
    uint32_t byte_sums[2] = {};
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i)
      byte_sums[i % 2] = __dp4a(probs.words[i / 4][i % 4], 0x01010101u, byte_sums[i % 2]);
    StepWeights weights = {{}, (byte_sums[0] + byte_sums[1]) >> 31};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weights.of_rows[half] = fast_exp2((probs.maxes[half] - row_max_[half]) + kExponentBias);
      row_sum_[half] = fmaf(__uint_as_float(byte_sums[half]), weights.of_rows[half], row_sum_[half]);
    }
    return weights;
  }

  // Starts from a single key, as from a step in which its probability is 255. `code_of(tile, i)` gives its value.
  template <class Code>
  CK_DEVICE void start_from(const float (&scores)[2], Code code_of) {
    constexpr float kWeight = 1.0f / kUnit;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      row_max_[half] = scores[half], row_sum_[half] = threadIdx.x % 4 == 0 ? kWeight : 0.0f;
#pragma unroll
    for (int i = 0; i < kHeadDim / 4; ++i) acc[i / 2][i % 2] = acc[i / 2][2 + i % 2] = code_of(i / 2, i % 2) * kWeight;
  }

  // A uint8 cannot hold NaN, so a scale that is not finite makes the row sum NaN instead.
  CK_DEVICE void propagate_nan(int half, float scale) { row_sum_[half] = fmaf(scale, 0.0f, row_sum_[half]); }

  // Accumulates a step's PV for 8 channels.
  CK_DEVICE void add(int tile, const int32_t (&mma_acc)[4], const StepWeights& weights) {
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[tile][i] = fmaf(__int_as_float(mma_acc[i]), weights.of_rows[i / 2], acc[tile][i]);
  }

  // A row's probabilities add up to this * kUnit * 2^row_max. `acc` is in the same units, times V's codes.
  CK_DEVICE float row_sum(int half) const { return quad_sum(row_sum_[half]); }
  CK_DEVICE float row_max(int half) const { return row_max_[half]; }
  static constexpr float kUnit = 0x1p49f / 255.0f;

 private:
  // Moves PV out of the subnormal range. kUnit undoes it.
  static constexpr float kExponentBias = 100.0f;

  CK_DEVICE void rescale(const float (&maxes)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float new_max = fmaxf(row_max_[half], maxes[half]), factor = fast_exp2(row_max_[half] - new_max);
      row_max_[half] = new_max, row_sum_[half] *= factor;
#pragma unroll
      for (int i = 0; i < kHeadDim / 4; ++i) acc[i / 2][2 * half + i % 2] *= factor;
    }
  }

  float row_max_[2] = {-FLT_MAX, -FLT_MAX}, row_sum_[2] = {};
};

}  // namespace ck::attention
