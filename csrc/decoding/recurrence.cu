// Gated DeltaNet's recurrence, immediate or deferred. A block has one head, whose state stays in registers: four lanes
// share a column, so no token waits for another warp.
#include "core/exponential.cuh"
#include "core/reduce.cuh"
#include "core/scheduling.cuh"
#include "decoding/control.cuh"

namespace ck::decoding {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / kWarp;
constexpr int kMaxDepth = 128, kSharers = 4, kOwn = kMaxDepth / kSharers, kColumnsPerWarp = kWarp / kSharers;

struct Params {
  Control control;
  AnyFloats x, w_a, w_b, dt_bias, g_decay, z, norm_weight, mixed, out;
  float *state, *raw, *snapshots, *gates_buf, *sumsq_buf;
  int64_t batch, channels;
  int steps, hidden, heads, key_heads, depth, width;
  float scale, eps;
};

// The accepted rows of the step before, then those of this step's program.
struct Token {
  __align__(16) float q[kMaxDepth], k[kMaxDepth];
  float decay, strength, overlap;
  int row;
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

  CK_DEVICE void project(float2 (&partials)[kSlots][kWarps]) const {
#pragma unroll 1
    for (int row = 0; row < params.steps; ++row) {
      float a = 0, b = 0;
#pragma unroll 2
      for (int i = threadIdx.x; i < params.hidden; i += kThreads) {
        const int64_t own = int64_t{head} * params.hidden + i;
        const uint32_t x = params.x.load_bits((int64_t{batch} * params.steps + row) * params.hidden + i);
        const uint32_t w_a = params.w_a.load_bits(own), w_b = params.w_b.load_bits(own);
        a = fmaf(params.x.from_bits(x), params.w_a.from_bits(w_a), a);
        b = fmaf(params.x.from_bits(x), params.w_b.from_bits(w_b), b);
      }
      a = reduce_lanes(a, kWarp, Sum{}), b = reduce_lanes(b, kWarp, Sum{});
      if (threadIdx.x % kWarp == 0) partials[row][threadIdx.x / kWarp] = make_float2(a, b);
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
    const auto load = [&](int key_head) {
      return make_floats<kMaxDepth / kWarp>([&](int i) {
        const int channel = i * kWarp + lane;
        return channel < params.depth ? params.mixed.at(mixed + (int64_t{key_head} * params.depth + channel) * slots())
                                      : 0.0f;
      });
    };
    const auto dot = [](const auto& a, const auto& b) {
      return reduce_lanes(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3], kWarp, Sum{});
    };
    const auto q = load(head / group), k = load(params.key_heads + head / group);
    const float q_squared = dot(q, q), k_squared = dot(k, k), overlap = dot(q, k);
    const float q_factor = params.scale * rsqrtf(fmaxf(q_squared, 1e-24f)), k_factor = rsqrtf(fmaxf(k_squared, 1e-24f));
#pragma unroll
    for (int i = 0; i < kMaxDepth / kWarp; ++i)
      token.q[i * kWarp + lane] = q[i] * q_factor, token.k[i * kWarp + lane] = k[i] * k_factor;
    const float2 partial = is_current && lane < kWarps ? partials[row][lane] : make_float2(0, 0);
    const float a = reduce_lanes(partial.x, kWarp, Sum{}) + params.dt_bias.at(head),
                b = reduce_lanes(partial.y, kWarp, Sum{});
    if (lane) return;

    token.row = row, token.mixed = mixed, token.overlap = overlap * q_factor * k_factor;
    const int64_t gates = 2 * (buffer_row(half, row) * params.heads + head);
    token.decay = is_current ? expf(params.g_decay.at(head) * (a > 20 ? a : log1pf(expf(a)))) : params.gates_buf[gates];
    token.strength = is_current ? sigmoid(b) : params.gates_buf[gates + 1];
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
      const int64_t channel = int64_t{2} * params.key_heads * params.depth + int64_t{head} * params.width + column;
      const float v = own_depth ? params.mixed.at(token.mixed + channel * slots()) : 0;
      float recalled = 0, read = 0;
#pragma unroll
      for (int i = 0; i < kOwn; i += 4) {
        const Floats<4> q = load_floats<4>(token.q + depth_of(i)), k = load_floats<4>(token.k + depth_of(i));
#pragma unroll
        for (int j = 0; j < 4; ++j)
          recalled = fmaf(k[j], state[i + j], recalled), read = fmaf(q[j], state[i + j], read);
      }
#pragma unroll
      for (int distance = kColumnsPerWarp; distance < kWarp; distance *= 2)
        recalled += shuffle_xor(recalled, distance), read += shuffle_xor(read, distance);
      // The output follows from the old state, so a draft that is not kept needs no copy of it.
      const float decay = token.decay, update = token.strength * (v - decay * recalled);
      if (entry >= pending && own_depth && first == 0)
        params.raw[result_row(token.row) + column] = fmaf(token.overlap, update, decay * read);
      if (entry < pending || params.control.keeps(entry - pending)) {
        state = make_floats<kOwn>([&](int i) { return fmaf(token.k[depth_of(i)], update, decay * state[i]); });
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
    const auto raw = [&](int column) { return is_named ? params.raw[first + column] : 0.0f; };
    float squares = 0;
#pragma unroll 1
    for (int column = threadIdx.x % kWarp; column < params.width; column += kWarp) squares += raw(column) * raw(column);
    const float factor = rsqrtf(reduce_lanes(squares, kWarp, Sum{}) / params.width + params.eps);
#pragma unroll 1
    for (int column = threadIdx.x % kWarp; column < params.width; column += kWarp) {
      params.out.set(first + column,
                     raw(column) * factor * params.norm_weight.at(column) * silu(params.z.at(first + column)));
    }
  }
};

__global__ void __launch_bounds__(kThreads) recurrence_kernel(const Params params) {
  __shared__ Token tokens[2 * kSlots];
  __shared__ float2 partials[kSlots][kWarps];
  const int warp = threadIdx.x / kWarp, index = blockIdx.x;
  const Head head = {params, index / params.heads, index % params.heads, params.control.pending()};
  head.project(partials);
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
  x.require(steps >= 1 && steps <= kSlots, "must have from 1 to 16 tokens");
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
  call.run(Launch{params});
}

const Binding kBinding("run_recurrence", run_recurrence);

}  // namespace
}  // namespace ck::decoding
