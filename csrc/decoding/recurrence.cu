// Gated DeltaNet's recurrence, immediate or deferred. A block has one head, whose state stays in registers: four lanes
// share a column, so no token waits for another warp.
#include "core/exponential.cuh"
#include "core/reduce.cuh"
#include "core/scheduling.cuh"
#include "decoding/control.cuh"
#include "decoding/latency.cuh"

namespace ck::decoding {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / kWarp;
constexpr int kMaxDepth = 128, kSharers = 4, kOwn = kMaxDepth / kSharers, kColumnsPerWarp = kWarp / kSharers;
constexpr int kRun = 8, kRowsAtOnce = 4, kPerLane = kMaxDepth / kWarp;

struct Params {
  Control control;
  AnyFloats x, w_a, w_b, dt_bias, g_decay, z, norm_weight, mixed, out;
  float *state, *raw, *snapshots, *gates_buf, *sumsq_buf;
  int64_t batch, channels;
  int steps, hidden, heads, key_heads, depth, width;
  float scale, eps;
  bool has_runs;  // x and the gates' weights can be read kRun at a time
};

// The accepted rows of the step before, then those of this step's program.
struct Token {
  __align__(16) float q[kMaxDepth], k[kMaxDepth];
  float decay, strength, overlap;
  int row;
  bool keeps;
  int64_t mixed;  // the offset of its channel 0
};

struct Head {
  const Params& params;
  int batch, head, pending;

  CK_DEVICE int slots() const { return params.control.words ? kSlots : params.steps; }
  CK_DEVICE int64_t buffer_row(int half, int row) const { return (half * params.batch + batch) * kSlots + row; }
  CK_DEVICE int64_t result_row(int row) const {
    return ((int64_t{batch} * params.steps + row) * params.heads + head) * params.width;
  }

  CK_DEVICE int64_t first_value() const {
    return int64_t{2} * params.key_heads * params.depth + int64_t{head} * params.width;
  }

  // In the order of need, and without waiting for the control words.
  CK_DEVICE void prefetch_inputs() const {
    prefetch(params.w_a, int64_t{head} * params.hidden, params.hidden);
    prefetch(params.w_b, int64_t{head} * params.hidden, params.hidden);
    prefetch(params.x, int64_t{batch} * params.steps * params.hidden, params.steps * params.hidden);
    prefetch(params.dt_bias, head, 1), prefetch(params.g_decay, head, 1);
    const int key_head = head / (params.heads / params.key_heads), size = params.depth * params.width;
#pragma unroll 1
    for (int half = 0; half < (params.control.words ? 2 : 1); ++half) {
      const int64_t first = (half * params.batch + batch) * params.channels;
      prefetch(params.mixed, (first + key_head * params.depth) * slots(), params.depth * slots());
      prefetch(params.mixed, (first + (params.key_heads + key_head) * params.depth) * slots(), params.depth * slots());
      prefetch(params.mixed, (first + first_value()) * slots(), params.width * slots());
    }
    prefetch({params.state, DType::kFloat32}, int64_t{blockIdx.x} * size, size);
    prefetch(params.norm_weight, 0, params.width);
#pragma unroll 1
    for (int row = 0; row < params.steps; ++row) prefetch(params.z, result_row(row), params.width);
  }

  template <int N>
  CK_DEVICE void project(float2 (&partials)[kSlots][kWarps]) const {
#pragma unroll 1
    for (int first = 0; first < params.steps; first += kRowsAtOnce) {
      float a[kRowsAtOnce] = {}, b[kRowsAtOnce] = {};
#pragma unroll 1
      for (int i = threadIdx.x * N; i < params.hidden; i += kThreads * N) {
        Floats<N> x[kRowsAtOnce];
        load_runs(x, params.x, [&](int r) {
          return (int64_t{batch} * params.steps + min(first + r, params.steps - 1)) * params.hidden + i;
        });
        const int64_t own = int64_t{head} * params.hidden + i;
        const Floats<N> w_a = params.w_a.load<N>(own), w_b = params.w_b.load<N>(own);
#pragma unroll
        for (int j = 0; j < N * kRowsAtOnce; ++j) {
          const int r = j / N;
          a[r] = fmaf(x[r][j % N], w_a[j % N], a[r]), b[r] = fmaf(x[r][j % N], w_b[j % N], b[r]);
        }
      }
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) {
        const float2 sums = make_float2(reduce_lanes(a[r], kWarp, Sum{}), reduce_lanes(b[r], kWarp, Sum{}));
        if (threadIdx.x % kWarp == 0) partials[first + r][threadIdx.x / kWarp] = sums;
      }
    }
  }

  // By one warp.
  CK_DEVICE void prepare(Token& token, int entry, const float2 (&partials)[kSlots][kWarps]) const {
    const Control& control = params.control;
    const bool is_current = entry >= pending;
    const int lane = threadIdx.x % kWarp, half = control.own_half() ^ !is_current,
              group = params.heads / params.key_heads;
    const int row = is_current ? control.row(entry - pending, params.steps) : control.accepted(entry);
    const int64_t mixed = (half * params.batch + batch) * params.channels * slots() + row;
    const auto request = [&](int key_head) {
      return Requested<kPerLane>(params.mixed, [&](int i) {
        const int channel = i * kWarp + lane;
        return channel < params.depth ? mixed + (int64_t{key_head} * params.depth + channel) * slots() : -1;
      });
    };
    const auto stored_q = request(head / group), stored_k = request(params.key_heads + head / group);
    const uint32_t dt_bias = params.dt_bias.load_bits(head), g_decay = params.g_decay.load_bits(head);
    const int64_t gates = 2 * (buffer_row(half, row) * params.heads + head);
    const float2 earlier =
        is_current ? make_float2(0, 0) : make_float2(params.gates_buf[gates], params.gates_buf[gates + 1]);
    const auto dot = [](const auto& a, const auto& b) {
      return reduce_lanes(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3], kWarp, Sum{});
    };
    const auto q = stored_q.floats(), k = stored_k.floats();
    const float q_squared = dot(q, q), k_squared = dot(k, k), overlap = dot(q, k);
    const float q_factor = params.scale * rsqrtf(fmaxf(q_squared, 1e-24f)), k_factor = rsqrtf(fmaxf(k_squared, 1e-24f));
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      token.q[i * kWarp + lane] = q[i] * q_factor, token.k[i * kWarp + lane] = k[i] * k_factor;
    const float2 partial = is_current && lane < kWarps ? partials[row][lane] : make_float2(0, 0);
    const float a = reduce_lanes(partial.x, kWarp, Sum{}) + params.dt_bias.from_bits(dt_bias),
                b = reduce_lanes(partial.y, kWarp, Sum{});
    if (lane) return;

    token.row = row, token.mixed = mixed, token.overlap = overlap * q_factor * k_factor;
    token.keeps = !is_current || control.keeps(entry - pending);
    token.decay = is_current ? expf(params.g_decay.from_bits(g_decay) * (a > 20 ? a : log1pf(expf(a)))) : earlier.x;
    token.strength = is_current ? sigmoid(b) : earlier.y;
    if (!is_current || !control.words) return;
    params.gates_buf[gates] = token.decay, params.gates_buf[gates + 1] = token.strength;
    if (head % group) return;
    float* const sumsq = params.sumsq_buf + 2 * (buffer_row(half, row) * params.key_heads + head / group);
    sumsq[0] = q_squared, sumsq[1] = k_squared;
  }

  CK_DEVICE void run_column(const Token* tokens, int column) const {
    const int first = threadIdx.x % kWarp / kColumnsPerWarp * 4, last_entry = pending + params.steps - 1;
    const auto depth_of = [&](int i) { return i / 4 * 4 * kSharers + first + i % 4; };
    const int own_depth = column < params.width ? params.depth : 0;
    const int64_t size = int64_t{params.depth} * params.width, place = blockIdx.x * size + column;
    auto state = make_floats<kOwn>(
        [&](int i) { return depth_of(i) < own_depth ? params.state[place + depth_of(i) * params.width] : 0.0f; });
#pragma unroll 1
    for (int entry = 0; entry <= last_entry; ++entry) {
      const Token& token = tokens[entry];
      const uint32_t v = own_depth ? params.mixed.load_bits(token.mixed + (first_value() + column) * slots()) : 0;
      float recalled = 0, read = 0;
      Floats<kOwn> key;
#pragma unroll
      for (int i = 0; i < kOwn; i += 4) {
        const Floats<4> k = load_floats<4>(token.k + depth_of(i));
#pragma unroll
        for (int j = 0; j < 4; ++j) recalled = fmaf(key[i + j] = k[j], state[i + j], recalled);
      }
      if (entry >= pending) {
#pragma unroll
        for (int i = 0; i < kOwn; i += 4) {
          const Floats<4> q = load_floats<4>(token.q + depth_of(i));
#pragma unroll
          for (int j = 0; j < 4; ++j) read = fmaf(q[j], state[i + j], read);
        }
      }
#pragma unroll
      for (int distance = kColumnsPerWarp; distance < kWarp; distance *= 2)
        recalled += shuffle_xor(recalled, distance), read += shuffle_xor(read, distance);
      // The output follows from the old state, so a draft that is not kept needs no copy of it.
      const float decay = token.decay, update = token.strength * (params.mixed.from_bits(v) - decay * recalled);
      if (entry >= pending && own_depth && first == 0)
        params.raw[result_row(token.row) + column] = fmaf(token.overlap, update, decay * read);
      if (token.keeps) {
        state = make_floats<kOwn>([&](int i) { return fmaf(key[i], update, decay * state[i]); });
      }
      const bool commits = entry == (params.control.words ? pending - 1 : last_entry);
      if (!commits && !params.snapshots) continue;
      float* const target = (commits ? params.state : params.snapshots + entry * size * gridDim.x) + place;
      const int width = opaque(params.width), depth = opaque(own_depth);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (depth_of(i) < depth) target[depth_of(i) * width] = state[i];
      }
    }
  }

  // By one warp. A row that the program does not name is zero.
  CK_DEVICE void finish(const Token* tokens, int row) const {
    bool is_named = false;
#pragma unroll 1
    for (int entry = pending; entry < pending + params.steps; ++entry) is_named |= tokens[entry].row == row;
    const int64_t first = result_row(row);
    const int lane = threadIdx.x % kWarp;
    const auto request = [&](const AnyFloats& source, int64_t origin, int start, int end) {
      return Requested<kPerLane>(source, [&](int i) {
        const int column = start + i * kWarp + lane;
        return column < end ? origin + column : -1;
      });
    };
    const AnyFloats raw = {params.raw, DType::kFloat32};
    const int named_width = is_named ? params.width : 0;
    float squares = 0;
#pragma unroll 1
    for (int start = 0; start < params.width; start += kPerLane * kWarp) {
      const auto x = request(raw, first, start, named_width).floats();
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) squares = fmaf(x[i], x[i], squares);
    }
    const float factor = rsqrtf(reduce_lanes(squares, kWarp, Sum{}) / params.width + params.eps);
#pragma unroll 1
    for (int start = 0; start < params.width; start += kPerLane * kWarp) {
      const auto stored_z = request(params.z, first, start, params.width);
      const auto stored_weight = request(params.norm_weight, 0, start, params.width);
      const auto x = request(raw, first, start, named_width).floats(), z = stored_z.floats(),
                 weight = stored_weight.floats();
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int column = start + i * kWarp + lane;
        if (column < params.width) params.out.set(first + column, x[i] * factor * weight[i] * silu(z[i]));
      }
    }
  }
};

__global__ void __launch_bounds__(kThreads) recurrence_kernel(const Params params) {
  __shared__ Token tokens[2 * kSlots];
  __shared__ float2 partials[kSlots][kWarps];
  const int warp = threadIdx.x / kWarp, index = blockIdx.x;
  const Head head = {params, index / params.heads, index % params.heads, params.control.pending()};
  head.prefetch_inputs();
  params.has_runs ? head.project<kRun>(partials) : head.project<1>(partials);
  __syncthreads();
#pragma unroll 1
  for (int entry = warp; entry < head.pending + params.steps; entry += kWarps)
    head.prepare(tokens[entry], entry, partials);
  __syncthreads();
#pragma unroll 1
  for (int first = warp * kColumnsPerWarp; first < params.width; first += kWarps * kColumnsPerWarp) {
    head.run_column(tokens, first + threadIdx.x % kColumnsPerWarp);
  }
  __syncthreads();
  static_assert(kWarps >= kSlots);
  if (warp < params.steps) head.finish(tokens, warp);
}

struct Launch {
  Params params;

  Plan plan() const { return {"simt", "recurrence"}; }
  void operator()(Stream stream) const {
    if (params.batch) launch(recurrence_kernel, params.batch * params.heads, kThreads, stream, params);
  }
};

void run_recurrence(Call& call) {
  const Tensor x = read_with_rank(call, "x", 3).floats().packed(),
               state = read_with_rank(call, "state", 4).dtype_is(DType::kFloat32).packed();
  const int64_t batch = x.extent(2), steps = x.extent(1), heads = state.extent(2), depth = state.extent(1),
                width = state.columns();
  x.require(steps >= 1 && steps <= kSlots && x.columns() <= 1 << 24,
            "must have from 1 to 16 tokens of up to 2^24 channels");
  state.shape_is({batch, heads, depth, width})
      .require(heads > 0 && depth > 0 && depth <= kMaxDepth && width <= 1 << 16,
               "must have heads of 1 to 128 rows and up to 2^16 columns");
  const int64_t key_heads = call.integer("num_key_heads", 1, heads), channels = 2 * key_heads * depth + heads * width;
  state.require(heads % key_heads == 0, "its heads must be a multiple of num_key_heads");
  const auto float32 = [&](const char* name, std::initializer_list<int64_t> shape) {
    return read_packed(call, name, DType::kFloat32, shape).as<float>();
  };
  Params params = {};
  params.x = {x.data, x.dtype}, params.state = state.as<float>();
  params.w_a = read_floats(call, "w_a", {heads, x.columns()}),
  params.w_b = read_floats(call, "w_b", {heads, x.columns()});
  params.dt_bias = read_floats(call, "dt_bias", {heads}), params.g_decay = read_floats(call, "g_decay", {heads});
  params.z = read_floats(call, "z", {batch, steps, heads, width}),
  params.norm_weight = read_floats(call, "norm_weight", {width});
  params.scale = call.finite("scale"), params.eps = call.non_negative("eps");
  params.raw = float32("raw", {batch, steps, heads, width}),
  params.out = read_floats(call, "out", {batch, steps, heads, width});
  params.control = Control::read(call);
  if (params.control.words) {
    params.mixed = read_floats(call, "qkv_buf", {2, batch, channels, kSlots});
    params.gates_buf = float32("gates_buf", {2, batch, kSlots, heads, 2});
    params.sumsq_buf = float32("sumsq_buf", {2, batch, kSlots, key_heads, 2});
  } else {
    params.mixed = read_floats(call, "mixed", {batch, channels, steps});
    params.snapshots = call.skip_none() ? nullptr : float32("snapshots", {steps - 1, batch, heads, depth, width});
  }
  params.batch = batch, params.channels = channels;
  params.steps = static_cast<int>(steps), params.hidden = static_cast<int>(x.columns());
  params.heads = static_cast<int>(heads), params.key_heads = static_cast<int>(key_heads);
  params.depth = static_cast<int>(depth), params.width = static_cast<int>(width);
  const auto is_aligned = [](const AnyFloats& floats) {
    return reinterpret_cast<uintptr_t>(floats.data) % kVectorBytes == 0;
  };
  params.has_runs =
      params.hidden % kRun == 0 && is_aligned(params.x) && is_aligned(params.w_a) && is_aligned(params.w_b);
  call.run(Launch{params});
}

const Binding kBinding("run_recurrence", run_recurrence);

}  // namespace
}  // namespace ck::decoding
