// Videos as (batch, frames, height, width, channels) with contiguous channels, and how a block's threads share a row.
#pragma once

#include <algorithm>

#include "binding/packed.cuh"
#include "core/integer.h"

namespace ck::vae {

constexpr int kThreads = 256, kWidth = 8;
// A thread loads so many pixels before it uses one.
constexpr int kAtOnce = 4;

inline Tensor read_video(Call& call, const char* name) {
  const Tensor video = read_with_rank(call, name, 5).floats();
  return video.require(video.numel() == 0 || video.columns() == 1 || video.stride(0) == 1,
                       "the last axis must be contiguous");
}

inline bool is_aligned(const AnyFloats& vector) { return reinterpret_cast<uintptr_t>(vector.data) % kVectorBytes == 0; }

struct Video {
  void* data;
  int64_t batch_stride, frame_stride, row_stride, pixel_stride;
  int frames, height, width;

  static Video of(const View& view) {
    return {view.data,
            view.stride(4),
            view.stride(3),
            view.stride(2),
            view.stride(1),
            static_cast<int>(view.extent(3)),
            static_cast<int>(view.extent(2)),
            static_cast<int>(view.extent(1))};
  }

  template <class T>
  CK_DEVICE T* row(int batch, int frame, int y, int channel) const {
    return static_cast<T*>(data) + batch * batch_stride + frame * frame_stride + y * row_stride + channel;
  }
};

// A thread keeps one run of channels, and takes every `lanes`-th pixel.
struct Place {
  int batch, frame, part, channel, lane;
  bool is_idle;
};

struct Tiling {
  int run, channels, runs, lanes, tiles;

  Tiling(int64_t count, bool in_vectors)
      : run(in_vectors && count % kWidth == 0 ? kWidth : 1), channels(static_cast<int>(count)) {
    tiles = static_cast<int>(std::max<int64_t>(1, ceil_div(channels / run, kThreads)));
    runs = static_cast<int>(std::max<int64_t>(1, ceil_div(channels / run, tiles)));
    lanes = kThreads / runs;
  }

  Plan plan() const {
    if (run == kWidth) return {"simt", "vector"};
    return {"simt", "scalar", "vector", "pixels are not made of whole, aligned vectors of 8 channels"};
  }

  // Calls `body` with values that have the element's type and the run's length.
  template <class Body>
  void with_types(DType dtype, Body body) const {
    with_float_type(dtype, [&](auto element) {
      run == kWidth ? body(element, std::integral_constant<int, kWidth>{})
                    : body(element, std::integral_constant<int, 1>{});
    });
  }

  // There is a block for each tile of each part of each frame.
  CK_DEVICE Place place(unsigned frames, unsigned parts) const {
    const unsigned part = blockIdx.x / tiles, frame = part / parts;
    const int channel = (blockIdx.x % tiles * runs + threadIdx.x % runs) * run, lane = threadIdx.x / runs;
    return {static_cast<int>(frame / frames),
            static_cast<int>(frame % frames),
            static_cast<int>(part % parts),
            channel,
            lane,
            channel >= channels || lane >= lanes};
  }
};

}  // namespace ck::vae
