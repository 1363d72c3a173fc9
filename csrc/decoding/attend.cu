// A few rows attend to a part of a cache. That is bound by memory, so there are no matrix units: a key is spread over
// neighbouring lanes, each of which keeps its channels of four rows.
#include "core/integer.h"
#include "core/reduce.cuh"
#include "decoding/parts.cuh"

namespace ck::decoding {
namespace {

constexpr int kThreads = 128, kRows = 4, kRun = Heads::kRun, kLeastLanes = 4;

struct Params {
  Parts parts;
  Heads q, k, v;
  DType q_dtype;
  const float *k_grids, *v_grids;  // of an int8 cache: (batch, heads, pages, middle or step, channels)
  Indices lengths;                 // none: all slots
  bool shares_length, causal;
  const uint32_t* mask;
  int kv_heads, capacity, lanes, rows_per_head, row_tiles;
  float scale;
};

template <class T>
struct Decoder {
  CK_DEVICE void enter_page(const float*, int64_t, int, int) {}
  CK_DEVICE Floats<kRun> operator()(const Pack<T, kRun>& pack) const { return pack.decode(); }
};

template <>
struct Decoder<int8_t> {
  Floats<kRun> middle = {}, step = {};

  CK_DEVICE void enter_page(const float* grids, int64_t page, int channels, int channel) {
    middle = load_floats<kRun>(grids + 2 * page * channels + channel);
    step = load_floats<kRun>(grids + (2 * page + 1) * channels + channel);
  }

  // A code in the last byte of 2^23 is a float already, which spares the slow conversion unit.
  CK_DEVICE Floats<kRun> operator()(const Pack<int8_t, kRun>& pack) const {
    return make_floats<kRun>([&](int i) {
      const uint32_t bits = __byte_perm(pack.words[i / 4] ^ 0x80808080u, 0x4b000000u, 0x7440 + i % 4);
      return fmaf(__uint_as_float(bits) - (0x1p23f + 128), step[i], middle[i]);
    });
  }
};

// One row's softmax over the keys that a group of lanes has met.
struct Row {
  Floats<kRun> query = {}, sums = {};
  float peak = -FLT_MAX, total = 0;
  int end = 0;
  uint32_t mask = 0;

  CK_DEVICE bool sees(int slot) const { return slot < end && mask >> slot % 32 & 1; }

  CK_DEVICE float score(const Floats<kRun>& key, int lanes) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kRun; ++j) sum = fmaf(query[j], key[j], sum);
    return reduce_lanes(sum, lanes, Sum{});
  }

  CK_DEVICE void raise_peak(float to) {
    const float factor = power_of_two(peak - to);
    sums = make_floats<kRun>([&](int j) { return sums[j] * factor; });
    total *= factor, peak = to;
  }

  CK_DEVICE void add(float score, const Floats<kRun>& value) {
    const float weight = power_of_two(score - peak);
    sums = make_floats<kRun>([&](int j) { return fmaf(weight, value[j], sums[j]); });
    total += weight;
  }
};

// Joins the groups of lanes.
CK_DEVICE void write_part(const Params& params, Row (&rows)[kRows], int64_t first_row, int count, int split) {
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
  for (int i = threadIdx.x; i < count * parts.channels; i += kThreads) {
    const int r = i / parts.channels, channel = i % parts.channels;
    float sum = 0, total = 0, peak = -FLT_MAX;
#pragma unroll 1
    for (int other = 0; other < groups; ++other) {
      sum += sums[r][other * params.lanes * kRun + channel], total += totals[r][other];
      peak = fmaxf(peak, peaks[r][other]);
    }
    const int64_t part = (first_row + r) * parts.splits + split;
    parts.sums[part * parts.channels + channel] = sum;
    if (channel == 0) parts.scales[part] = make_float2(peak, total);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) attend_kernel(const Params params) {
  constexpr int kKeys = sizeof(T) == 4 ? 2 : 4;
  const Parts& parts = params.parts;
  // Blocks that read the same keys are neighbours, and so find them in the L2 cache.
  unsigned index = blockIdx.x;
  const auto next = [&](unsigned count) {
    const int digit = index % count;
    return index /= count, digit;
  };
  const int first_row = next(params.row_tiles) * kRows, head = next(params.kv_heads), split = next(parts.splits),
            batch = index;
  const int count = min(kRows, params.rows_per_head - first_row), channel = threadIdx.x % params.lanes * kRun;
  const bool has_channels = channel < parts.channels;

  const int64_t given = params.lengths.data ? params.lengths[params.shares_length ? 0 : batch] : params.capacity;
  const int length = static_cast<int>(min(max(given, int64_t{0}), int64_t{params.capacity}));
  // A tile's size is a power of two, so it lies within one page.
  const int groups = kThreads / params.lanes, tile = groups * kKeys;
  const int span = ((length + tile - 1) / tile + parts.splits - 1) / parts.splits * tile, begin = split * span;

  Row rows[kRows], any_row;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (r >= count) continue;
    const int step = (first_row + r) % parts.steps,
              own_head = (head * params.rows_per_head + first_row + r) / parts.steps;
    if (has_channels)
      rows[r].query =
          AnyFloats{params.q.data, params.q_dtype}.load<kRun>(params.q.offset(batch, own_head, step) + channel);
    rows[r].end = min(begin + span, params.causal ? length - parts.steps + 1 + step : length);
    rows[r].mask = params.mask ? params.mask[step] : ~0u;
    any_row.end = max(any_row.end, rows[r].end), any_row.mask |= rows[r].mask;
  }

  const T* const keys = static_cast<const T*>(params.k.data) + params.k.offset(batch, head, 0) + channel;
  const T* const values = static_cast<const T*>(params.v.data) + params.v.offset(batch, head, 0) + channel;
  Decoder<T> decode_key, decode_value;
#pragma unroll 1
  for (int start = begin; start < any_row.end; start += tile) {
    if (has_channels && (start == begin || start % kPageRows == 0)) {
      const int64_t page =
          (int64_t{batch} * params.kv_heads + head) * (params.capacity / kPageRows) + start / kPageRows;
      decode_key.enter_page(params.k_grids, page, parts.channels, channel);
      decode_value.enter_page(params.v_grids, page, parts.channels, channel);
    }
    const int first = start + threadIdx.x / params.lanes;
    Pack<T, kRun> key[kKeys] = {}, value[kKeys] = {};
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      // An unused slot may hold NaN, which a weight of zero would not remove.
      const int slot = first + i * groups;
      if (!has_channels || !any_row.sees(slot)) continue;
      key[i] = Pack<T, kRun>::load(keys + slot * params.k.row_stride);
      value[i] = Pack<T, kRun>::load(values + slot * params.v.row_stride);
    }
    float scores[kRows][kKeys];
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const Floats<kRun> decoded = decode_key(key[i]);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float score = rows[r].score(decoded, params.lanes) * params.scale;
        scores[r][i] = rows[r].sees(first + i * groups) ? score : -INFINITY;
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
      const Floats<kRun> decoded = decode_value(value[i]);
#pragma unroll
      for (int r = 0; r < kRows; ++r) rows[r].add(scores[r][i], decoded);
    }
  }
  write_part(params, rows, (int64_t{batch} * params.kv_heads + head) * params.rows_per_head + first_row, count, split);
}

struct Launch {
  Params params;
  DType dtype;

  Plan plan() const { return {"simt", "split_cache"}; }
  void operator()(Stream stream) const {
    const int64_t blocks = params.parts.batch * params.parts.splits * params.kv_heads * params.row_tiles;
    const auto start = [&](auto element) {
      launch(attend_kernel<decltype(element)>, blocks, kThreads, stream, params);
    };
    dtype == DType::kInt8 ? start(int8_t{}) : with_float_type(dtype, start);
  }
};

void attend_in_parts(Call& call) {
  Params params = {};
  const Parts& parts = params.parts = Parts::read(call);
  const Tensor q = call.tensor("q").floats().shape_is({parts.batch, parts.heads, parts.steps, parts.channels});
  const Tensor k = read_with_rank(call, "k", 4).dtype_in({q.dtype, DType::kInt8});
  const int64_t heads = k.extent(2), capacity = k.extent(1);
  k.shape_is({parts.batch, heads, capacity, parts.channels})
      .require(heads > 0 && parts.heads % heads == 0, "its heads must divide those of q");
  k.require(capacity <= 1 << 29 && parts.splits <= 1 << 16, "must have at most 2^29 slots, in at most 2^16 parts");
  params.q = Heads::of(q), params.k = Heads::of(k),
  params.v = Heads::of(call.tensor("v").dtype_is(k.dtype).shaped_like(k));
  k.require(k.dtype != DType::kInt8 || capacity % kPageRows == 0, "must have whole pages of 512 rows");
  const auto read_grids = [&](const char* name) -> const float* {
    if (k.dtype != DType::kInt8 && call.skip_none()) return nullptr;
    return read_packed(call, name, DType::kFloat32, {parts.batch, heads, capacity / kPageRows, 2, parts.channels})
        .aligned(16)
        .as<float>();
  };
  params.k_grids = read_grids("k_grids"), params.v_grids = read_grids("v_grids");
  if (!call.skip_none()) {
    const Tensor lengths = call.tensor("lengths");
    params.shares_length = lengths.numel() == 1;
    params.lengths = Indices::of(params.shares_length ? lengths : lengths.shape_is({parts.batch}));
  }
  params.causal = call.flag("causal");
  if (!call.skip_none()) {
    params.mask = read_packed(call, "mask", DType::kInt32, {parts.steps})
                      .require(capacity <= 32, "has bits for 32 slots only")
                      .as<uint32_t>();
  }
  params.q_dtype = q.dtype, params.kv_heads = static_cast<int>(heads), params.capacity = static_cast<int>(capacity);
  params.lanes =
      static_cast<int>(next_power_of_two(parts.channels < kLeastLanes * kRun ? kLeastLanes : parts.channels / kRun));
  params.rows_per_head = parts.heads / params.kv_heads * parts.steps;
  params.row_tiles = static_cast<int>(ceil_div(params.rows_per_head, kRows));
  params.scale = kLog2E / sqrtf(static_cast<float>(parts.channels));
  call.run(Launch{params, k.dtype});
}

const Binding kBinding("attend_in_parts", attend_in_parts);

}  // namespace
}  // namespace ck::decoding
