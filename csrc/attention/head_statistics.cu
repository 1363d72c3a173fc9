// K's mean in each head, for smoothing K: from the blocks' means, or from a sample of the keys. A thread block takes 32
// channels of one head.
#include "attention/attended.cuh"
#include "core/ordered.cuh"

namespace ck::attention {
namespace {

constexpr int kParts = 16, kThreads = kParts * kWarpSize;

struct Params {
  float* of_blocks;
  int blocks, head_dim;
  float *of_heads, *variances;
};

class Column {
 public:
  const int64_t head;
  const int channel;

  CK_DEVICE explicit Column(const Params& params)
      : head(blockIdx.x / (params.head_dim / kWarpSize)),
        channel(blockIdx.x % (params.head_dim / kWarpSize) * kWarpSize + threadIdx.x % kWarpSize),
        blocks_(params.blocks) {}

  CK_DEVICE bool writes() const { return threadIdx.x < kWarpSize; }

  // Of `term(index among all blocks)`, in a fixed order. Every thread gets the result.
  template <class Term>
  CK_DEVICE float sum(Term term) const {
    float result = 0.0f;
    __shared__ float partials[kParts][kWarpSize];
#pragma unroll 4
    for (int block = threadIdx.x / kWarpSize; block < blocks_; block += kParts) result += term(head * blocks_ + block);
    partials[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize] = result;
    __syncthreads();
    result = partials[0][threadIdx.x % kWarpSize];
#pragma unroll
    for (int part = 1; part < kParts; ++part) result += partials[part][threadIdx.x % kWarpSize];
    __syncthreads();
    return result;
  }

 private:
  const int blocks_;
};

__global__ void __launch_bounds__(kThreads) smooth_k_kernel(const Params params) {
  const Column column(params);
  const auto mean = [&](int64_t index) -> float& { return params.of_blocks[index * params.head_dim + column.channel]; };
  const float head_mean = column.sum(mean) / params.blocks;
  if (column.writes()) params.of_heads[column.head * params.head_dim + column.channel] = head_mean;
  if (!params.variances) return;
  const auto square = [&](int64_t index) {
    const float centered = mean(index) -= head_mean;
    return centered * centered;
  };
  const float variance = column.sum(square) / params.blocks;
  if (column.writes()) params.variances[column.head * params.head_dim + column.channel] = variance;
}

constexpr int kSamples = 512, kLanesInRow = kWarpSize / kVec, kRowsAtOnce = kThreads / kLanesInRow;

struct SampleParams {
  Tokens keys, values;
  Attended attended;
  int head_dim;
  float* key_means;
  uint32_t* value_bounds;
};

// A thread adds up 8 channels of some rows.
class RowMean {
 public:
  template <class T>
  CK_DEVICE void add(const Pack<T, kVec>& row, bool is_live) {
    sums_ = make_floats<kVec>([&](int i) { return sums_[i] + row.to_floats()[i]; }), count_ += is_live;
  }

  // Of all threads' rows, in a fixed order, for channel `threadIdx.x % 32`. Zero without rows.
  CK_DEVICE float finish() const {
    __shared__ float partials[kParts][kLanesInRow][kVec + 1];
    const int lane = threadIdx.x % kWarpSize;
    __syncthreads();
#pragma unroll
    for (int i = 0; i <= kVec; ++i) {
      float sum = i < kVec ? sums_[i % kVec] : count_;
#pragma unroll
      for (int distance = kLanesInRow; distance < kWarpSize; distance *= 2) sum += shuffle_xor(sum, distance);
      if (lane < kLanesInRow) partials[threadIdx.x / kWarpSize][lane][i] = sum;
    }
    __syncthreads();
    float sum = 0.0f, count = 0.0f;
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      sum += partials[part][lane / kVec][lane % kVec], count += partials[part][0][kVec];
    return sum / fmaxf(count, 1.0f);
  }

 private:
  Floats<kVec> sums_ = {};
  float count_ = 0.0f;
};

// The sample has the first attended key of each of 512 runs. Also starts `value_bounds`.
template <class T>
__global__ void __launch_bounds__(kThreads) sample_keys_kernel(const SampleParams params) {
  const int slices = params.head_dim / kWarpSize, head = blockIdx.x / slices;
  const int first_channel = blockIdx.x % slices * kWarpSize, channel = first_channel + threadIdx.x % kLanesInRow * kVec;
  const int first_row = threadIdx.x / kLanesInRow;
  const HeadTokens keys(params.keys, params.attended, head), values(params.values, params.attended, head);
  const int run = (keys.positions + kSamples - 1) / kSamples;
  Pack<T, kVec> rows[kSamples / kRowsAtOnce];
  bool is_live[kSamples / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < kSamples / kRowsAtOnce; ++i) {
    int position = (i * kRowsAtOnce + first_row) * run;
    const int end = min(position + run, keys.positions);
    while (position < end && !keys.is_attended(position)) ++position;
    is_live[i] = position < end, rows[i] = keys.load<T>(is_live[i], position, channel);
  }
  RowMean sample;
#pragma unroll
  for (int i = 0; i < kSamples / kRowsAtOnce; ++i) sample.add(rows[i], is_live[i]);
  const float key_mean = sample.finish();

  // A query that weighs all keys alike needs the mean of the values that no other attends to, and no more of them.
  uint32_t below = 0, above = 0;
  if (values.has_flat_row()) {
    RowMean rest;
    bool has_rest = false;
#pragma unroll 4
    for (int position = first_row; position < values.positions; position += kRowsAtOnce) {
      const bool is_rest = !values.is_attended(position);
      rest.add(values.load<T>(is_rest, position, channel), is_rest), has_rest |= is_rest;
    }
    const float fill = round_to<T>(Floats<2>{rest.finish(), 0.0f})[0];
    if (__syncthreads_or(has_rest)) below = ordered(-fill), above = fill == fill ? ordered(fill) : ~0u;
  }
  if (threadIdx.x >= kWarpSize) return;
  const int own = first_channel + threadIdx.x, dim = params.head_dim;
  params.key_means[int64_t{head} * dim + own] = key_mean;
  uint32_t* const bounds = params.value_bounds + int64_t{head} * kValueBounds * dim + own;
  bounds[kNegatedMin * dim] = below, bounds[kMax * dim] = bounds[kFill * dim] = above;
}

// With `variances`, the head's mean is also subtracted from the blocks' means.
void smooth_k(Call& call) {
  const auto means = BlockStatistics::read(call, "means");
  float* const key_means = read_floats(call, "key_means", {means.heads, means.head_dim});
  float* const variances = call.skip_none() ? nullptr : read_floats(call, "variances", {means.heads, means.head_dim});
  const Params params = {means.data, static_cast<int>(means.blocks), static_cast<int>(means.head_dim), key_means,
                         variances};
  call.run(Launch<Params>{
      {"simt", "smooth_k"}, smooth_k_kernel, means.heads * means.head_dim / kWarpSize, kThreads, params});
}

void sample_keys(Call& call) {
  const Tensor k = call.tensor("k");
  SampleParams params = {};
  params.keys = tokens_in_order(k, 256), params.attended = Attended::read(call, k, params.keys);
  params.values = read_tokens_like(call, "v", k, params.keys);
  const int64_t heads = k.extent(3) * k.extent(2);
  params.head_dim = k.columns() <= 64 ? 64 : k.columns() <= 128 ? 128 : 256;
  params.key_means = read_floats(call, "key_means", {heads, params.head_dim});
  params.value_bounds = read_value_bounds(call, heads, params.head_dim);
  dispatch_float_type(k.dtype, [&](auto element) {
    call.run(Launch<SampleParams>{{"simt", "sample_keys"},
                                  sample_keys_kernel<decltype(element)>,
                                  heads * params.head_dim / kWarpSize,
                                  kThreads,
                                  params});
  });
}

const Binding kBindings[] = {{"smooth_k", smooth_k}, {"sample_keys", sample_keys}};

}  // namespace
}  // namespace ck::attention
