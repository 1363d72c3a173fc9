// What the attention kernels of both tiers compute, and all of their work but the copies and the products.
//
// A block of queries attends to the chosen blocks of keys, then to some extra blocks, and to a tail that is summed
// already. Dense attention is the case in which all blocks are chosen and there is nothing else.
#pragma once

#include "attention/quad_row.cuh"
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
  QueryBlocks queries;  // without codes, the kernel makes them from the next two
  Tokens float_queries;
  float factor;
  KeyBlocks keys;
  const float* extremes;
  int first_head;          // of the float tensors and `bias`; every other tensor starts there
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
  DType dtype;  // of the float tensors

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

// The blocks of keys that one block of queries meets, in order, and so many at a time. It lies in shared memory.
class Itinerary {
 public:
  static constexpr int kWindow = 256;

  // Four warps list the window that starts at `first_visit`, and learn how many blocks are chosen in all.
  CK_DEVICE int list(const Problem& problem, int head, int block, int first_visit) {
    head = opaque(head), block = opaque(block);
    const int thread = opaque(threadIdx.x), lane = thread % kWarp, own_bit = thread / kWarp * 8;
    const int words = (problem.keys.count + 31) / 32;
    const int64_t first_word = int64_t{head * problem.queries.count + block} * words;
    const int first_block = problem.first_key_block(head);
    int chosen = 0;
#pragma unroll 1
    for (int start = 0; start < words; start += kWarp) {
      const int word = start + lane, spare = max(0, 32 * (word + 1) - problem.keys.count);
      const uint32_t bits =
          word >= words ? 0 : (problem.chosen ? problem.chosen[first_word + word] : ~0u) & ~0u >> spare;
      int through = __popc(bits);
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const int before = __shfl_up_sync(0xffffffffu, through, distance);
        if (lane >= distance) through += before;
      }
      uint32_t place = chosen + through - __popc(bits >> own_bit) - first_visit;
#pragma unroll 1
      for (uint32_t own = bits & 0xffu << own_bit; own != 0; own &= own - 1, ++place) {
        if (place < kWindow) blocks_[place] = first_block + 32 * word + __ffs(own) - 1;
      }
      chosen += __shfl_sync(0xffffffffu, through, kWarp - 1);
    }
    const int first_extra = head * problem.extra_head_stride + block / 2 * problem.extra_pair_stride;
#pragma unroll
    for (int first = 0; first < kWindow; first += 4 * kWarp) {
      const int extra = first_visit + first + thread - chosen;
      if (extra >= 0 && extra < problem.extra.count) blocks_[first + thread] = first_extra + extra;
    }
    __syncthreads();
    return chosen;
  }

  // An index among all blocks of keys, or all extra ones.
  CK_DEVICE int at(uint32_t visit) const { return blocks_[visit % kWindow]; }

 private:
  int blocks_[kWindow];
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

// The codes of v reach a little beyond its range, and so perhaps beyond that of float16.
template <class T, int N>
CK_DEVICE void store_results(T* target, const Floats<N>& results) {
  store_floats(target, std::is_same_v<T, Float16> ? saturate<T>(results, FLT_MAX) : results);
}

// A warp's 16 queries.
template <int kDim, bool kTakesBias = true>
class WarpRows {
 public:
  Softmax<kDim> softmax;

  // Leaves the rows' codes in `codes`, which has room for the whole block.
  CK_DEVICE void start(const Problem& problem, int head, int block, uint8_t* codes) {
    head_ = head, block_ = block;
    if (problem.queries.codes) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        QuadRow<kDim>::copy_codes(codes, problem.queries.codes + index(problem) * kBlockBytes<kDim>, row(half));
        scales_[half] = problem.queries.scales[index(problem) * kBlockRows + row(half)];
      }
      return;
    }
    QuadRow<kDim> rows[2];
    if (problem.dtype == DType::kFloat32) {
      load<float>(problem, rows);
    } else {
      problem.dtype == DType::kFloat16 ? load<Float16>(problem, rows) : load<BFloat16>(problem, rows);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) scales_[half] = rows[half].store_query(codes, row(half), problem.factor);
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
        float values[8][4];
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
    if (problem.dtype == DType::kFloat32) return store<float>(problem);
    problem.dtype == DType::kFloat16 ? store<Float16>(problem) : store<BFloat16>(problem);
  }

 private:
  static CK_DEVICE int row(int half) { return threadIdx.x / kWarp % 4 * 16 + half * 8 + threadIdx.x % kWarp / 4; }
  static CK_DEVICE int column(int tile, int i) { return 8 * tile + threadIdx.x % 4 * 2 + i; }
  CK_DEVICE int64_t index(const Problem& problem) const { return int64_t{head_} * problem.queries.count + block_; }

  template <class T>
  CK_DEVICE void load(const Problem& problem, QuadRow<kDim> (&rows)[2]) const {
    const Tokens& q = problem.float_queries;
    const int live = q.live_in(block_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t offset =
          q.offset(problem.first_head + head_, min(block_ * kBlockRows + row(half), q.positions - 1));
      rows[half].load(static_cast<const T*>(q.data) + offset, row(half) < live ? q.channels : 0);
    }
  }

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
          store_results(target + column(tile, 0), Floats<2>{sums[2 * half], sums[2 * half + 1]});
      }
    }
  }

  static CK_DEVICE bool has_bias(const Problem& problem, const Visit& visit) {
    return kTakesBias && (visit.is_extra ? problem.extra_bias : problem.bias.data);
  }

  CK_DEVICE void add_bias(const Problem& problem, float (*exponents)[4], const Visit& visit) const {
    const Bias& bias = problem.bias;
    const int own_head = opaque(head_), block = opaque(block_), head = problem.first_head + own_head;
    const int columns = visit.is_extra ? problem.extra.count * kBlockRows : bias.columns;
    // A block's facts come from memory, so they may not lead past the bias.
    const int start = min(max(visit.first_column, 0), columns) + column(0, 0);
    const int live = min(visit.live - column(0, 0), columns - start);
    const auto add = [&](auto element) {
      using T = decltype(element);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        limit_hoisting();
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
