// INT8 flash attention on wgmma. A warpgroup takes one query block. Two to four of them share an SM, so that the
// softmax of one overlaps the GEMMs of the others.
#include "attention/read_problem.h"
#include "attention/sm90/loaders.cuh"
#include "attention/warp_rows.cuh"

namespace ck::attention {
namespace {

// Advances a shared-memory descriptor by one wgmma's K: 32 bytes.
constexpr int kDescKStep = 2 * kTileBytes / 16;

// An FP8 product of constants, which sets an accumulator to kRoundingMagic at no cost in instructions. It has the shape
// of the INT8 products that follow, and so is ordered before them.
class MagicOperand {
 public:
  // As e5m2 this byte is 2^12, and as e4m3 1.5 * 2^6. 32 products make 1.5 * 2^23.
  CK_DEVICE void fill() {
    if (const int word = threadIdx.x % kWarpgroupSize; word < 2 * kTileBytes / 4) words_[word] = 0x6c6c6c6cu;
  }

  template <int kTiles>
  CK_DEVICE void issue(int32_t (&scores)[kTiles][4]) const {
    const uint64_t same_rows = smem_desc_no_swizzle(smem_address(words_), 0);
    wgmma_e5m2_e4m3(scores, same_rows, same_rows);
  }

 private:
  alignas(kTileBytes) uint32_t words_[2 * kTileBytes / 4];
};

template <int kHeadDim, int kTiles>
CK_DEVICE void issue_qk(int32_t (&scores)[kTiles][4], const MagicOperand& magic, const uint8_t* queries,
                        const Stage<kHeadDim>& stage) {
  const uint64_t a = smem_desc_no_swizzle(smem_address(queries), 8 * kHeadDim);
  const uint64_t b = smem_desc_no_swizzle(smem_address(stage.keys), 8 * kHeadDim);
  wgmma_fence();
  magic.issue(scores);
#pragma unroll
  for (int k = 0; k < kHeadDim / 32; ++k) wgmma(int8_t{}, scores, a + k * kDescKStep, b + k * kDescKStep, true);
  wgmma_commit();
}

// In pieces of one step by at most 128 channels.
template <class Loader, int kHeadDim, int kBlocks, int kSteps>
CK_DEVICE void gemm_pv(Softmax<kHeadDim>& softmax, Probs<kBlocks> (&probs)[kSteps], const Stage<kHeadDim>& stage,
                       const Loader& loader, int stage_index, uint32_t zero) {
  constexpr int kChannels = kHeadDim < 128 ? kHeadDim : 128, kParts = kHeadDim / kChannels;
  int32_t mma_acc[kChannels / 8][4];
  StepWeights weights;
#pragma unroll
  for (int piece = 0; piece < kSteps * kParts; ++piece) {
    const int step = piece / kParts, part = piece % kParts;
    auto& words = probs[step].words;
    // With two steps, the registers do not allow this during PV.
    if (kSteps > 1) weights = softmax.weigh(probs[step]);
    const uint64_t first = smem_desc_no_swizzle(
        smem_address(stage.values[step * kBlocks]) + part * kChannels * kBlockSize, 8 * kBlockSize);
    fence_operand(words);
    wgmma_fence();
    // If ptxas knew that this overwrites the last piece's accumulator, it would keep both in registers.
    piece == 0 ? wgmma_overwrite(uint8_t{}, mma_acc, words[0], first)
               : wgmma(uint8_t{}, mma_acc, words[0], first, zero);
#pragma unroll
    for (int k = 1; k < 2 * kBlocks; ++k)
      wgmma(uint8_t{}, mma_acc, words[k], first + k / 2 * kBlockBytes<kHeadDim> / 16 + k % 2 * kDescKStep, true);
    wgmma_commit();
    if (part == 0 && kSteps == 1) weights = softmax.weigh(probs[step]);
    wgmma_wait<0>();
    fence_operand(mma_acc), fence_operand(words);
    if (piece == kSteps * kParts - 1) loader.consumer_release(stage_index);
#pragma unroll
    for (int tile = 0; tile < kChannels / 8; ++tile) softmax.add(part * (kChannels / 8) + tile, mma_acc[tile], weights);
  }
}

template <class Loader>
__global__ void __launch_bounds__(Loader::kWarpgroups* kWarpgroupSize,
                                  warpgroups_per_sm(Loader::kHeadDim) / Loader::kWarpgroups)
    attention_kernel(const __grid_constant__ Params params) {
  constexpr int kHeadDim = Loader::kHeadDim, kBlocks = Loader::kBlocksPerStep, kSteps = Loader::kBlocks / kBlocks;
  extern __shared__ __align__(128) uint8_t smem[];
  __shared__ MagicOperand magics[Loader::kWarpgroups];
  const Problem& problem = params.problem;
  Loader loader(params, *reinterpret_cast<typename Loader::SharedStorage*>(smem));
  if (!loader.has_block()) return;
  WarpRows<kHeadDim, true, Loader::kIsDense> rows;
  rows.start(problem, loader.head, loader.block, loader.queries());
  MagicOperand& magic = magics[warp_index() / kWarpsPerWarpgroup];
  magic.fill();
  fence_async_proxy();
  loader.sync();

#pragma unroll 1
  for (int index = 0; index * Loader::kBlocks < loader.kv_count(); ++index) {
    const Stage<kHeadDim>& stage = loader.consumer_wait(index);
    int32_t scores[8 * Loader::kBlocks][4];
    issue_qk(scores, magic, loader.queries(), stage);
    loader.prefetch(index);
    // If the last stage lacks its second block, the stale bytes there are masked.
    KeyBlockInfo infos[kSteps][kBlocks] = {};
#pragma unroll
    for (int i = 0; i < Loader::kBlocks; ++i) {
      if (const int kv_index = index * Loader::kBlocks + i; i == 0 || kv_index < loader.kv_count())
        infos[i / kBlocks][i % kBlocks] = KeyBlockInfo::of(stage.meta[i], loader.is_extra(kv_index));
    }
    const bool is_unmasked = rows.is_unmasked(problem, infos);
    wgmma_wait<0>();
    fence_operand(scores);
    if (kBlocks > 1 && index == 0) rows.weigh_first_key_apart(problem, infos[0][0], scores[0], stage.values[0]);
    ShiftedScores<kBlocks> shifted[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 32 * kBlocks; ++i)
        shifted[step].scores[i / 4][i % 4] = scores[8 * kBlocks * step + i / 4][i % 4];
    }
    is_unmasked ? rows.scale_scores(infos, shifted) : rows.mask_scores(problem, infos, shifted);
    Probs<kBlocks> probs[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) probs[step].compute(shifted[step]);
    gemm_pv(rows.softmax, probs, stage, loader, index, params.zero);
  }
  rows.epilogue(problem);
}

template <class Loader>
void run(Call& call, const Params& params, int64_t thread_blocks) {
  call.run(Launch<Params>{{"sm90", "int8_attention_sm90"},
                          attention_kernel<Loader>,
                          thread_blocks,
                          Loader::kWarpgroups * kWarpgroupSize,
                          params,
                          sizeof(typename Loader::SharedStorage)});
}

void int8_attention_sm90(Call& call) {
  const int64_t num_sms = call.integer("num_sms", 1, 4096);
  Params params = {};
  const Codes queries = read_problem(call, params.problem);
  dispatch_head_dim(queries.head_dim, [&](auto head_dim) {
    if (!params.problem.is_dense()) return run<SparseLoader<head_dim()>>(call, params, queries.heads * queries.blocks);
    params.schedule = DenseSchedule::plan(queries.heads, queries.blocks, warpgroups_per_sm(head_dim()), num_sms);
    run<DenseLoader<head_dim()>>(call, params, params.schedule.thread_blocks);
  });
}

const Binding kBinding("int8_attention_sm90", int8_attention_sm90);

}  // namespace
}  // namespace ck::attention
