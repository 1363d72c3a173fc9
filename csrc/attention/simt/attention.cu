// INT8 flash attention for the cards without mma.sync. Four warps take a query block, and loop over the KV blocks.
#include "attention/kv_block_list.cuh"
#include "attention/query_rows.cuh"
#include "attention/read_problem.h"
#include "attention/simt/softmax.cuh"

namespace ck::attention {
namespace {

constexpr int kThreads = 4 * kWarpSize;

template <int kHeadDim>
struct SharedStorage {
  // At head_dim 256, V reuses K's buffer. That keeps within the 48 KB that any card has.
  static constexpr int kBuffers = kHeadDim == 256 ? 1 : 2;

  alignas(16) uint8_t queries[kBlockBytes<kHeadDim>], buffers[kBuffers][kBlockBytes<kHeadDim>];
  KvBlockList block_list;
};

template <int kHeadDim>
CK_DEVICE void copy_block(uint8_t* target, const uint8_t* source) {
#pragma unroll 4
  for (int pass = 0; pass < kBlockBytes<kHeadDim>; pass += kThreads * kChunkBytes) {
    const int offset = pass + threadIdx.x * kChunkBytes;
    Pack<uint8_t, kChunkBytes>::load(source + offset).store(target + offset);
  }
}

template <int kHeadDim>
class Query {
 public:
  using Softmax = TileSoftmax<kHeadDim>;
  Softmax softmax;

  CK_DEVICE Query(const Problem& problem, int head, int block) : problem_(problem), head_(head), block_(block) {}

  static CK_DEVICE int row() { return threadIdx.x / kWarpSize * kTileSize + tile_column(); }

  CK_DEVICE void add_bias(Scores& scores, const KeyBlockMeta& meta, bool is_extra) const {
    const Bias bias = is_extra ? problem_.bias_of_extra_keys() : problem_.bias;
    if (!bias.data) return;
    // The metadata comes from device memory, so it is clamped to the bounds of the bias.
    const int start = min(max(meta.first_column, 0), bias.columns) + Softmax::first_key();
    const int length = min(meta.length - Softmax::first_key(), bias.columns - start);
    const int64_t offset =
        start + (is_extra ? index() * bias.columns : problem_.bias_row(opaque(head_), block_, row()));
    const AnyFloats terms = {const_cast<void*>(bias.data), bias.dtype};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      float& score = scores[i / 4][i % 4];
      if (Softmax::key_step(i) >= length) continue;
      if (bias.dtype == DType::kUInt8) {
        score = static_cast<const uint8_t*>(bias.data)[offset + Softmax::key_step(i)] ? score : negative_infinity();
      } else {
        score = with_bias(score, terms.from_bits(terms.load_bits(offset + Softmax::key_step(i))));
      }
    }
  }

  CK_DEVICE void epilogue() const {
    const auto output_scales =
        OutputScales::of(softmax.row_max(), softmax.row_sum(), Softmax::kUnit, problem_.tail_of(index()));
    if (problem_.lse && Softmax::channel(0) == 0) problem_.lse[index() * kBlockSize + row()] = output_scales.lse;
    const Tokens& out = problem_.out;
    if (row() >= out.rows_to_store(block_)) return;
    const int64_t offset = out.offset(problem_.first_head + head_, block_ * kBlockSize + row());
    const float* const value_ranges = problem_.value_ranges + int64_t{head_ / problem_.gqa_group} * 2 * kHeadDim;
#pragma unroll
    for (int tile = 0; tile < kHeadDim / kTileSize; ++tile) {
      const int channel = Softmax::channel(tile);
      if (channel >= out.head_dim) continue;
      const auto load = [&](const float* vector) { return load_floats<kTileAcc>(vector + channel); };
      const auto negated_min = load(value_ranges), range_max = load(value_ranges + kHeadDim);
      const auto tail = problem_.tail_stats ? load(problem_.tail_acc + index() * kHeadDim) : Floats<kTileAcc>{};
      store(offset + channel, make_floats<kTileAcc>([&](int i) {
              const float normalized = dequantize_acc(softmax.acc[tile][i] * output_scales.acc_scale,
                                                      output_scales.sum_scale, negated_min[i], range_max[i]);
              return fmaf(tail[i], output_scales.tail_scale, normalized);
            }));
    }
  }

 private:
  CK_DEVICE int64_t index() const { return int64_t{head_} * problem_.queries.count + block_; }

  CK_DEVICE void store(int64_t offset, const Floats<kTileAcc>& results) const {
    void* const data = problem_.out.data;
    if (problem_.dtype == DType::kFloat32)
      return pack_results<float>(results).store(static_cast<float*>(data) + offset);
    if (problem_.dtype == DType::kFloat16)
      return pack_results<Float16>(results).store(static_cast<Float16*>(data) + offset);
    pack_results<BFloat16>(results).store(static_cast<BFloat16*>(data) + offset);
  }

  const Problem& problem_;
  const int head_, block_;
};

template <int kHeadDim>
__global__ void __launch_bounds__(kThreads, 2) attention_kernel(const Problem problem) {
  __shared__ SharedStorage<kHeadDim> shared;
  constexpr int kBuffers = SharedStorage<kHeadDim>::kBuffers;
  const int head = blockIdx.x / problem.queries.count, block = blockIdx.x % problem.queries.count;
  float scales[2];
  QueryRows<kHeadDim>::stage(problem, head, block, shared.queries, scales);
  const int quad = tile_column() % 8 * 4;
  const float upper = shuffle_idx(scales[0], quad), lower = shuffle_idx(scales[1], quad);
  const float scale = tile_column() < 8 ? upper : lower;
  const int selected = min(shared.block_list.build(problem, head, block, 0), problem.key_blocks_reached(head, block));
  Query<kHeadDim> query(problem, head, block);

#pragma unroll 1
  for (int kv_index = 0; kv_index < selected + problem.extra.count; ++kv_index) {
    __syncthreads();
    if (kv_index > 0 && kv_index % KvBlockList::kWindow == 0) shared.block_list.build(problem, head, block, kv_index);
    const bool is_extra = kv_index >= selected;
    const int index = shared.block_list.at(kv_index);
    const auto source = is_extra ? KvBlockPointers<kHeadDim>::of(problem.extra, index)
                                 : KvBlockPointers<kHeadDim>::of(problem.keys, index);
    copy_block<kHeadDim>(shared.buffers[0], source.keys);
    if (kBuffers > 1) copy_block<kHeadDim>(shared.buffers[kBuffers - 1], source.values);
    __syncthreads();
    Scores scores;
    query.softmax.score(scores, shared.queries, query.row(), scale, shared.buffers[0], *source.meta,
                        problem.visible_keys(block, query.row(), source.meta->first_column, source.meta->length));
    query.softmax.propagate_nan(scale, *source.meta);
    query.add_bias(scores, *source.meta, is_extra);
    if (kBuffers == 1) {
      __syncthreads();
      copy_block<kHeadDim>(shared.buffers[0], source.values);
      __syncthreads();
    }
    query.softmax.add(scores, shared.buffers[kBuffers - 1]);
  }
  query.epilogue();
}

void int8_attention_simt(Call& call) {
  Problem problem = {};
  const Codes queries = read_problem(call, problem);
  dispatch_head_dim(queries.head_dim, [&](auto head_dim) {
    call.run(Launch<Problem>{{"simt", "int8_attention_simt"},
                             attention_kernel<head_dim()>,
                             queries.heads * queries.blocks,
                             kThreads,
                             problem});
  });
}

const Binding kBinding("int8_attention_simt", int8_attention_simt);

}  // namespace
}  // namespace ck::attention
