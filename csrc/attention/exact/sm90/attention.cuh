// FlashAttention in float16 or bfloat16 on Hopper, as a persistent, warp-specialized kernel. One producer thread loads
// Q, K and V by TMA. Up to three consumer warpgroups take 64 queries each, so that the softmax of one overlaps the
// GEMMs of the others.
#pragma once

#include <cfloat>

#include "attention/exact/sm90/wgmma.cuh"
#include "core/divide.cuh"
#include "core/exponential.cuh"
#include "core/pack.cuh"
#include "core/quads.cuh"
#include "core/sm90/mbarrier.cuh"

namespace ck::exact_attention {

using namespace ck::sm90;

constexpr int kWarpgroupQueries = 64, kMaxConsumers = 3, kStepKeys = 128;
constexpr int kThreads = (kMaxConsumers + 1) * kWarpgroupSize;
// Shared memory holds rows in panels of this many channels: the width of the swizzle.
constexpr int kPanelChannels = kSwizzleBytes / 2, kSwizzleAlignment = 1024;

struct Params {
  TensorMap q, k, v;
  uint16_t* out;
  int64_t out_batch_stride, out_head_stride, out_row_stride;
  float* lse;   // or null
  float scale;  // positive, and for powers of 2
  int queries, keys, head_dim, consumers;
  bool is_causal;
  bool longest_first;  // the order of tiles, which otherwise come head by head
  uint32_t tiles;
  FastDivmod heads, gqa_group, all_heads, tiles_per_head;

  // How many keys some row of this range attends to.
  CK_DEVICE int keys_of(int first_row, int rows) const {
    return is_causal ? min(keys, min(queries, first_row + rows)) : keys;
  }
};

// The queries that a thread block's consumers take together.
struct Tile {
  int batch, head, row, steps;

  CK_DEVICE Tile(const Params& params, uint32_t index) {
    uint32_t position;
    if (params.longest_first) {
      const uint32_t flat_head = params.all_heads.divmod(index);
      position = params.tiles_per_head.divisor - 1 - index, index = flat_head;
    } else {
      position = params.tiles_per_head.divmod(index);
    }
    const int rows = params.consumers * kWarpgroupQueries;
    head = params.heads.divmod(index), batch = index, row = position * rows;
    steps = (params.keys_of(row, rows) + kStepKeys - 1) / kStepKeys;
  }
};

// Odd waves go backwards, which pairs long causal tiles with short ones: within the wave if the longest come first, and
// otherwise from the last head.
template <class Body>
CK_DEVICE void for_each_tile(const Params& params, Body body) {
#pragma unroll 1
  for (uint32_t wave = 0;; ++wave) {
    const bool is_odd = wave % 2;
    const uint32_t turn = wave * gridDim.x + (params.longest_first && is_odd ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (turn >= params.tiles) return;
    const uint32_t from_end = wave / 2 * gridDim.x + blockIdx.x;
    body(Tile(params, params.longest_first ? turn : is_odd ? params.tiles - 1 - from_end : from_end));
  }
}

// A ring buffer at a fixed place in shared memory, and one thread's position in it.
template <int kOffset, int kSlots, int kPanels, int kRows>
class Ring {
 public:
  static constexpr int kPanelBytes = kRows * kSwizzleBytes, kSlotBytes = kPanels * kPanelBytes;
  static constexpr int kEnd = kOffset + kSlots * kSlotBytes, kBarriersBytes = 2 * kSlots * Mbarrier::kBytes;

  CK_DEVICE Ring(uint32_t smem, uint32_t barriers) : smem_(smem), barriers_(barriers) {}

  CK_DEVICE void initialize(int consumers) const {
    for (int slot = 0; slot < kSlots; ++slot)
      barrier(slot).initialize(1), barrier(kSlots + slot).initialize(consumers * kWarpgroupSize / kWarpSize);
  }

  CK_DEVICE void produce(const TensorMap& map, int batch, int head, int row, int box_rows) {
    empty().wait(phase() ^ 1);
    full().arrive_expect_tx(kPanels * box_rows * kSwizzleBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      full().tma_load(address() + panel * kPanelBytes, map, batch, head, row, panel * kSwizzleBytes);
    ++count_;
  }

  // Returns the slot's address.
  CK_DEVICE uint32_t consumer_wait() const {
    full().wait(phase());
    return address();
  }

  CK_DEVICE void consumer_release() {
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) empty().arrive();
    ++count_;
  }

 private:
  CK_DEVICE uint32_t address() const { return smem_ + kOffset + count_ % kSlots * kSlotBytes; }
  CK_DEVICE uint32_t phase() const { return count_ / kSlots % 2; }
  CK_DEVICE Mbarrier barrier(uint32_t index) const { return Mbarrier(barriers_ + index * Mbarrier::kBytes); }
  CK_DEVICE Mbarrier full() const { return barrier(count_ % kSlots); }
  CK_DEVICE Mbarrier empty() const { return barrier(kSlots + count_ % kSlots); }

  uint32_t smem_, barriers_, count_ = 0;
};

// Q has two slots, so that the next tile's loads overlap this one's work. K and V take turns in the other ring.
template <int kHeadDim>
struct Pipeline {
  static constexpr int kPanels = (kHeadDim + kPanelChannels - 1) / kPanelChannels;
  using QRing = Ring<0, 2, kPanels, kMaxConsumers * kWarpgroupQueries>;
  using KvRing = Ring<QRing::kEnd, 8 / kPanels, kPanels, kStepKeys>;
  static constexpr int kSmemBytes = KvRing::kEnd + QRing::kBarriersBytes + KvRing::kBarriersBytes + kSwizzleAlignment;
  static_assert(kSmemBytes <= 227 * 1024);

  QRing q;
  KvRing kv;

  CK_DEVICE explicit Pipeline(uint32_t smem)
      : q(smem, smem + KvRing::kEnd), kv(smem, smem + KvRing::kEnd + QRing::kBarriersBytes) {}
};

// A lane's part of two rows, 8 apart, laid out as in core/mma.cuh.
template <class T, int kHeadDim>
class Rows {
 public:
  using QRing = typename Pipeline<kHeadDim>::QRing;
  using KvRing = typename Pipeline<kHeadDim>::KvRing;

  // Attends to the first kKeys of the next slots. With kIsMasked, row r sees only `visible[r]` of them.
  template <int kKeys, bool kIsMasked>
  CK_DEVICE void step(uint32_t queries, KvRing& kv, float scale, const int (&visible)[2]) {
    float scores[kKeys / 8][4];
    gemm_qk(scores, queries, kv.consumer_wait());
    kv.consumer_release();
    if constexpr (kIsMasked) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int limit = visible[i % 4 / 2] - static_cast<int>(threadIdx.x % 4 * 2);
        if (i / 4 * 8 + i % 2 >= limit) scores[i / 4][i % 4] = -INFINITY;
      }
    }
    uint32_t probs[kKeys / 16][4];
    online_softmax(scores, scale, probs);
    gemm_pv(probs, kv.consumer_wait());
    kv.consumer_release();
  }

  CK_DEVICE void store(const Params& params, const Tile& tile, int first_row) const {
    const int lane = threadIdx.x % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row + 8 * r;
      const float sum = quad_sum(row_sum_[r]), inverse = __fdividef(1.0f, sum);
      uint16_t* const out = params.out + tile.batch * params.out_batch_stride + tile.head * params.out_head_stride +
                            row * params.out_row_stride;
#pragma unroll
      for (int first = 0; first < kHeadDim / 8; first += 4) {
        Pack<uint16_t, 8> pack;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          pack.words[i] =
              Format<T>::from_floats(acc_[first + i][2 * r] * inverse, acc_[first + i][2 * r + 1] * inverse);
        quad_transpose(pack.words);
        const int channel = 8 * (first + lane);
        if (row < params.queries && channel < params.head_dim) pack.store(out + channel);
      }
      if (params.lse && row < params.queries && lane == 0) {
        const int64_t flat_head = tile.batch * params.heads.divisor + tile.head;
        params.lse[flat_head * params.queries + row] = (row_max_[r] + __log2f(sum)) * (1 / kLog2E);
      }
    }
  }

 private:
  template <int kTiles>
  static CK_DEVICE void gemm_qk(float (&scores)[kTiles][4], uint32_t queries, uint32_t keys) {
    const uint64_t a = smem_desc_swizzle128(queries), b = smem_desc_swizzle128(keys);
    wgmma_fence();
    wgmma_overwrite(T{}, scores, a, b);
#pragma unroll
    for (int channel = 16; channel < kHeadDim; channel += 16) {
      const int panel = channel / kPanelChannels, byte = channel % kPanelChannels * 2;
      wgmma(T{}, scores, a + (panel * QRing::kPanelBytes + byte) / 16, b + (panel * KvRing::kPanelBytes + byte) / 16,
            true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(scores);
  }

  template <int kTiles>
  CK_DEVICE void online_softmax(float (&scores)[kTiles][4], float scale, uint32_t (&probs)[kTiles / 2][4]) {
    const Floats<2> factors = make_floats<2>([&](int r) {
      float even = scores[0][2 * r], odd = scores[0][2 * r + 1];
#pragma unroll
      for (int tile = 1; tile < kTiles; ++tile)
        even = fmaxf(even, scores[tile][2 * r]), odd = fmaxf(odd, scores[tile][2 * r + 1]);
      const float old_max = row_max_[r];
      row_max_[r] = fmaxf(old_max, quad_max(fmaxf(even, odd)) * scale);
      return fast_exp2(old_max - row_max_[r]);
    });
    row_sum_[0] *= factors[0], row_sum_[1] *= factors[1];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int r = i % 2;
      float &even = scores[i / 2][2 * r], &odd = scores[i / 2][2 * r + 1];
      even = fast_exp2(fmaf(even, scale, -row_max_[r])), odd = fast_exp2(fmaf(odd, scale, -row_max_[r]));
      row_sum_[r] += even + odd;
    }
#pragma unroll
    for (int i = 0; i < kHeadDim / 2; ++i) acc_[i / 4][i % 4] *= factors[i % 4 / 2];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i)
      probs[i / 4][i % 4] = Format<T>::from_floats(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
  }

  template <int kFragments>
  CK_DEVICE void gemm_pv(uint32_t (&probs)[kFragments][4], uint32_t values) {
    const uint64_t b = smem_desc_mn_major(values, KvRing::kPanelBytes);
    fence_operand(acc_), fence_operand(probs);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < 16 * kFragments; key += 16)
      wgmma_mn_major(T{}, acc_, probs[key / 16], b + key * kSwizzleBytes / 16);
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(acc_), fence_operand(probs);
  }

  float acc_[kHeadDim / 8][4] = {}, row_max_[2] = {-FLT_MAX, -FLT_MAX}, row_sum_[2] = {};
};

template <int kHeadDim>
CK_DEVICE void producer(const Params& params, Pipeline<kHeadDim> pipeline) {
  for_each_tile(params, [&](const Tile& tile) {
    pipeline.q.produce(params.q, tile.batch, tile.head, tile.row, params.consumers * kWarpgroupQueries);
    uint32_t kv_head = tile.head;
    params.gqa_group.divmod(kv_head);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      pipeline.kv.produce(params.k, tile.batch, kv_head, step * kStepKeys, kStepKeys);
      pipeline.kv.produce(params.v, tile.batch, kv_head, step * kStepKeys, kStepKeys);
    }
  });
}

template <class T, int kHeadDim>
CK_DEVICE void consumer(const Params& params, Pipeline<kHeadDim> pipeline, int warpgroup) {
  for_each_tile(params, [&](const Tile& tile) {
    const int first_row = tile.row + warpgroup * kWarpgroupQueries;
    const int keys = first_row < params.queries ? params.keys_of(first_row, kWarpgroupQueries) : 0;
    const uint32_t queries = pipeline.q.consumer_wait() + warpgroup * kWarpgroupQueries * kSwizzleBytes;
    int steps = 0;
    if (keys > 0) {
      Rows<T, kHeadDim> rows;
      // Only the last step needs a mask: the diagonal of 64 queries lies within one step.
      const int unmasked = params.is_causal ? min(keys, first_row) : keys;
#pragma unroll 1
      for (; steps < unmasked / kStepKeys; ++steps)
        rows.template step<kStepKeys, false>(queries, pipeline.kv, params.scale, {});
      const int row = first_row + threadIdx.x % kWarpgroupSize / kWarpSize * 16 + threadIdx.x % kWarpSize / 4;
      if (const int done = steps * kStepKeys, left = keys - done; left > 0) {
        const int visible[] = {params.keys_of(row, 1) - done, params.keys_of(row + 8, 1) - done};
        left > 96   ? rows.template step<128, true>(queries, pipeline.kv, params.scale, visible)
        : left > 64 ? rows.template step<96, true>(queries, pipeline.kv, params.scale, visible)
        : left > 32 ? rows.template step<64, true>(queries, pipeline.kv, params.scale, visible)
                    : rows.template step<32, true>(queries, pipeline.kv, params.scale, visible);
        ++steps;
      }
      rows.store(params, tile, row);
    }
    pipeline.q.consumer_release();
    // The slots that only other warpgroups need.
#pragma unroll 1
    for (int slot = 2 * steps; slot < 2 * tile.steps; ++slot)
      pipeline.kv.consumer_wait(), pipeline.kv.consumer_release();
  });
}

template <class T, int kHeadDim>
__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ Params params) {
  extern __shared__ uint8_t unaligned[];
  const Pipeline<kHeadDim> pipeline((smem_address(unaligned) + kSwizzleAlignment - 1) / kSwizzleAlignment *
                                    kSwizzleAlignment);
  if (threadIdx.x == 0) {
    pipeline.q.initialize(params.consumers), pipeline.kv.initialize(params.consumers);
    fence_async_proxy();
  }
  __syncthreads();

  // The shuffle tells the compiler that it is warp-uniform.
  const int warpgroup = __shfl_sync(0xffffffffu, threadIdx.x / kWarpgroupSize, 0);
  if (warpgroup == kMaxConsumers) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (threadIdx.x % kWarpgroupSize == 0) producer(params, pipeline);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    if (warpgroup < params.consumers) consumer<T>(params, pipeline, warpgroup);
  }
}

}  // namespace ck::exact_attention
