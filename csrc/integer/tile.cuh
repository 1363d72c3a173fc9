// How the integer kernels divide a matrix: 8 lanes share 256 columns of a row, and each holds 4 runs of 8 columns.
// Accesses are then coalesced at every element size, and most of a rotation stays within a thread.
#pragma once

#include "core/divide.cuh"
#include "core/rotation.cuh"
#include "core/view.h"

namespace ck::integer {

constexpr int kRun = 8, kRuns = 4, kValues = kRun * kRuns;
constexpr int kTileLanes = 8, kRunGap = kTileLanes * kRun, kTileColumns = kRuns * kRunGap;
constexpr int kMaxGroup = kWarp * kValues;
constexpr int kThreads = 128;

using Run = Floats<kRun>;
using Values = Floats<kValues>;

CK_DEVICE Run run_of(const Values& values, int run) {
  return make_floats<kRun>([&](int i) { return values[run * kRun + i]; });
}

// One thread's share of a row in memory. A run is N elements of T, so nibbles have N = 4.
// `left` counts the columns from the first run to the end of the row. With `vector`, runs are whole and aligned.
template <class T, int N = kRun>
struct Runs {
  static constexpr int kGap = kTileLanes * N;

  Pack<T, N> packs[kRuns];

  // Zero past the end.
  static CK_DEVICE Runs load(const T* first, int left, bool vector, int gap = kGap) {
    Runs runs = {};
    if (vector) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (run * kRunGap < left) runs.packs[run] = Pack<T, N>::load(first + run * gap);
      }
    } else {
      for_each_element(left, [&](int run, int i, int word, int shift) {
        runs.packs[run].words[word] |= Pack<T, 1>::load(first + run * gap + i).words[0] << shift;
      });
    }
    return runs;
  }

  CK_DEVICE void store(T* first, int left, bool vector) const {
    if (vector) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (run * kRunGap < left) packs[run].store(first + run * kGap);
      }
    } else {
      for_each_element(left, [&](int run, int i, int word, int shift) {
        Pack<T, 1>{{packs[run].words[word] >> shift}}.store(first + run * kGap + i);
      });
    }
  }

  template <class Make>
  static CK_DEVICE Runs make(Make pack_of_run) {
    Runs runs;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) runs.packs[run] = pack_of_run(run);
    return runs;
  }

  CK_DEVICE Values decode() const {
    return make_floats<kValues>([&](int i) { return packs[i / kRun].decode()[i % kRun]; });
  }

 private:
  template <class Body>
  static CK_DEVICE void for_each_element(int left, Body body) {
    constexpr int kBits = 8 * sizeof(T);
#pragma unroll
    for (int index = 0; index < kRuns * N; ++index) {
      const int run = index / N, i = index % N;
      if (run * kRunGap + i * (kRun / N) < left) body(run, i, i * kBits / 32, i * kBits % 32);
    }
  }
};

using Nibbles = Runs<int8_t, kRun / 2>;

CK_DEVICE int first_column(unsigned thread) { return thread / kTileLanes * kTileColumns + thread % kTileLanes * kRun; }

// Threads past the last tile get the first row with no columns left, and still take part in exchanges.
struct Place {
  uint32_t row;
  int column;
  int left;
};

// One tile for every 8 threads of the grid.
struct TileGrid {
  IndexDivisor tiles_per_row;
  uint32_t tiles = 0;
  int columns;

  static int64_t count(const View& matrix) { return matrix.rows() * ceil_div(matrix.columns(), kTileColumns); }

  explicit TileGrid(const View& matrix) : columns(static_cast<int>(matrix.columns())) {
    if (matrix.numel() == 0) return;
    tiles_per_row = IndexDivisor(ceil_div(columns, kTileColumns));
    tiles = static_cast<uint32_t>(count(matrix));
  }

  int64_t blocks() const { return ceil_div(tiles, kThreads / kTileLanes); }

  CK_DEVICE Place place() const {
    uint32_t tile = blockIdx.x * (kThreads / kTileLanes) + threadIdx.x / kTileLanes;
    if (tile >= tiles) return {0, 0, 0};
    const int column = tiles_per_row.split(tile) * kTileColumns + first_column(threadIdx.x % kTileLanes);
    return {tile, column, columns - column};
  }
};

inline Plan plan_for(bool vector) {
  if (vector) return {"simt", "vector"};
  return {"simt", "scalar", "vector", "rows are not made of whole, aligned vectors"};
}

// What Call::run takes.
template <class Params>
struct Launch {
  void (*kernel)(Params);
  int64_t blocks;
  dim3 threads;
  Params params;

  Plan plan() const { return plan_for(params.vector); }
  void operator()(Stream stream) const {
    if (blocks > 0) launch(kernel, blocks, threads, stream, params);
  }
};

}  // namespace ck::integer
