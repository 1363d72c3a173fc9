// Which keys the queries of local attention see. A tile is a box of 64 queries, and its halo all keys that one sees.
#pragma once

#include <algorithm>

#include "core/divide.cuh"

namespace ck::local {

constexpr int kTileBits = 6, kTileQueries = 1 << kTileBits, kMaxPlanes = 256, kMaxExtent = 1 << 29;

// A centred window moves inwards at a border, or is cut there. A causal one ends at the query.
enum class Border : int { kMoves, kCuts, kCausal };

struct Range {
  int first, end;
};

struct Axis {
  int queries, keys, widest;
  Border border;
  int tile_bits, shift;  // the bits of a query's number within its tile that this axis has
  uint64_t repeat;       // a bit for each value of the bits above those
  IndexDivisor tiles, halo;

  int tile_count(int bits) const { return static_cast<int>(ceil_div(queries, 1 << bits)); }
  int halo_size(int bits) const { return std::min(keys, std::min(queries, 1 << bits) + widest - 1); }

  void set_tile(int bits, int lower_bits) {
    tile_bits = bits, shift = lower_bits, repeat = 0;
    tiles = IndexDivisor(tile_count(bits)), halo = IndexDivisor(halo_size(bits));
    for (int bit = 0; bit < kTileQueries; bit += 1 << (bits + shift)) repeat |= uint64_t{1} << bit;
  }

  CK_DEVICE int position(int origin, int query) const { return origin + (query >> shift & ((1 << tile_bits) - 1)); }

  // The queries are the last of the keys.
  CK_DEVICE int first_of_halo(int origin) const {
    const int first = border == Border::kCausal ? origin + keys - queries - widest + 1 : origin - widest / 2;
    return max(min(first, keys - static_cast<int>(halo.divisor)), 0);
  }

  CK_DEVICE Range viewers(int key, int size) const {
    if (border == Border::kCausal) return {key - (keys - queries), key - (keys - queries) + size};
    const bool moves = border == Border::kMoves;
    return {moves && key < size ? 0 : key + size / 2 - size + 1,
            moves && key >= keys - size ? queries : key + size / 2 + 1};
  }

  // A bit for each query of the tile that sees the key, as far as this axis goes.
  CK_DEVICE uint64_t viewers_in_tile(int origin, int key, int size) const {
    const Range range = viewers(key, size);
    const int first = max(range.first - origin, 0), count = min(range.end - origin, 1 << tile_bits) - first;
    return count > 0 ? (~uint64_t{0} >> (kTileQueries - (count << shift)) << (first << shift)) * repeat : 0;
  }
};

struct Boxes {
  Axis time, height, width;
  int window_planes;  // 0 if all planes have the widest window
  struct {
    int height, width;
  } windows[kMaxPlanes];

  int64_t tile_count() const { return int64_t{time.tiles.divisor} * height.tiles.divisor * width.tiles.divisor; }

  // The shape that meets the fewest keys in all.
  void choose_tile() {
    double least = INFINITY;
    const auto cost = [](const Axis& axis, int bits) {
      return static_cast<double>(axis.tile_count(bits)) * axis.halo_size(bits);
    };
    for (int t = 0; t <= kTileBits; ++t) {
      for (int h = 0, w = kTileBits - t; w >= 0; ++h, --w) {
        const double keys = cost(time, t) * cost(height, h) * cost(width, w);
        if (keys < least) least = keys, time.set_tile(t, h + w), height.set_tile(h, w), width.set_tile(w, 0);
      }
    }
  }
};

struct Key {
  int token;  // -1 past the halo
  uint64_t viewers;
};

class Tile {
 public:
  // Leaves the batch item in `index`.
  CK_DEVICE Tile(const Boxes& boxes, uint32_t& index) : boxes_(boxes) {
    w_ = boxes.width.tiles.split(index) << boxes.width.tile_bits;
    h_ = boxes.height.tiles.split(index) << boxes.height.tile_bits;
    t_ = boxes.time.tiles.split(index) << boxes.time.tile_bits;
  }

  CK_DEVICE int key_count() const {
    return boxes_.time.halo.divisor * boxes_.height.halo.divisor * boxes_.width.halo.divisor;
  }

  // -1 where the tile overhangs.
  CK_DEVICE int query_token(int query) const {
    const Axis &time = boxes_.time, &height = boxes_.height, &width = boxes_.width;
    const int t = time.position(t_, query), h = height.position(h_, query), w = width.position(w_, query);
    return t < time.queries && h < height.queries && w < width.queries ? (t * height.queries + h) * width.queries + w
                                                                       : -1;
  }

  CK_DEVICE Key key(uint32_t number) const {
    if (static_cast<int>(number) >= key_count()) return {-1, 0};
    const Axis &time = boxes_.time, &height = boxes_.height, &width = boxes_.width;
    const int w = width.first_of_halo(w_) + width.halo.split(number),
              h = height.first_of_halo(h_) + height.halo.split(number);
    const int t = time.first_of_halo(t_) + number;
    const bool varies = boxes_.window_planes;
    return {(t * height.keys + h) * width.keys + w,
            time.viewers_in_tile(t_, t, time.widest) &
                height.viewers_in_tile(h_, h, varies ? boxes_.windows[t].height : height.widest) &
                width.viewers_in_tile(w_, w, varies ? boxes_.windows[t].width : width.widest)};
  }

 private:
  const Boxes& boxes_;
  int t_, h_, w_;
};

}  // namespace ck::local
