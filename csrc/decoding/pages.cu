// Quantizes pages of an int8 cache. Each channel of a page spans the range of its live rows.
#include "core/divide.cuh"
#include "decoding/parts.cuh"

namespace ck::decoding {
namespace {

// A block has 32 channels of a page.
constexpr int kThreads = 256, kRun = Heads::kRun, kLanes = 4, kStrip = kLanes * kRun, kStrips = kMaxChannels / kStrip;
constexpr int kRowsAtOnce = kThreads / kLanes, kOwnRows = kPageRows / kRowsAtOnce;

struct Params {
  Heads source;
  int8_t* codes;
  float* grids;
  Indices length;
  bool initializes;
  IndexDivisor ring;
  int heads, pages, visited_pages;
};

template <class T>
__global__ void __launch_bounds__(kThreads) pages_kernel(const Params params) {
  const int64_t length = params.length[0];
  const int visit = blockIdx.x / kStrips % params.visited_pages, head = blockIdx.x / kStrips / params.visited_pages;
  const int last_page = static_cast<int>(min(max(length - 1, int64_t{0}) / kPageRows, int64_t{params.pages}));
  const int page = params.initializes ? visit : last_page - visit;
  if (!is_below(page, params.pages)) return;
  const int lane = threadIdx.x % kLanes, channel = blockIdx.x % kStrips * kStrip + lane * kRun;
  const int live = static_cast<int>(min(max(length, int64_t{0}) - page * kPageRows, int64_t{kPageRows}));
  const T* const source = static_cast<const T*>(params.source.data) +
                          params.source.offset(head / params.heads, head % params.heads, 0) + channel;
  const auto own_row = [](int i) { return i * kRowsAtOnce + static_cast<int>(threadIdx.x) / kLanes; };
  // Rows past the live ones repeat the last.
  Pack<T, kRun> rows[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    uint32_t slot = page * kPageRows + max(min(own_row(i), live - 1), 0);
    rows[i] = Pack<T, kRun>::load(source + params.ring.split(slot) * params.source.row_stride);
  }

  // The largest values, then the negated least.
  __shared__ float bounds[kThreads / kWarp][kLanes][2 * kRun];
  auto own = make_floats<2 * kRun>([](int) { return -INFINITY; });
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    const Floats<kRun> x = rows[i].decode();
    // NaN counts as infinite, which spoils its channel instead of passing for a number.
    own = make_floats<2 * kRun>(
        [&](int j) { return fmaxf(own[j], fminf(j < kRun ? x[j % kRun] : -x[j % kRun], INFINITY)); });
  }
#pragma unroll
  for (int j = 0; j < 2 * kRun; ++j) {
#pragma unroll
    for (int distance = kLanes; distance < kWarp; distance *= 2) own[j] = fmaxf(own[j], shuffle_xor(own[j], distance));
    if (threadIdx.x % kWarp < kLanes) bounds[threadIdx.x / kWarp][lane][j] = own[j];
  }
  __syncthreads();
#pragma unroll 1
  for (int warp = 0; warp < kThreads / kWarp; ++warp)
    own = make_floats<2 * kRun>([&](int j) { return fmaxf(own[j], bounds[warp][lane][j]); });
  const auto middle = make_floats<kRun>([&](int j) { return live > 0 ? own[j] / 2 - own[kRun + j] / 2 : 0; });
  const auto step =
      make_floats<kRun>([&](int j) { return live > 0 ? (own[j] / 2 + own[kRun + j] / 2) * (1.0f / 127) : 0; });

  const int64_t place = int64_t{head} * params.pages + page;
  if (threadIdx.x < kLanes) {
    store_floats(params.grids + 2 * place * kMaxChannels + channel, middle);
    store_floats(params.grids + (2 * place + 1) * kMaxChannels + channel, step);
  }
  const auto inverse = make_floats<kRun>([&](int j) { return __fdividef(1.0f, step[j]); });
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    const Floats<kRun> x = rows[i].decode();
    Pack<int8_t, kRun> codes = {};
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      // Adding 1.5 * 2^23 rounds, and leaves the code in the last byte.
      const float code = fminf(fmaxf((x[j] - middle[j]) * inverse[j], -127.0f), 127.0f) + 0x1.8p23f;
      codes.words[j / 4] |= (__float_as_uint(code) & 0xff) << j % 4 * 8;
    }
    if (own_row(i) < live) codes.store(params.codes + (place * kPageRows + own_row(i)) * kMaxChannels + channel);
  }
}

struct Launch {
  Params params;
  DType dtype;
  int64_t batch;

  Plan plan() const { return {"simt", "pages"}; }
  void operator()(Stream stream) const {
    const int64_t blocks = batch * params.heads * params.visited_pages * kStrips;
    with_float_type(dtype,
                    [&](auto element) { launch(pages_kernel<decltype(element)>, blocks, kThreads, stream, params); });
  }
};

void quantize_pages(Call& call) {
  const Tensor codes = read_with_rank(call, "codes", 5).dtype_is(DType::kInt8).packed().aligned(kRun);
  const int64_t batch = codes.extent(4), heads = codes.extent(3), pages = codes.extent(2);
  codes.shape_is({batch, heads, pages, kPageRows, kMaxChannels})
      .require(codes.numel() > 0 && pages * kPageRows <= INT32_MAX, "must not be empty, nor have 2^31 slots");
  const Tensor grids = read_packed(call, "grids", DType::kFloat32, {batch, heads, pages, 2, kMaxChannels}).aligned(16);
  const Tensor source = call.tensor("source").floats();
  const int64_t rows = source.extent(1);
  source.shape_is({batch, heads, rows, kMaxChannels})
      .require(rows > 0 && rows <= pages * kPageRows, "must have rows, and no more than the cache");
  const Indices length = Indices::of(call.tensor("length").numel_is(1));
  const bool initializes = call.flag("initialize");
  call.run(Launch{
      {Heads::of(source), codes.as<int8_t>(), grids.as<float>(), length, initializes, IndexDivisor(rows),
       static_cast<int>(heads), static_cast<int>(pages), initializes ? static_cast<int>(ceil_div(rows, kPageRows)) : 2},
      source.dtype,
      batch});
}

const Binding kBinding("quantize_pages", quantize_pages);

}  // namespace
}  // namespace ck::decoding
