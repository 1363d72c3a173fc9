// What both kernels of attention to a cache are given, and how their blocks share it.
#pragma once

#include "core/integer.h"
#include "decoding/parts.cuh"

namespace ck::decoding {

struct Problem {
  Parts parts;
  Heads q, k, v;
  DType q_dtype, cache_dtype;
  const float *k_grids, *v_grids;  // of an int8 cache: (batch, heads, pages, middle or step, channels)
  Indices lengths;
  bool shares_length, causal;
  int kv_heads, capacity, rows_per_head, block_rows, row_tiles;
  float scale;

  // `require(q, k, v)` adds a kernel's own conditions.
  template <class Require>
  static Problem read(Call& call, Require require) {
    Problem problem = {};
    const Parts& parts = problem.parts = Parts::read(call);
    const Tensor q = call.tensor("q").floats().shape_is({parts.batch, parts.heads, parts.steps, parts.channels});
    const Tensor k = read_with_rank(call, "k", 4).dtype_in({q.dtype, DType::kInt8});
    const int64_t heads = k.extent(2), capacity = k.extent(1);
    k.shape_is({parts.batch, heads, capacity, parts.channels})
        .require(heads > 0 && parts.heads % heads == 0, "its heads must divide those of q");
    k.require(capacity <= 1 << 29 && parts.splits <= 1 << 16, "must have at most 2^29 slots, in at most 2^16 parts");
    const Tensor v = call.tensor("v").dtype_is(k.dtype).shaped_like(k);
    problem.q = Heads::of(q), problem.k = Heads::of(k), problem.v = Heads::of(v);
    require(q, k, v);
    k.require(k.dtype != DType::kInt8 || capacity % kPageRows == 0, "must have whole pages of 512 rows");
    const auto read_grids = [&](const char* name) -> const float* {
      if (k.dtype != DType::kInt8 && call.skip_none()) return nullptr;
      return read_packed(call, name, DType::kFloat32, {parts.batch, heads, capacity / kPageRows, 2, parts.channels})
          .aligned(16)
          .as<float>();
    };
    problem.k_grids = read_grids("k_grids"), problem.v_grids = read_grids("v_grids");
    const Tensor lengths = call.tensor("lengths");
    problem.shares_length = lengths.numel() == 1;
    problem.lengths = Indices::of(problem.shares_length ? lengths : lengths.shape_is({parts.batch}));
    problem.causal = call.flag("causal");
    problem.q_dtype = q.dtype, problem.cache_dtype = k.dtype;
    problem.kv_heads = static_cast<int>(heads), problem.capacity = static_cast<int>(capacity);
    problem.rows_per_head = parts.heads / problem.kv_heads * parts.steps;
    problem.scale = kLog2E / sqrtf(static_cast<float>(parts.channels));
    return problem;
  }

  void set_block_rows(int rows) { block_rows = rows, row_tiles = static_cast<int>(ceil_div(rows_per_head, rows)); }
  int64_t blocks() const { return parts.batch * parts.splits * kv_heads * row_tiles; }
};

// Some rows of one head of the cache, and the slots from `begin` to `end`. Rows are counted from the block's first.
struct Share {
  const Problem& problem;
  int first_row, rows, head, split, batch, length, begin, end;

  // A share begins at a multiple of `tile`, a power of two, so that no tile crosses a page. With a part for each page,
  // `within_page` keeps the whole share from doing so.
  CK_DEVICE Share(const Problem& problem, int tile, int least_tiles, bool within_page = false) : problem(problem) {
    // Blocks that read the same keys are neighbours, and so find them in the L2 cache.
    unsigned index = blockIdx.x;
    const auto next = [&](unsigned count) {
      const int digit = index % count;
      return index /= count, digit;
    };
    const int splits = problem.parts.splits;
    first_row = next(problem.row_tiles) * problem.block_rows;
    head = next(problem.kv_heads), split = next(splits), batch = index;
    rows = min(problem.block_rows, problem.rows_per_head - first_row);
    const int64_t given = problem.lengths[problem.shares_length ? 0 : batch];
    length = static_cast<int>(min(max(given, int64_t{0}), int64_t{problem.capacity}));
    const int tiles = max(((length + tile - 1) / tile + splits - 1) / splits, least_tiles);
    const int span = (within_page ? 1 << (32 - __clz(tiles - 1)) : tiles) * tile;
    begin = split * span, end = min(begin + span, length);
  }

  CK_DEVICE int step(int row) const { return (first_row + row) % problem.parts.steps; }

  CK_DEVICE int end_for(int row) const {
    return problem.causal ? min(end, length - problem.parts.steps + 1 + step(row)) : end;
  }

  CK_DEVICE int64_t query_offset(int row) const {
    return problem.q.offset(batch, (head * problem.rows_per_head + first_row + row) / problem.parts.steps, step(row));
  }

  CK_DEVICE int64_t part(int row) const {
    return (cache_head() * problem.rows_per_head + first_row + row) * problem.parts.splits + split;
  }

  template <class T>
  CK_DEVICE const T* first_slot(const Heads& cache) const {
    return static_cast<const T*>(cache.data) + cache.offset(batch, head, 0);
  }

  // The middles of a slot's page, which the steps follow.
  CK_DEVICE const float* grid(const float* grids, int slot) const {
    return grids + (cache_head() * (problem.capacity / kPageRows) + slot / kPageRows) * 2 * problem.parts.channels;
  }

 private:
  CK_DEVICE int64_t cache_head() const { return int64_t{batch} * problem.kv_heads + head; }
};

// A code in the last byte of 2^23 is a float already, which spares the slow conversion unit.
CK_DEVICE float code_at(const Pack<int8_t, Heads::kRun>& pack, int i) {
  return __uint_as_float(__byte_perm(pack.words[i / 4] ^ 0x80808080u, 0x4b000000u, 0x7440 + i % 4)) - (0x1p23f + 128);
}

// Of a run of channels in one page.
struct Grid {
  static constexpr int kRun = Heads::kRun;
  Floats<kRun> middle, step;

  static CK_DEVICE Grid load(const float* middles, int channels) {
    return {load_floats<kRun>(middles), load_floats<kRun>(middles + channels)};
  }
  CK_DEVICE Floats<kRun> decode(const Pack<int8_t, kRun>& codes) const {
    return make_floats<kRun>([&](int i) { return fmaf(code_at(codes, i), step[i], middle[i]); });
  }
};

}  // namespace ck::decoding
