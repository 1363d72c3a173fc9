// INT8 flash attention on mma.sync. Four warps take kQueryBlocks query blocks, and loop over the KV blocks. Dense
// attention without a bias takes two, which halves the reads from L2 and from shared memory.
#include "attention/kv_block_cursor.cuh"
#include "attention/read_problem.h"
#include "attention/warp_rows.cuh"
#include "binding/launch_mma.cuh"
#include "core/cp_async.cuh"
#include "core/mma.cuh"

namespace ck::attention {
namespace {

constexpr int kThreads = 4 * kWarpSize;

// Two stages of K and V, where two thread blocks per SM have room for them. With one query block that is three, if Q
// stays in registers, which Blackwell's would spill. A single stage loads V and the next K each during half a step.
// Turing has no cp.async.
__host__ __device__ constexpr bool is_async_on(int arch) { return arch >= 800; }
__host__ __device__ constexpr int stages_on(int arch, int head_dim, int q) {
  return is_async_on(arch) && head_dim < (q == 1 && arch >= 1000 ? 128 : 256) ? 2 : 1;
}
__host__ __device__ constexpr bool holds_queries_on(int arch, int head_dim, int q) {
  return q == 1 && stages_on(arch, head_dim, q) == 2;
}
constexpr int smem_bytes(int head_dim, int q, int arch) {
  return (q * !holds_queries_on(arch, head_dim, q) + 2 * stages_on(arch, head_dim, q)) * kBlockSize * head_dim;
}
static_assert(smem_bytes(256, 1, 750) <= kTuringSmemBytes && smem_bytes(256, 1, 800) <= kRtxSmemBytes);
static_assert(blocks_per_sm(kTuring, kThreads, smem_bytes(128, 2, kTuring)) >= 2 &&
              blocks_per_sm(kRtx, kThreads, smem_bytes(128, 2, kRtx)) >= 2 &&
              blocks_per_sm(kRtx, kThreads, smem_bytes(128, 1, kRtx)) >= 3);

constexpr bool kIsAsync = is_async_on(CK_CUDA_ARCH);

template <int kBytes>
CK_DEVICE void copy_bytes(uint32_t target, const void* source) {
  const int own = opaque(threadIdx.x) * kChunkBytes;
  const auto* const chunks = static_cast<const uint8_t*>(source) + own;
#pragma unroll
  for (int pass = 0; pass < kBytes; pass += kThreads * kChunkBytes) {
    if constexpr (kIsAsync) {
      cp_async(target + own + pass, chunks + pass);
    } else {
      *static_cast<uint4*>(__cvta_shared_to_generic(target + own + pass)) =
          __ldg(reinterpret_cast<const uint4*>(chunks + pass));
    }
  }
}

// A warp's Q, from registers if it is held, or else from shared memory. Each ldmatrix takes 16 rows by 32 bytes.
template <int kHeadDim, bool kIsHeld>
class QueryFragments {
 public:
  CK_DEVICE explicit QueryFragments(uint32_t codes) : codes_(codes) {
    if constexpr (kIsHeld) sync_warp();
#pragma unroll
    for (int chunk = 0; chunk < kChunks * kIsHeld; chunk += 2) load(held_[chunk / 2], 0, chunk);
  }

  CK_DEVICE void get(uint32_t (&a)[4], int q, int chunk) const {
    if constexpr (kIsHeld) {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = held_[chunk / 2][i];
    } else {
      load(a, q, chunk);
    }
  }

 private:
  static constexpr int kChunks = kHeadDim / kChunkBytes;

  CK_DEVICE void load(uint32_t (&a)[4], int q, int chunk) const {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t own = codes_ + chunk_offset(threadIdx.x / kWarpSize * 16 + lane % 16, lane / 16, kChunks);
    ldmatrix_x4(a, own + q * kBlockBytes<kHeadDim> + chunk * kTileBytes);
  }

  uint32_t codes_, held_[kChunks / 2][4];
};

template <int kHeadDim, int kQueryBlocks, bool kIsHeld>
CK_DEVICE void gemm_qk(ShiftedScores<1> (&shifted)[kQueryBlocks][1], const QueryFragments<kHeadDim, kIsHeld>& queries,
                       uint32_t keys) {
  constexpr int kChunks = kHeadDim / kChunkBytes;
  const int lane = threadIdx.x % kWarpSize;
  keys += chunk_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2, kChunks);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    uint32_t a[kQueryBlocks][4], b[4];
    limit_hoisting();
#pragma unroll
    for (int q = 0; q < kQueryBlocks; ++q) queries.get(a[q], q, chunk);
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

template <int kHeadDim, int kQueryBlocks, bool kTakesBias>
CK_DEVICE void gemm_pv(WarpRows<kHeadDim, kTakesBias> (&rows)[kQueryBlocks], const Probs<1> (&probs)[kQueryBlocks],
                       const StepWeights (&weights)[kQueryBlocks], uint32_t values) {
  // Chosen so that ptxas of both CUDA 12.9 and 13.0 spills nothing.
  constexpr bool kIsTight = kQueryBlocks > 1 ? CK_CUDA_ARCH < 800 || CK_CUDA_ARCH >= 1000
                                             : kHeadDim == 128 && !kTakesBias && CK_CUDA_ARCH / 100 != 10;
  constexpr int kPause = kIsTight ? 4 : kHeadDim / 16;
  values += weights[kQueryBlocks - 1].zero;
#pragma unroll
  for (int tile = 0; tile < kHeadDim / 8; ++tile) {
    uint32_t b[4];
    if (tile % 4 == 0) limit_hoisting();
    if (kHeadDim >= (kTakesBias ? 256 : 128) && tile > 0 && tile % kPause == 0)
      limit_reordering(kQueryBlocks > 1 ? warp_any(weights[0].zero) : weights[0].zero);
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

// As many as the registers allow. Turing's shared memory allows no more than two at head_dim 128.
template <int kHeadDim, int kQueryBlocks, bool kTakesBias>
constexpr int kMinBlocksPerSm = kQueryBlocks == 1 && kHeadDim <= (kIsAsync && !kTakesBias ? 128 : 64) ? 3 : 1;

template <int kHeadDim, int kQueryBlocks, bool kTakesBias>
__global__ void __launch_bounds__(kThreads, kMinBlocksPerSm<kHeadDim, kQueryBlocks, kTakesBias>)
    attention_kernel(const __grid_constant__ Problem problem) {
  constexpr int kBytes = kBlockBytes<kHeadDim>, kStages = stages_on(CK_CUDA_ARCH, kHeadDim, kQueryBlocks);
  constexpr bool kIsDense = kQueryBlocks > 1, kHoldsQueries = holds_queries_on(CK_CUDA_ARCH, kHeadDim, kQueryBlocks);
  extern __shared__ __align__(128) uint8_t shared[];
  const int per_head = (problem.queries.count + kQueryBlocks - 1) / kQueryBlocks;
  const int head = blockIdx.x / per_head,
            first = problem.in_launch_order(blockIdx.x % per_head, per_head) * kQueryBlocks;
  // The shuffle tells the compiler that the loop is warp-uniform.
  const int reached = shuffle_idx(problem.key_blocks_reached(head, first + kQueryBlocks - 1), 0);
  const int end = reached + (kIsDense ? 0 : problem.extra.count), first_key_block = problem.first_key_block(head);
  const int first_extra = problem.first_extra_block(head, first);
  KvBlockCursor cursor(problem, head, first, reached);
  const auto stage_of = [&](uint32_t step) {
    return smem_address(shared) + (kHoldsQueries ? 0 : kQueryBlocks * kBytes) + step % kStages * 2 * kBytes;
  };
  const auto source_of = [&](int position) {
    const bool is_extra = !kIsDense && position >= reached;
    return KvBlockPointers<kHeadDim>::of(is_extra ? problem.extra : problem.keys,
                                         opaque((is_extra ? first_extra - reached : first_key_block) + position));
  };
  const auto load = [&](uint32_t step, int position, bool keys, bool values) {
    if (kIsAsync && position >= end) return;
    const auto source = source_of(position);
    if (keys) copy_bytes<kBytes>(stage_of(step), source.keys);
    if (values) copy_bytes<kBytes>(stage_of(step) + kBytes, source.values);
  };
  const auto await_loads = [] {
    if constexpr (kIsAsync) cp_async_commit(), cp_async_wait<0>();
    __syncthreads();
  };
  int position = kIsDense ? 0 : cursor.after(problem, -1);
  if constexpr (kIsAsync) load(0, position, true, kStages > 1);
  // Queries that go on into registers borrow the second stage.
  uint8_t* const query_codes = shared + 2 * kHoldsQueries * kBytes;
  WarpRows<kHeadDim, kTakesBias> rows[kQueryBlocks];
#pragma unroll
  for (int q = 0; q < kQueryBlocks; ++q)
    rows[q].start(problem, head, min(first + q, problem.queries.count - 1), query_codes + q * kBytes);
  const QueryFragments<kHeadDim, kHoldsQueries> queries(smem_address(query_codes));

#pragma unroll 1
  for (int step = 0; position < end; ++step, position += kIsDense) {
    // Before the barrier, where there are registers for it.
    const int next = kHoldsQueries ? cursor.after(problem, position) : 0;
    KeyBlockInfo infos[1][1];
    const auto read_info = [&] {
      infos[0][0] = KeyBlockInfo::of(*source_of(position).meta, !kIsDense && position >= reached);
    };
    if constexpr (kHoldsQueries) read_info();
    await_loads();
    if constexpr (kStages > 1) {
      if constexpr (kIsDense) load(step + 1, position + 1, true, true);
    } else {
      load(step, position, !kIsAsync, true);
      if constexpr (!kIsAsync) await_loads();
    }
    if constexpr (!kHoldsQueries) read_info();
    ShiftedScores<1> shifted[kQueryBlocks][1];
#pragma unroll
    for (int q = 0; q < kQueryBlocks; ++q) shifted[q][0].reset();
    gemm_qk(shifted, queries, stage_of(step));
    if constexpr (!kIsDense) position = kHoldsQueries ? next : cursor.after(problem, position);
    // Here, and not right after the barrier, issuing the loads fills the wait for the scores.
    if constexpr (kStages > 1 && !kIsDense) load(step + 1, position, true, true);
    // One branch for all query blocks lets their chains of shuffles overlap.
    if (!warp_any(!rows[0].is_unmasked(problem, infos))) {
#pragma unroll
      for (int q = 0; q < kQueryBlocks; ++q) rows[q].scale_scores(infos, shifted[q]);
    } else {
#pragma unroll
      for (int q = 0; q < kQueryBlocks; ++q) rows[q].mask_scores(problem, infos, shifted[q]);
    }
    if constexpr (kIsAsync && kStages == 1) {
      await_loads();
      load(step + 1, position, true, false);
    }
    Probs<1> probs[kQueryBlocks];
    StepWeights weights[kQueryBlocks];
#pragma unroll
    for (int q = 0; q < kQueryBlocks; ++q) probs[q].compute(shifted[q][0]);
#pragma unroll
    for (int q = 0; q < kQueryBlocks; ++q) weights[q] = rows[q].softmax.weigh(probs[q]);
    gemm_pv(rows, probs, weights, stage_of(step) + kBytes);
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

  template <int kHeadDim, int kQueryBlocks, bool kTakesBias>
  void start(Stream stream) const {
    launch_mma(attention_kernel<kHeadDim, kQueryBlocks, kTakesBias>,
               queries.heads * ceil_div(queries.blocks, kQueryBlocks), kThreads, stream, problem,
               [](int arch) { return smem_bytes(kHeadDim, kQueryBlocks, arch); });
  }

  void operator()(Stream stream) const {
    dispatch_head_dim(queries.head_dim, [&](auto head_dim) {
      if constexpr (head_dim() < 256) {
        const bool has_bias = problem.bias.data || problem.extra_bias;
        if (!has_bias && problem.is_dense()) return start<head_dim(), 2, false>(stream);
        if (!has_bias) return start<head_dim(), 1, head_dim() != 128>(stream);
      }
      start<head_dim(), 1, true>(stream);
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
