// The mean and spread of each group of each frame, in one pass. Welford's sums survive a mean far above the spread.
#include "core/reduce.cuh"
#include "vae/pixels.cuh"

namespace ck::vae {
namespace {

struct Moments {
  float count, mean, squares;

  CK_DEVICE void join(const Moments& other) {
    const float gap = other.mean - mean, share = __fdividef(other.count, fmaxf(count + other.count, 1.0f));
    squares += other.squares + gap * gap * count * share;
    mean += gap * share, count += other.count;
  }
};

struct Params {
  Video x;
  Tiling tiling;
  Moments* parts;  // (frames, bands, channels)
  float* stats;
  int bands, groups;
  float eps;
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 2) bands_kernel(const Params params) {
  constexpr int kAtOnce = sizeof(T) == 2 && N > 1 ? 8 : 4;
  const Tiling& tiling = params.tiling;
  const Video& x = params.x;
  const Place place = tiling.place(x.frames, params.bands);
  Floats<N> mean = {}, squares = {};
  float count = 0;
  for (int y = place.part; y < x.height && !place.is_idle; y += params.bands) {
    const T* const row = x.row<T>(place.batch, place.frame, y, place.channel);
    for (int first = place.lane; first < x.width; first += kAtOnce * tiling.lanes) {
      Pack<T, N> pixels[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        pixels[i] = Pack<T, N>::load(row + min(first + i * tiling.lanes, x.width - 1) * x.pixel_stride);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * tiling.lanes >= x.width) continue;
        const Floats<N> values = pixels[i].decode();
        const float share = __fdividef(1.0f, ++count);
#pragma unroll
        for (int j = 0; j < N; ++j) {
          const float gap = values[j] - mean[j];
          mean[j] += gap * share, squares[j] += gap * (values[j] - mean[j]);
        }
      }
    }
  }

  __shared__ Moments moments[kThreads * N];
#pragma unroll
  for (int j = 0; j < N; ++j) moments[threadIdx.x * N + j] = {count, mean[j], squares[j]};
  __syncthreads();
  const int tile_channels = tiling.runs * N, first_channel = blockIdx.x % tiling.tiles * tile_channels;
  for (int channel = threadIdx.x; channel < min(tile_channels, tiling.channels - first_channel); channel += kThreads) {
    Moments all = moments[channel];
    for (int lane = 1; lane < min(tiling.lanes, x.width); ++lane) all.join(moments[lane * tile_channels + channel]);
    params.parts[int64_t{blockIdx.x / tiling.tiles} * tiling.channels + first_channel + channel] = all;
  }
}

__global__ void __launch_bounds__(kThreads) groups_kernel(const Params params) {
  const int channels = params.tiling.channels, size = channels / params.groups;
  const Moments* const parts =
      params.parts + int64_t{blockIdx.x / params.groups} * params.bands * channels + blockIdx.x % params.groups * size;
  Moments own = {};
  const int count = params.bands * size;
  for (int first = threadIdx.x; first < count; first += kAtOnce * kThreads) {
    Moments some[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int part = first + i * kThreads;
      if (part < count) some[i] = parts[int64_t{part / size} * channels + part % size];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < count) own.join(some[i]);
    }
  }
  RowReducer reduce;
  const float total = reduce(own.count, Sum{}), mean = reduce(own.mean * (own.count / total), Sum{});
  const float squares = reduce(own.squares + own.count * (own.mean - mean) * (own.mean - mean), Sum{});
  if (threadIdx.x) return;
  params.stats[2 * int64_t{blockIdx.x}] = mean;
  params.stats[2 * int64_t{blockIdx.x} + 1] = rsqrtf(squares / total + params.eps);
}

struct Launch {
  Params params;
  DType dtype;
  int64_t frames;

  Plan plan() const { return params.tiling.plan(); }
  void operator()(Stream stream) const {
    params.tiling.with_types(dtype, [&](auto element, auto run) {
      launch(bands_kernel<decltype(element), run()>, frames * params.bands * params.tiling.tiles, kThreads, stream,
             params);
    });
    launch(groups_kernel, frames * params.groups, kThreads, stream, params);
  }
};

void frame_statistics(Call& call) {
  const Tensor x = read_video(call, "x"), parts = read_with_rank(call, "parts", 4).dtype_is(DType::kFloat32).packed();
  const int64_t frames = x.require(x.numel() > 0, "must not be empty").extent(4) * x.extent(3), bands = parts.extent(2);
  parts.shape_is({frames, bands, x.columns(), 3}).require(bands > 0, "must have a band");
  const Tensor stats = read_with_rank(call, "stats", 3).dtype_is(DType::kFloat32).packed();
  const int64_t groups = stats.extent(1);
  stats.shape_is({frames, groups, 2})
      .require(groups > 0 && x.columns() % groups == 0, "its groups must divide the channels");
  call.run(Launch{{Video::of(x), Tiling(x.columns(), x.rows_aligned(kWidth)), parts.as<Moments>(), stats.as<float>(),
                   static_cast<int>(bands), static_cast<int>(groups), call.non_negative("eps")},
                  x.dtype,
                  frames});
}

const Binding kBinding("frame_statistics", frame_statistics);

}  // namespace
}  // namespace ck::vae
