// Quantizes Q, K and V to the blocks of attention/layout.cuh. A thread block takes one block of one head.
#pragma once

#include <cfloat>

#include "attention/attended.cuh"
#include "attention/quad_row.cuh"
#include "core/ordered.cuh"
#include "core/quads.cuh"

namespace ck::attention {

constexpr int kQuantizeThreads = 4 * kBlockSize;

struct BlockGrid {
  Tokens x;
  Attended attended;
  int heads, blocks;
};

// Heads vary fastest, since their tokens are often adjacent in memory.
struct BlockCoord {
  HeadTokens tokens;
  int head, block, length;
  int64_t index;  // among all blocks

  CK_DEVICE BlockCoord(const BlockGrid& grid, const Tokens& x, int number)
      : tokens(x, grid.attended, number % grid.heads),
        head(tokens.head),
        block(number / grid.heads),
        length(tokens.block_length(block)),
        index(int64_t{head} * grid.blocks + block) {}

  CK_DEVICE int position(int row) const { return block * kBlockSize + row; }
  CK_DEVICE bool is_live(int row) const { return row < length && tokens.is_attended(position(row)); }

  // The quad's row, or zeros. Returns whether it is live.
  template <class T, int kHeadDim>
  CK_DEVICE bool load_quad_row(QuadRow<kHeadDim>& x) const {
    const bool live = is_live(threadIdx.x / 4);
    x.load(live ? tokens.row<T>(position(threadIdx.x / 4)) : nullptr, live ? tokens.x.head_dim : 0);
    return live;
  }
};

// Reduces each channel over a block's live rows. A thread holds 8 channels of some of them.
template <class T, int kHeadDim, int kThreads>
class BlockColumns {
 public:
  CK_DEVICE explicit BlockColumns(const BlockCoord& coord) : length_(coord.length) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const bool is_live = coord.is_live(row(i));
      rows_[i] = coord.tokens.load<T>(is_live, coord.position(row(i)), channel());
      live_ |= uint32_t{is_live} << i;
    }
  }

  // With `weights`, the weighted sums instead.
  CK_DEVICE void store_means(float* means, const float* weights) const {
    __shared__ __align__(16) float partials[kParts][kHeadDim];
    Floats<kVec> sums = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float weight = weights && live_ >> i & 1 ? weights[row(i)] : 1.0f;
      sums = make_floats<kVec>([&](int j) { return fmaf(weight, rows_[i].to_floats()[j], sums[j]); });
    }
    store_floats(&partials[part()][channel()], sums);
    __syncthreads();
    for (int c = threadIdx.x; c < kHeadDim; c += kThreads) {
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < kParts; ++i) sum += partials[i][c];
      means[c] = weights ? sum : sum / max(length_, 1);
    }
  }

  // Widens a head's `value_bounds`. A max does not depend on the order of the blocks.
  CK_DEVICE void merge_bounds(uint32_t* bounds) const {
    __shared__ __align__(16) uint32_t partials[kParts][2 * kHeadDim];
    Floats<kVec> sums = {}, negated_mins = make_floats<kVec>([](int) { return -FLT_MAX; }), maxes = negated_mins;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (!(live_ >> i & 1)) continue;
      const Floats<kVec> x = rows_[i].to_floats();
#pragma unroll
      for (int j = 0; j < kVec; ++j)
        sums[j] += x[j], negated_mins[j] = fmaxf(negated_mins[j], -x[j]), maxes[j] = fmaxf(maxes[j], x[j]);
    }
    Pack<uint32_t, kVec> below, above;
#pragma unroll
    for (int j = 0; j < kVec; ++j) {
      // The sum keeps a NaN that fmaxf ignores.
      below.words[j] = ordered(negated_mins[j]), above.words[j] = sums[j] == sums[j] ? ordered(maxes[j]) : ~0u;
    }
    below.store(&partials[part()][kNegatedMin * kHeadDim + channel()]);
    above.store(&partials[part()][kMax * kHeadDim + channel()]);
    if (!__syncthreads_or(live_ != 0)) return;
    for (int c = threadIdx.x; c < 2 * kHeadDim; c += kThreads) {
      uint32_t bound = 0;
#pragma unroll
      for (int i = 0; i < kParts; ++i) bound = max(bound, partials[i][c]);
      atomicMax(bounds + c, bound);
    }
  }

 private:
  static constexpr int kParts = kThreads / (kHeadDim / kVec), kRows = kBlockSize / kParts;

  static CK_DEVICE int channel() { return threadIdx.x % (kHeadDim / kVec) * kVec; }
  static CK_DEVICE int part() { return threadIdx.x / (kHeadDim / kVec); }
  static CK_DEVICE int row(int i) { return i * kParts + part(); }

  Pack<T, kVec> rows_[kRows];
  uint32_t live_ = 0;
  int length_;
};

struct MeansParams {
  BlockGrid grid;
  float* means;          // (heads, blocks, head_dim)
  const float* weights;  // (heads, blocks, 64), for weighted sums in place of the means. May be null.
};

// Without a bound on the blocks, ptxas spills for Pascal.
template <class T, int kHeadDim>
__global__ void __launch_bounds__(kQuantizeThreads / 2, CK_CUDA_ARCH == 610 ? 1 : 0)
    block_means_kernel(const MeansParams params) {
  const BlockCoord coord(params.grid, params.grid.x, blockIdx.x);
  BlockColumns<T, kHeadDim, kQuantizeThreads / 2>(coord).store_means(
      params.means + coord.index * kHeadDim, params.weights ? params.weights + coord.index * kBlockSize : nullptr);
}

struct QueryParams {
  BlockGrid grid;
  QueryBlocks queries;
  float softmax_scale;
};

template <class T, int kHeadDim>
__global__ void __launch_bounds__(kQuantizeThreads) quantize_queries_kernel(const QueryParams params) {
  const BlockCoord coord(params.grid, params.grid.x, blockIdx.x);
  const int row = threadIdx.x / 4;
  QuadRow<kHeadDim> x;
  coord.load_quad_row<T>(x);
  const float scale =
      x.store_query(params.queries.codes + coord.index * kBlockBytes<kHeadDim>, row, params.softmax_scale);
  if (threadIdx.x % 4 == 0) params.queries.scales[coord.index * kBlockSize + row] = scale;
}

struct KeyParams {
  BlockGrid grid;
  uint8_t* codes;
  KeyBlockMeta* meta;
  const float* key_means;  // (heads, head_dim), subtracted to smooth K
  Tokens values;
  uint32_t* value_bounds;  // may be null
  float* value_means;      // (heads, blocks, head_dim). May be null.
};

// A second round of thread blocks takes the statistics of V, whose codes need the range of the whole head. V comes last
// so that `quantize_values_kernel` finds much of it in the cache.
template <class T, int kHeadDim>
__global__ void __launch_bounds__(kQuantizeThreads) quantize_keys_kernel(const KeyParams params) {
  if (const int number = static_cast<int>(blockIdx.x) - params.grid.heads * params.grid.blocks; number >= 0) {
    const BlockCoord coord(params.grid, params.values, number);
    const BlockColumns<T, kHeadDim, kQuantizeThreads> values(coord);
    if (params.value_bounds) values.merge_bounds(params.value_bounds + int64_t{coord.head} * kValueBounds * kHeadDim);
    if (params.value_means) values.store_means(params.value_means + coord.index * kHeadDim, nullptr);
    return;
  }
  const BlockCoord coord(params.grid, params.grid.x, blockIdx.x);
  const int row = threadIdx.x / 4;
  QuadRow<kHeadDim> x;
  if (coord.load_quad_row<T>(x)) x.add(params.key_means + int64_t{coord.head} * kHeadDim, -1.0f);
  x.hadamard();
  __shared__ float amaxes[kQuantizeThreads / kWarpSize][4];
  float amax = x.amax(8);
  if (threadIdx.x % 8 == 0) amaxes[threadIdx.x / kWarpSize][scale_group(row)] = amax;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kQuantizeThreads / kWarpSize; ++warp) amax = AbsMax{}(amax, amaxes[warp][scale_group(row)]);
  KeyBlockMeta& meta = params.meta[coord.index];
  if (threadIdx.x < kWarpSize && threadIdx.x % 8 == 0) meta.scales[scale_group(row)] = amax * (1.0f / 127.0f);
  if (threadIdx.x == 0) {
    const int live_blocks = coord.tokens.kept ? max(coord.tokens.positions - 1, 0) / kBlockSize + 1 : 0;
    *reinterpret_cast<int4*>(&meta.length) =
        make_int4(coord.length, coord.position(0), live_blocks, coord.tokens.is_unbiased());
  }
  x.store_codes(params.codes + coord.index * kBlockBytes<kHeadDim>, row, amax);
}

struct ValueParams {
  BlockGrid grid;
  uint8_t* codes;
  const uint32_t* value_bounds;
  float* value_ranges;  // (heads, 2, head_dim): the value of code 0, negated, and that of code 255
};

// Inputs in 16-bit floats lie on a coarse lattice, where rounding can have a bias that no sequence length averages
// away. So a range that contains zero grows a little: to put zero on a code, which treats both signs alike, and to a
// scale that makes no ties.
CK_DEVICE float2 value_range(uint32_t below, uint32_t above) {
  if (above == 0) return make_float2(0.0f, 0.0f);
  const float negated_min = unordered(below), range_max = unordered(above),
              step = (range_max + negated_min) * (1 / 253.9f);
  if (!(negated_min > 0.0f && range_max > 0.0f && step > 0.0f)) return make_float2(negated_min, range_max);
  const float steps = ceilf(__fdividef(negated_min, step));
  return make_float2(unfused_mul(steps, step), unfused_mul(255.0f - steps, step));
}

// A thread takes 8 channels of the 4 keys that make a word, and a quad transposes them to store 16 bytes each.
template <class T, int kHeadDim>
__global__ void __launch_bounds__(2 * kHeadDim) quantize_values_kernel(const ValueParams params) {
  // From the end, which the cache still holds.
  const BlockCoord coord(params.grid, params.grid.x, params.grid.heads * params.grid.blocks - 1 - blockIdx.x);
  const int quad_lane = threadIdx.x % 4, channel = threadIdx.x / 4 % (kHeadDim / kVec) * kVec,
            chunk = threadIdx.x / (kHeadDim / 2);
  Pack<T, kVec> keys[4];
  bool is_live[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = key_at(chunk * kChunkBytes + 4 * quad_lane + i);
    is_live[i] = coord.is_live(row);
    keys[i] = coord.tokens.load<T>(is_live[i], coord.position(row), channel);
  }
  __shared__ __align__(16) float offsets[kHeadDim], factors[kHeadDim], fills[kHeadDim];
  if (const int c = threadIdx.x; c < kHeadDim) {
    const uint32_t* const bounds = params.value_bounds + int64_t{coord.head} * kValueBounds * kHeadDim + c;
    const float2 range = value_range(bounds[kNegatedMin * kHeadDim], bounds[kMax * kHeadDim]);
    offsets[c] = range.x, factors[c] = range.x + range.y > 1e-30f ? __fdividef(1.0f, range.x + range.y) : 0.0f;
    fills[c] = bounds[kFill * kHeadDim] ? unordered(bounds[kFill * kHeadDim]) : 0.0f;
    float* const ranges = params.value_ranges + int64_t{coord.head} * 2 * kHeadDim + c;
    if (coord.block == 0) ranges[0] = range.x, ranges[kHeadDim] = range.y;
  }
  __syncthreads();
  if (coord.tokens.has_flat_row()) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!is_live[i]) keys[i] = Pack<T, kVec>::from_floats(load_floats<kVec>(fills + channel));
    }
  }
  const auto negated_min = load_floats<kVec>(offsets + channel), to_unit = load_floats<kVec>(factors + channel);
  uint32_t words[2][4];
#pragma unroll
  for (int j = 0; j < kVec; ++j) {
    const auto code = [&](int i) {
      return __float_as_uint(
          fmaf(__saturatef((keys[i].to_floats()[j] + negated_min[j]) * to_unit[j]), 255.0f, kRoundingMagic));
    };
    words[j % 2][j / 2] = low_bytes(code(0), code(1), code(2), code(3));
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    quad_transpose(words[half]);
    const int offset = chunk_offset(channel + 2 * quad_lane + half, chunk, kBlockSize / kChunkBytes);
    *reinterpret_cast<uint4*>(params.codes + coord.index * kBlockBytes<kHeadDim> + offset) =
        make_uint4(words[half][0], words[half][1], words[half][2], words[half][3]);
  }
}

}  // namespace ck::attention
