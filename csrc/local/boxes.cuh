// Which keys the queries of local attention see. A tile is a box of queries, and its halo all keys that one sees.
#pragma once

#include <algorithm>

#include "core/divide.cuh"
#include "core/pack.cuh"
#include "platform/lanes.cuh"

namespace ck::local {

// Each warp has up to 32 neighbouring queries of its tile.
constexpr int kWarpBits = 2, kWarps = 1 << kWarpBits, kThreads = kWarps * kWarp;
constexpr int kMaxPlanes = 256, kMaxExtent = 1 << 29;

// A centred window moves inwards at a border, or is cut there. A causal one ends at the query.
enum class Border : int { kMoves, kCuts, kCausal };

struct Range {
  int first, end;
};

struct Axis {
  int queries, keys, widest;
  Border border;
  int tile_size, shift;  // a query's number within its tile has its place along this axis from that bit on
  IndexDivisor tiles, halo;

  int tile_count(int bits) const { return static_cast<int>(ceil_div(queries, 1 << bits)); }
  int halo_size(int bits) const { return std::min(keys, std::min(queries, 1 << bits) + widest - 1); }

  void set_tile(int bits, int lower_bits) {
    tile_size = 1 << bits, shift = lower_bits;
    tiles = IndexDivisor(tile_count(bits)), halo = IndexDivisor(halo_size(bits));
  }

  CK_DEVICE int place(int query) const { return query >> shift & (tile_size - 1); }

  // The queries are the last of the keys.
  CK_DEVICE int first_of_halo(int origin) const {
    const int first = border == Border::kCausal ? origin + keys - queries - widest + 1 : origin - widest / 2;
    return max(min(first, keys - static_cast<int>(halo.divisor)), 0);
  }

  // Key `aligned` is where the window of the tile's first query ends if causal, and otherwise its middle.
  struct Origin {
    int query, key, aligned;
  };

  CK_DEVICE Origin origin(int tile) const {
    const int query = tile * tile_size;
    return {query, first_of_halo(query), query + keys - queries};
  }

  // The places in the tile that see the key, as far as this axis goes.
  CK_DEVICE Range viewers(const Origin& origin, int key, int size) const {
    const int first = key - origin.aligned - (border == Border::kCausal ? 0 : (size - 1) >> 1);
    const int margin = border == Border::kMoves ? size : 0;
    return {key < margin ? 0 : min(max(first, 0), tile_size),
            key >= keys - margin ? tile_size : min(max(first + size, 0), tile_size)};
  }
};

struct Boxes {
  Axis time, height, width;
  bool are_views_wide;  // whether each warp sees over half of the halo, along the first axis that the warps divide
  int window_planes;    // 0 if all planes have the widest window
  struct {
    int height, width;
  } windows[kMaxPlanes];

  int64_t tile_count() const { return int64_t{time.tiles.divisor} * height.tiles.divisor * width.tiles.divisor; }

  // The shape for which the fewest keys are fetched and met. A warp passes over planes and rows that it does not see,
  // and meeting a key costs about twice as much as fetching it.
  void choose_tile(int tile_bits) {
    double least = INFINITY;
    for (int t = 0; t <= tile_bits; ++t) {
      for (int h = 0, w = tile_bits - t; w >= 0; ++h, --w) {
        const auto keys = [&](int t, int h) {
          return 1.0 * time.halo_size(t) * height.halo_size(h) * width.halo_size(w);
        };
        const double met = keys(std::max(t - kWarpBits, 0), std::max(h - std::max(kWarpBits - t, 0), 0));
        const double cost = (keys(t, h) + 2 * met) * time.tile_count(t) * height.tile_count(h) * width.tile_count(w);
        if (cost < least) least = cost, time.set_tile(t, h + w), height.set_tile(h, w), width.set_tile(w, 0);
      }
    }
    const Axis& divided = time.tile_size > 1 ? time : height;
    const int seen = divided.halo_size(std::max(ceil_log2(divided.tile_size) - kWarpBits, 0));
    are_views_wide = 2u * seen > divided.halo.divisor;
  }
};

// A bit for each query of a tile, in a word for each warp.
using QuerySet = Pack<uint32_t, kWarps>;

// In shared memory. For each axis in turn, and each place from 0 to the tile's size: the queries from that place on.
struct QuerySets {
  __align__(16) uint32_t words[kThreads + 5][kWarps];

  // By the whole block, before a barrier.
  CK_DEVICE void fill(const Boxes& boxes, int warp_queries) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    int entry = 0;
    const auto add = [&](const Axis& axis) {
      const int own = lane < warp_queries ? axis.place(warp * warp_queries + lane) : -1;
#pragma unroll 1
      for (int place = 0; place <= axis.tile_size; ++place, ++entry) {
        const uint32_t word = lanes_where(own >= place);
        if (lane == 0) words[entry][warp] = word;
      }
    };
    add(boxes.time), add(boxes.height), add(boxes.width);
  }

  CK_DEVICE void narrow(QuerySet& set, int axis_entry, Range places) const {
    const QuerySet from = QuerySet::load(words[axis_entry + places.first]),
                   beyond = QuerySet::load(words[axis_entry + places.end]);
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) set.words[warp] &= from.words[warp] & ~beyond.words[warp];
  }
};

struct Key {
  int token;  // -1 if no query sees it
  QuerySet viewers;
};

class Tile {
 public:
  struct Origin {
    Axis::Origin t, h, w;
  };

  // Leaves the batch item in `index`.
  static CK_DEVICE Origin locate(const Boxes& boxes, uint32_t& index) {
    const int w = boxes.width.tiles.split(index), h = boxes.height.tiles.split(index),
              t = boxes.time.tiles.split(index);
    return {boxes.time.origin(t), boxes.height.origin(h), boxes.width.origin(w)};
  }

  CK_DEVICE Tile(const Boxes& boxes, const Origin& origin) : boxes_(boxes), t_(origin.t), h_(origin.h), w_(origin.w) {}

  CK_DEVICE int key_count() const {
    return boxes_.time.halo.divisor * boxes_.height.halo.divisor * boxes_.width.halo.divisor;
  }

  // -1 where the tile overhangs.
  CK_DEVICE int query_token(int query) const {
    const Axis &time = boxes_.time, &height = boxes_.height, &width = boxes_.width;
    const int t = t_.query + time.place(query), h = h_.query + height.place(query), w = w_.query + width.place(query);
    return t < time.queries && h < height.queries && w < width.queries ? (t * height.queries + h) * width.queries + w
                                                                       : -1;
  }

  CK_DEVICE Key key(uint32_t number, const QuerySets& sets) const {
    if (static_cast<int>(number) >= key_count()) return {-1, {}};
    const Axis &time = boxes_.time, &height = boxes_.height, &width = boxes_.width;
    const int w = w_.key + width.halo.split(number), h = h_.key + height.halo.split(number);
    const int t = t_.key + number;
    const bool varies = boxes_.window_planes;
    QuerySet viewers = {{~0u, ~0u, ~0u, ~0u}};
    sets.narrow(viewers, 0, time.viewers(t_, t, time.widest));
    sets.narrow(viewers, time.tile_size + 1, height.viewers(h_, h, varies ? boxes_.windows[t].height : height.widest));
    sets.narrow(viewers, time.tile_size + height.tile_size + 2,
                width.viewers(w_, w, varies ? boxes_.windows[t].width : width.widest));
    const bool is_seen = viewers.words[0] | viewers.words[1] | viewers.words[2] | viewers.words[3];
    return {is_seen ? (t * height.keys + h) * width.keys + w : -1, viewers};
  }

 private:
  const Boxes& boxes_;
  Axis::Origin t_, h_, w_;
};

}  // namespace ck::local
