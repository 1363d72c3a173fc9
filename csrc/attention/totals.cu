// From the statistics of blocks to those of heads. A thread block takes 32 channels of one head.
#include <cfloat>

#include "attention/arguments.h"
#include "core/reduce.cuh"

namespace ck::attention {
namespace {

constexpr int kParts = 16, kThreads = kParts * kWarp;

struct Params {
  float* of_blocks;
  int blocks, dim;
  float *of_heads, *variances;
};

class Column {
 public:
  const int64_t head;
  const int channel;

  CK_DEVICE explicit Column(const Params& params)
      : head(blockIdx.x / (params.dim / kWarp)),
        channel(blockIdx.x % (params.dim / kWarp) * kWarp + threadIdx.x % kWarp),
        blocks_(params.blocks) {}

  CK_DEVICE bool writes() const { return threadIdx.x < kWarp; }

  // Of `term(index among all blocks)`, in a fixed order. Every thread gets the result.
  template <class Term, class Combine>
  CK_DEVICE float reduce(float result, Term term, Combine combine) const {
    __shared__ float partials[kParts][kWarp];
#pragma unroll 4
    for (int block = threadIdx.x / kWarp; block < blocks_; block += kParts)
      result = combine(result, term(head * blocks_ + block));
    partials[threadIdx.x / kWarp][threadIdx.x % kWarp] = result;
    __syncthreads();
    result = partials[0][threadIdx.x % kWarp];
#pragma unroll
    for (int part = 1; part < kParts; ++part) result = combine(result, partials[part][threadIdx.x % kWarp]);
    __syncthreads();
    return result;
  }

 private:
  const int blocks_;
};

__global__ void __launch_bounds__(kThreads) centre_kernel(const Params params) {
  const Column column(params);
  const auto mean = [&](int64_t index) -> float& { return params.of_blocks[index * params.dim + column.channel]; };
  const float centre = column.reduce(0.0f, mean, Sum{}) / params.blocks;
  if (column.writes()) params.of_heads[column.head * params.dim + column.channel] = centre;
  if (!params.variances) return;
  const auto square = [&](int64_t index) {
    const float centred = mean(index) -= centre;
    return centred * centred;
  };
  const float variance = column.reduce(0.0f, square, Sum{}) / params.blocks;
  if (column.writes()) params.variances[column.head * params.dim + column.channel] = variance;
}

// On the coarse lattice of 16-bit floats, rounding can have a bias that no length of row averages away. So a range that
// holds zero grows a little: to put zero on a code, which treats both signs alike, and to steps that make no ties.
__global__ void __launch_bounds__(kThreads) span_kernel(const Params params) {
  const Column column(params);
  const auto largest = [&](int side) {
    const auto extreme = [&](int64_t index) {
      return params.of_blocks[(2 * index + side) * params.dim + column.channel];
    };
    return column.reduce(-FLT_MAX, extreme, [](float a, float b) { return a > b || a != a ? a : b; });
  };
  float below = largest(0), above = largest(1);
  if (const float step = (above + below) / 253.9f; below > 0.0f && above > 0.0f && step > 0.0f) {
    const float steps = ceilf(below / step);
    below = steps * step, above = (255.0f - steps) * step;
  }
  float* const extremes = params.of_heads + 2 * column.head * params.dim + column.channel;
  if (column.writes()) extremes[0] = below, extremes[params.dim] = above;
}

void run(Call& call, const char* name, void (*kernel)(Params), const BlockStatistics& blocks, float* of_heads,
         float* variances) {
  const Params params = {blocks.data, static_cast<int>(blocks.blocks), static_cast<int>(blocks.dim), of_heads,
                         variances};
  call.run(Launch<Params>{{"simt", name}, kernel, blocks.heads * blocks.dim / kWarp, kThreads, params});
}

// With variances, the means are centred too.
void centre_keys(Call& call) {
  const auto means = BlockStatistics::read(call, "means", 1);
  float* const centres = read_floats(call, "centres", {means.heads, means.dim});
  float* const variances = call.skip_none() ? nullptr : read_floats(call, "variances", {means.heads, means.dim});
  run(call, "centre_keys", centre_kernel, means, centres, variances);
}

void span_values(Call& call) {
  const auto blocks = BlockStatistics::read(call, "block_extremes", 2);
  run(call, "span_values", span_kernel, blocks, read_floats(call, "extremes", {blocks.heads, 2, blocks.dim}), nullptr);
}

const Binding kBindings[] = {{"centre_keys", centre_keys}, {"span_values", span_values}};

}  // namespace
}  // namespace ck::attention
