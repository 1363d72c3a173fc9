// Copies single keys and their values into blocks of their own. A thread block makes one.
#include "attention/arguments.h"
#include "core/reduce.cuh"
#include "core/rounding.cuh"

namespace ck::attention {
namespace {

constexpr int kThreads = 4 * kBlockRows;

struct Params {
  KeyBlocks source, target;
  const int32_t* listed;  // 64 keys for each block of the target, and then -1
};

// The keys that come to share a scale get the largest of theirs.
template <int kDim>
__global__ void __launch_bounds__(kThreads) gather_kernel(const Params params) {
  constexpr int kChunks = kDim / kChunkBytes;
  __shared__ int keys[kBlockRows];
  __shared__ float scales[kBlockRows];
  const int64_t first_block = int64_t{blockIdx.x / params.target.count} * params.source.count;
  int key = -1;
  if (threadIdx.x < kBlockRows) {
    key = min(params.listed[int64_t{blockIdx.x} * kBlockRows + threadIdx.x], params.source.count * kBlockRows - 1);
    keys[threadIdx.x] = max(key, 0);
    scales[threadIdx.x] = key < 0 ? 0.0f : params.source.facts[first_block + key / kBlockRows].scales[scale_group(key)];
  }
  const int live = __syncthreads_count(key >= 0), row = threadIdx.x / 4;
  float scale = 0.0f;
#pragma unroll
  for (int i = 0; i < kBlockRows / 4; ++i)
    scale = MaxMagnitude{}(scale, scales[i / 2 * 8 + scale_group(row) * 2 + i % 2]);
  BlockFacts& facts = params.target.facts[blockIdx.x];
  if (threadIdx.x < kWarp && threadIdx.x % 8 == 0) facts.scales[scale_group(row)] = scale;
  if (threadIdx.x == 0) *reinterpret_cast<int4*>(&facts.live) = make_int4(live, 0, 0, 0);

  // What is not live counts for nothing, whatever its bytes are.
  const auto start_of = [&](int own) { return (first_block + keys[own] / kBlockRows) * kBlockBytes<kDim>; };
  const int64_t target = int64_t{blockIdx.x} * kBlockBytes<kDim>;
  const float shrink = scale > 0.0f ? scales[row] / scale : 0.0f;
  for (int chunk = threadIdx.x % 4; row < live && chunk < kChunks; chunk += 4) {
    auto codes = Pack<uint8_t, kChunkBytes>::load(params.source.keys + start_of(row) +
                                                  chunk_offset(keys[row] % kBlockRows, chunk, kChunks));
#pragma unroll
    for (uint32_t& word : codes.words) {
      const auto code = [&](int i) { return integer_bits(static_cast<int8_t>(word >> 8 * i) * shrink); };
      word = low_bytes(code(0), code(1), code(2), code(3));
    }
    codes.store(params.target.keys + target + chunk_offset(row, chunk, kChunks));
  }
  for (int index = threadIdx.x; index < (live + kChunkBytes - 1) / kChunkBytes * kDim; index += kThreads) {
    const int channel = index % kDim, chunk = index / kDim;
    Pack<uint8_t, kChunkBytes> codes = {};
#pragma unroll
    for (int i = 0; i < kChunkBytes; ++i) {
      const int own = key_at(chunk * kChunkBytes + i), position = value_position(keys[own] % kBlockRows);
      const int offset = chunk_offset(channel, position / kChunkBytes, 4) + position % kChunkBytes;
      codes.words[i / 4] |= uint32_t{params.source.values[start_of(own) + offset]} << i % 4 * 8;
    }
    codes.store(params.target.values + target + chunk_offset(channel, chunk, 4));
  }
}

void gather_keys(Call& call) {
  const Codes keys = Codes::read(call, "keys");
  const KeyBlocks source = read_key_blocks(call, keys, "facts", "values");
  const Codes extra = Codes::read(call, "extra_keys");
  if (extra.heads != keys.heads || extra.dim != keys.dim)
    throw WrongValue("extra_keys: must have the heads and channels of keys");
  const KeyBlocks target = read_key_blocks(call, extra, "extra_facts", "extra_values");
  const Tensor listed =
      call.tensor("listed").dtype_is(DType::kInt32).numel_is(extra.heads * extra.blocks * kBlockRows).packed();
  with_dim(keys.dim, [&](auto dim) {
    call.run(Launch<Params>{{"simt", "gather_keys"},
                            gather_kernel<dim()>,
                            extra.heads * extra.blocks,
                            kThreads,
                            {source, target, listed.as<int32_t>()}});
  });
}

const Binding kBinding("gather_keys", gather_keys);

}  // namespace
}  // namespace ck::attention
