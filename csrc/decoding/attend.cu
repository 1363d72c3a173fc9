// Four rows attend to a part of a cache without matrix units. A key is spread over neighbouring lanes, each of which
// keeps its channels of the rows.
#include "core/reduce.cuh"
#include "decoding/problem.cuh"

namespace ck::decoding {
namespace {

constexpr int kThreads = 128, kRows = 4, kRun = Heads::kRun, kLeastLanes = 4;

struct Params : Problem {
  int lanes;
};

template <class T>
CK_DEVICE Floats<kRun> decode(const Pack<T, kRun>& pack, const Grid& grid) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return grid.decode(pack);
  } else {
    return pack.decode();
  }
}

// One row's softmax over the keys that a group of lanes has met.
struct Row : Weighted {
  Floats<kRun> query = {};
  int end = 0;

  CK_DEVICE float score(const Floats<kRun>& key, int lanes) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kRun; ++j) sum = fmaf(query[j], key[j], sum);
    return reduce_lanes(sum, lanes, Sum{});
  }
};

// Joins the groups of lanes.
CK_DEVICE void write_part(const Params& params, const Share& share, Row (&rows)[kRows]) {
  __shared__ float peaks[kRows][kThreads / kLeastLanes], totals[kRows][kThreads / kLeastLanes];
  __shared__ __align__(16) float sums[kRows][kThreads * kRun];
  const Parts& parts = params.parts;
  const int groups = kThreads / params.lanes, group = threadIdx.x / params.lanes;
  const bool leads = threadIdx.x % params.lanes == 0;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (leads) peaks[r][group] = rows[r].peak;
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    float peak = -FLT_MAX;
#pragma unroll 1
    for (int other = 0; other < groups; ++other) peak = fmaxf(peak, peaks[r][other]);
    rows[r].raise_peak(peak);
    store_floats(&sums[r][threadIdx.x * kRun], rows[r].sums);
    if (leads) totals[r][group] = rows[r].total;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < share.rows * parts.channels; i += kThreads) {
    const int r = i / parts.channels, channel = i % parts.channels;
    float sum = 0, total = 0, peak = -FLT_MAX;
#pragma unroll 1
    for (int other = 0; other < groups; ++other) {
      sum += sums[r][other * params.lanes * kRun + channel], total += totals[r][other];
      peak = fmaxf(peak, peaks[r][other]);
    }
    const int64_t part = share.part(r);
    parts.sums[part * parts.channels + channel] = sum;
    if (channel == 0) parts.scales[part] = make_float2(peak, total);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) attend_kernel(const Params params) {
  constexpr int kKeys = sizeof(T) == 4 ? 2 : 4;
  const int channels = params.parts.channels, channel = threadIdx.x % params.lanes * kRun;
  const int groups = kThreads / params.lanes, tile = groups * kKeys;
  const bool has_channels = channel < channels;
  const Share share(params, tile, 1);

  Row rows[kRows];
  int end = 0;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (r >= share.rows) continue;
    if (has_channels)
      rows[r].query = AnyFloats{params.q.data, params.q_dtype}.load<kRun>(share.query_offset(r) + channel);
    rows[r].end = share.end_for(r);
    end = max(end, rows[r].end);
  }

  const T* const keys = share.first_slot<T>(params.k) + channel;
  const T* const values = share.first_slot<T>(params.v) + channel;
  Grid key_grid = {}, value_grid = {};
#pragma unroll 1
  for (int start = share.begin; start < end; start += tile) {
    if (std::is_same_v<T, int8_t> && has_channels && (start == share.begin || start % kPageRows == 0)) {
      key_grid = Grid::load(share.grid(params.k_grids, start) + channel, channels);
      value_grid = Grid::load(share.grid(params.v_grids, start) + channel, channels);
    }
    const int first = start + threadIdx.x / params.lanes;
    Pack<T, kRun> key[kKeys] = {}, value[kKeys] = {};
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      // An unused slot may hold NaN, which a weight of zero would not remove.
      const int slot = first + i * groups;
      if (!has_channels || slot >= end) continue;
      key[i] = Pack<T, kRun>::load(keys + slot * params.k.row_stride);
      value[i] = Pack<T, kRun>::load(values + slot * params.v.row_stride);
    }
    float scores[kRows][kKeys];
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const Floats<kRun> decoded = decode(key[i], key_grid);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float score = rows[r].score(decoded, params.lanes) * params.scale;
        scores[r][i] = first + i * groups < rows[r].end ? score : -INFINITY;
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float peak = rows[r].peak;
#pragma unroll
      for (int i = 0; i < kKeys; ++i) peak = fmaxf(peak, scores[r][i]);
      rows[r].raise_peak(peak);
    }
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const Floats<kRun> decoded = decode(value[i], value_grid);
#pragma unroll
      for (int r = 0; r < kRows; ++r) rows[r].add(scores[r][i], decoded);
    }
  }
  write_part(params, share, rows);
}

struct Launch {
  Params params;

  Plan plan() const { return {"simt", "split_cache"}; }
  void operator()(Stream stream) const {
    const auto start = [&](auto element) {
      launch(attend_kernel<decltype(element)>, params.blocks(), kThreads, stream, params);
    };
    params.cache_dtype == DType::kInt8 ? start(int8_t{}) : with_float_type(params.cache_dtype, start);
  }
};

void attend_in_parts(Call& call) {
  Params params = {Problem::read(call, [](const auto&...) {}), 0};
  params.set_block_rows(kRows);
  const int runs = params.parts.channels / kRun;
  params.lanes = static_cast<int>(next_power_of_two(runs < kLeastLanes ? kLeastLanes : runs));
  call.run(Launch{params});
}

const Binding kBinding("attend_in_parts", attend_in_parts);

}  // namespace
}  // namespace ck::decoding
