// INT8 flash attention on mma.sync. Four warps take kQueryBlocks query blocks, and loop over the KV blocks. Dense
// attention without a bias takes two, which halves the reads from L2 and from shared memory.
#include "attention/kv_block_list.cuh"
#include "attention/read_problem.h"
#include "attention/warp_rows.cuh"
#include "binding/launch_mma.cuh"
#include "core/cp_async.cuh"
#include "core/mma.cuh"

namespace ck::attention {
namespace {

constexpr int kThreads = 4 * kWarpSize;

// Turing has no cp.async, so a second pipeline stage would only cost occupancy.
constexpr int stages_on(int arch) { return arch >= 800 ? 2 : 1; }
constexpr int smem_bytes(int head_dim, int q, int arch) {
  return (q + 2 * stages_on(arch)) * kBlockSize * head_dim + 2 * sizeof(KeyBlockMeta) +
         (q == 1 ? sizeof(KvBlockList) : 0);
}
static_assert(smem_bytes(256, 1, 750) <= kTuringSmemBytes && smem_bytes(256, 1, 800) <= kRtxSmemBytes);

constexpr int kStages = stages_on(CK_CUDA_ARCH);

template <int kBytes>
CK_DEVICE void copy_bytes(uint32_t target, const void* source) {
  const int q = threadIdx.x * kChunkBytes;
  const auto* const chunks = static_cast<const uint8_t*>(source) + q;
#pragma unroll
  for (int pass = 0; pass < kBytes; pass += kThreads * kChunkBytes) {
    if (pass + kThreads * kChunkBytes > kBytes && q + pass >= kBytes) break;
    if constexpr (kStages > 1) {
      cp_async(target + q + pass, chunks + pass);
    } else {
      *static_cast<uint4*>(__cvta_shared_to_generic(target + q + pass)) =
          __ldg(reinterpret_cast<const uint4*>(chunks + pass));
    }
  }
}

// Each ldmatrix takes 16 rows by 32 bytes of head_dim.
template <int kHeadDim, int kQueryBlocks>
CK_DEVICE void gemm_qk(ShiftedScores<1> (&shifted)[kQueryBlocks][1], uint32_t queries, uint32_t keys) {
  constexpr int kChunks = kHeadDim / kChunkBytes;
  const int lane = threadIdx.x % kWarpSize;
  queries += chunk_offset(threadIdx.x / kWarpSize * 16 + lane % 16, lane / 16, kChunks);
  keys += chunk_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2, kChunks);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    uint32_t a[kQueryBlocks][4], b[4];
    limit_hoisting();
#pragma unroll
    for (int q = 0; q < kQueryBlocks; ++q) ldmatrix_x4(a[q], queries + q * kBlockBytes<kHeadDim> + chunk * kTileBytes);
#pragma unroll
    for (int tile = 0; tile < 8; tile += 2) {
      ldmatrix_x4(b, keys + (tile * kChunks + chunk) * kTileBytes);
#pragma unroll
      for (int i = 0; i < 2 * kQueryBlocks; ++i) {
        mma(int8_t{}, shifted[i / 2][0].scores[tile + i % 2], a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
      }
    }
  }
}

template <int kHeadDim, int kQueryBlocks>
CK_DEVICE void gemm_pv(WarpRows<kHeadDim, kQueryBlocks == 1> (&rows)[kQueryBlocks],
                       const Probs<1> (&probs)[kQueryBlocks], const StepWeights (&weights)[kQueryBlocks],
                       uint32_t values) {
  // Chosen so that ptxas of both CUDA 12.9 and 13.0 spills nothing.
  constexpr int kPause = kQueryBlocks == 1 || CK_CUDA_ARCH < 1000 ? kHeadDim / 16 : 3;
  values += weights[kQueryBlocks - 1].zero;
#pragma unroll
  for (int tile = 0; tile < kHeadDim / 8; ++tile) {
    uint32_t b[4];
    if (tile % 4 == 0) limit_hoisting();
    if (kHeadDim * kQueryBlocks == 256 && tile == kPause) limit_reordering(weights[0].zero);
    ldmatrix_x4(b, values + threadIdx.x % kWarpSize * kChunkBytes + 4 * tile * kTileBytes);
#pragma unroll
    for (int q = 0; q < kQueryBlocks; ++q) {
      int32_t mma_acc[4] = {};
      mma(uint8_t{}, mma_acc, probs[q].words[0], b[0], b[1]);
      mma(uint8_t{}, mma_acc, probs[q].words[1], b[2], b[3]);
      rows[q].softmax.add(tile, mma_acc, weights[q]);
    }
  }
}

// RTX cards lack the shared memory for three thread blocks per SM at head_dim 128.
template <int kHeadDim, int kQueryBlocks>
constexpr int kMinBlocksPerSm = kQueryBlocks == 1 && kHeadDim == 64 ? 3 : 1;

template <int kHeadDim, int kQueryBlocks>
__global__ void __launch_bounds__(kThreads, kMinBlocksPerSm<kHeadDim, kQueryBlocks>)
    attention_kernel(const __grid_constant__ Problem problem) {
  constexpr int kBytes = kBlockBytes<kHeadDim>;
  constexpr bool kIsDense = kQueryBlocks > 1;
  extern __shared__ __align__(128) uint8_t shared[];
  auto* const staged_meta = reinterpret_cast<KeyBlockMeta*>(shared + (kQueryBlocks + 2 * kStages) * kBytes);
  auto& block_list = *reinterpret_cast<KvBlockList*>(staged_meta + 2);
  const int per_head = (problem.queries.count + kQueryBlocks - 1) / kQueryBlocks;
  const int head = blockIdx.x / per_head,
            first = problem.in_launch_order(blockIdx.x % per_head, per_head) * kQueryBlocks;
  const int reached = problem.key_blocks_reached(head, first + kQueryBlocks - 1);
  const int selected = kIsDense ? reached : min(reached, block_list.build(problem, head, first, 0));
  const int kv_count = selected + (kIsDense ? 0 : problem.extra.count), first_key_block = problem.first_key_block(head);
  const auto stage_of = [&](uint32_t kv_index) {
    return smem_address(shared) + (kQueryBlocks + kv_index % kStages * 2) * kBytes;
  };
  const auto issue_load = [&](uint32_t kv_index) {
    if (!kIsDense && kv_index > 0 && kv_index % KvBlockList::kWindow == 0)
      block_list.build(problem, head, first, kv_index);
    const auto source = kIsDense ? KvBlockPointers<kHeadDim>::of(problem.keys, first_key_block + kv_index)
                                 : KvBlockPointers<kHeadDim>::of(kv_index >= selected ? problem.extra : problem.keys,
                                                                 block_list.at(kv_index));
    copy_bytes<kBytes>(stage_of(kv_index), source.keys);
    copy_bytes<kBytes>(stage_of(kv_index) + kBytes, source.values);
    copy_bytes<sizeof(KeyBlockMeta)>(smem_address(&staged_meta[kv_index % kStages]), source.meta);
    if constexpr (kStages > 1) cp_async_commit();
  };
  if (kStages > 1 && kv_count > 0) issue_load(0);
  WarpRows<kHeadDim, !kIsDense> rows[kQueryBlocks];
#pragma unroll
  for (int q = 0; q < kQueryBlocks; ++q)
    rows[q].start(problem, head, min(first + q, problem.queries.count - 1), shared + q * kBytes);

#pragma unroll 1
  for (int kv_index = 0; kv_index < kv_count; ++kv_index) {
    if constexpr (kStages > 1) {
      cp_async_wait<0>();
      __syncthreads();
      if (kv_index + 1 < kv_count) issue_load(kv_index + 1);
    } else {
      __syncthreads();
      issue_load(kv_index);
      __syncthreads();
    }
    ShiftedScores<1> shifted[kQueryBlocks][1];
#pragma unroll
    for (int q = 0; q < kQueryBlocks; ++q) shifted[q][0].reset();
    gemm_qk<kHeadDim>(shifted, smem_address(shared), stage_of(kv_index));
    const KeyBlockInfo infos[][1] = {{KeyBlockInfo::of(staged_meta[kv_index % kStages], kv_index >= selected)}};
    Probs<1> probs[kQueryBlocks];
    StepWeights weights[kQueryBlocks];
#pragma unroll
    for (int q = 0; q < kQueryBlocks; ++q) {
      rows[q].shift_scores(problem, infos, shifted[q]);
      probs[q].compute(shifted[q][0]);
      weights[q] = rows[q].softmax.weigh(probs[q]);
    }
    gemm_pv<kHeadDim, kQueryBlocks>(rows, probs, weights, stage_of(kv_index) + kBytes);
  }
#pragma unroll
  for (int q = 0; q < kQueryBlocks; ++q) {
    if (first + q < problem.queries.count) rows[q].epilogue(problem);
  }
}

struct AttentionLaunch {
  Problem problem;
  Codes queries;

  Plan plan() const { return {"mma", "int8_attention_mma"}; }

  template <int kHeadDim, int kQueryBlocks>
  void start(Stream stream) const {
    launch_mma(attention_kernel<kHeadDim, kQueryBlocks>, queries.heads * ceil_div(queries.blocks, kQueryBlocks),
               kThreads, stream, problem, [](int arch) { return smem_bytes(kHeadDim, kQueryBlocks, arch); });
  }

  void operator()(Stream stream) const {
    const bool two_query_blocks = problem.is_dense() && !problem.bias.data && queries.blocks > 1;
    dispatch_head_dim(queries.head_dim, [&](auto head_dim) {
      two_query_blocks ? start<head_dim(), head_dim() == 256 ? 1 : 2>(stream) : start<head_dim(), 1>(stream);
    });
  }
};

void int8_attention_mma(Call& call) {
  Problem problem = {};
  const Codes queries = read_problem(call, problem);
  call.run(AttentionLaunch{problem, queries});
}

const Binding kBinding("int8_attention_mma", int8_attention_mma);

}  // namespace
}  // namespace ck::attention
