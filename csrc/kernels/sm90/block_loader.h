// The ways in which keys and values reach a Hopper forward kernel's tiles.
//
//   boxes   One TMA box for each slab.
//   pieces  Boxes of kPieceRows keys, each from its own page.
//   copies  Each key by cp.async, widened if it has eight bits.
//
// The last two take too many instructions for the producer, which hands them to two more warps, the
// copiers. There, keys that are not live become zeros. With kReadsWidened, a sequence that
// common/widen.cu has taken comes in boxes from scratch, and any other in copies.
#pragma once

#include "common/bytes.h"
#include "common/missing_pages.h"
#include "common/scales.h"
#include "sm90/tiles.h"

namespace sdpa {

// C has kBlockKV, kPieceRows, kCopiesKeys and kReadsWidened.
template <class C>
constexpr bool kLoadsBoxes = C::kPieceRows == 0 && !C::kCopiesKeys;
template <class C>
constexpr int kPieces = C::kPieceRows ? C::kBlockKV / C::kPieceRows : 1;
constexpr int kCopiers = 2;

// A block of kBlockKV keys.
struct KeyBlock {
  Batch batch;
  int key_head, first;
  Span live;
  bool is_read_once;  // then it should not push out of L2 what other tiles will read

  // Whether one of its pieces ends with keys past the length.
  template <class C>
  DEVICE bool has_tail() const {
    return live.end - first < C::kBlockKV && live.end % max(C::kPieceRows, 1);
  }

  template <class Tile>
  static DEVICE KeyBlock of(const Tile& tile, int first) {
    return {tile.batch, tile.key_head, first, tile.visibility.live_keys(),
            kRagged && tile.reads_alone};
  }
};

// A tile for a copier to fill.
struct CopyOrder {
  u8* tile;  // null ends its work
  ptx::Barrier* full;
  KeyBlock block;
  int column;
  bool of_values, is_summed;
};

// Where a piece lies in its TMA map.
struct alignas(8) Piece {
  int row, entry;
};

// What the page table says of a block, which serves all loads of its keys and values.
struct BlockPages {
  // The page of this lane's piece, or -1 if it is not to be read. With kReadsWidened, the block's
  // first row of the scratch, which is negative if it is not there.
  int own;
  Cover cover;
};

// The copiers' part of shared memory.
template <class C>
struct CopierRecords {
  CopyOrder orders[kCopiers];
  alignas(16) Piece pieces[kCopiers][kPieces<C>];
  Pipeline<1> pipelines[kCopiers];
  ptx::Barrier tails[kCopiers];

  DEVICE void init() {
    for (Pipeline<1>& pipeline : pipelines) pipeline.init(1);
    for (ptx::Barrier& tail : tails) tail.init(1);
  }
};

// The producer's warp calls its functions.
template <class C>
class BlockLoader {
 public:
  using Params = typename C::Params;
  using Records = OnlyIf<!kLoadsBoxes<C>, CopierRecords<C>>;

  DEVICE BlockLoader(const Params& params, Records& shared) : params_(params), shared_(shared) {}

  // Looks up a tile's block that starts at key `first`, and has `cover` if no page is missing.
  DEVICE BlockPages look_up(const auto& tile, int first, Cover cover) const {
    const Call& call = params_.call;
    if constexpr (!kPaged || C::kCopiesKeys) {
      int row = 0;
      if constexpr (C::kReadsWidened)
        row = __ldg(tile.batch.template at<const int>(params_.widened_rows)) + first;
      return {row, with_missing_pages<C::kBlockKV>(call, tile, first, cover)};
    } else {
      int key = own_key(first);
      bool is_live = has_live_key(tile.visibility.live_keys(), key);
      PageSlot slot = PageSlot::of(call, tile.batch, key);
      bool is_missing = slot.is_missing(call);
      return {is_live && !is_missing ? slot.entry : -1,
              warp_any(is_live && is_missing) ? Cover::kMissing : cover};
    }
  }

  // Fills `tile`, the stage of a pipeline's item, from `column` on. One lane runs `write(stage)`
  // first. kSummed is whether a matmul sums over its keys, where even a weight of 0 keeps a NaN.
  template <bool kOfValues, bool kSummed = kOfValues, int kStageCount, class Tile, class Write>
  DEVICE void load(Pipeline<kStageCount>& pipeline, u32 item, Tile& tile, const KeyBlock& block,
                   int page, int column, Write write) {
    const Call& call = params_.call;
    const TensorMap& map = kOfValues ? params_.value_map : params_.key_map;
    int entry = block.batch.map_index(kOfValues ? call.value : call.key);
    ptx::Barrier& full = pipeline.full[pipeline.stage(item)];
    if constexpr (kLoadsBoxes<C>) {
      pipeline.fill(item, Tile::kBytes, write, [&](int, ptx::Barrier&) {
        tile.load(map, column, block.key_head, block.first, entry, full);
      });
    } else {
      Piece piece = C::kReadsWidened ? Piece{page, 0} : piece_of(block, page, entry);
      // Handing over takes longer than one piece does.
      if (C::kReadsWidened
              ? warp_any(page >= 0)
              : !C::kCopiesKeys && kPieces<C> == 1 && !warp_any(kSummed && block.has_tail<C>())) {
        piece = {uniform(piece.row), uniform(piece.entry)};
        pipeline.fill(item, Tile::kBytes, write, [&](int, ptx::Barrier&) {
          tile.load(map, column, block.key_head, piece.row, piece.entry, full);
        });
        return;
      }
      pipeline.wait_until_free(item);
      post({tile.bytes, &full, block, column, kOfValues, kSummed}, piece,
           [&] { write(pipeline.stage(item)); });
    }
  }

  DEVICE void close() {
    if constexpr (!kLoadsBoxes<C>) {
#pragma unroll
      for (int i = 0; i < kCopiers; ++i) post({}, {}, [] {});
    }
  }

 private:
  // Where this lane's piece of a block starts. Hidden, the lane's part is not kept in a register.
  static DEVICE int own_key(int first) { return first + ptx::opaque(lane_index()) * C::kPieceRows; }

  static DEVICE bool has_live_key(Span live, int key) {
    return lane_index() < kPieces<C> && key < live.end && key + C::kPieceRows > live.begin;
  }

  // This lane's. One with no live key, or with no page, lies where TMA reads zeros.
  DEVICE Piece piece_of(const KeyBlock& block, int page, int entry) const {
    const Call& call = params_.call;
    int key = own_key(block.first);
    if (kPaged ? page < 0 : !has_live_key(block.live, key)) return {-C::kPieceRows, 0};
    if constexpr (!kPaged) return {key, entry};
    return {int(u32(key) % call.page_size), entry * call.key.batch[kPageAxis] + page};
  }

  template <class Write>
  DEVICE void post(const CopyOrder& order, Piece piece, Write write) {
    u32 copier = count_ % kCopiers, nth = count_++ / kCopiers;
    shared_.pipelines[copier].wait_until_free(nth);
    if (!C::kCopiesKeys && lane_index() < kPieces<C>) shared_.pieces[copier][lane_index()] = piece;
    if (ptx::elect_one()) write(), shared_.orders[copier] = order;
    shared_.pipelines[copier].hand_in(nth);
  }

  const Params& params_;
  Records& shared_;
  u32 count_ = 0;
};

// Fills one tile in pieces. One with a tail lands on the copier's own
// barrier, which has had `tails` such, and is cleared there before the consumers hear of it.
template <class Tile, class C>
DEVICE void load_pieces(const auto& params, CopierRecords<C>& shared, int copier, u32& tails) {
  const CopyOrder& order = shared.orders[copier];
  Tile& tile = *reinterpret_cast<Tile*>(order.tile);
  int live_rows = order.block.live.end - order.block.first;
  bool has_tail = order.is_summed && order.block.has_tail<C>();
  if (ptx::elect_one()) {
    const TensorMap& map = order.of_values ? params.value_map : params.key_map;
    ptx::Barrier& landed = has_tail ? shared.tails[copier] : *order.full;
    int column = order.column, head = order.block.key_head;
    auto eviction = order.block.is_read_once ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
    landed.arrive_expecting(Tile::kBytes);
    constexpr int kAtOnce = kPieces<C> % 4 ? 1 : 4;
    for_rolled<kPieces<C>, kAtOnce>([&](int first) {
      Piece pieces[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) pieces[i] = shared.pieces[copier][first + i];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        tile.load(map, column, head, pieces[i].row, pieces[i].entry, landed,
                  (first + i) * C::kPieceRows, eviction);
      }
    });
  }
  if (warp_any(has_tail)) {
    shared.tails[copier].wait(tails++ % 2);
    tile.clear({live_rows, round_up(live_rows, max(C::kPieceRows, 1))}, lane_index(), 32);
    ptx::fence_async_shared();
    __syncwarp();
    if (ptx::elect_one()) order.full->arrive();
  }
}

// Fills one tile. Eight lanes share a row, and each takes 16 stored bytes at a time. Eight-bit
// ones land in half of the room that they will need, and the same lane widens them there.
template <class C, class Tile, class Stored = KVElement>
class TileCopy {
 public:
  DEVICE TileCopy(const Call& call, const CopyOrder& order)
      : call_(call),
        tile_(*reinterpret_cast<Tile*>(order.tile)),
        batch_(order.block.batch),
        key_head_(order.block.key_head),
        first_column_(order.column),
        of_values_(order.of_values) {
    const KeyBlock& block = order.block;
    u32 rows[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      int key = block.first + 32 * round + lane_index();
      rows[round] = PageSlot::of(call, block.batch, key).row(call, block.live.holds(key));
      scales_[round] = __float_as_uint(scale_at(rows[round], 0));
      if constexpr (kHasBlocks) scales_[round] |= u64(rows[round]) << 32;
    }
    auto source =
        KeySource::of(order.of_values ? call.value : call.key, block.batch, block.key_head);
    int columns = (order.of_values ? kValueDim : kHeadDim) - order.column;
    source.start += order.column;
    for_own_chunks(rows, [&](const u32(&row)[kAtOnce], int column, auto bytes) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        ptx::copy_async(tile_.address() + bytes(i), source.at(row[i]) + column,
                        row[i] != kNoRow && column < columns);
      }
    });
    ptx::commit_copies();
  }

  DEVICE void finish() {
    ptx::wait_copies<0>();
    if constexpr (sizeof(Stored) == 1) {
      for_own_chunks(scales_, [&](const RowScale(&of_row)[kAtOnce], int column, auto bytes) {
        uint4 stored[kAtOnce];
        float scale[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          stored[i] = chunk_at(bytes(i));
          scale[i] = kHasBlocks && column > 0 ? scale_at(u64(of_row[i]) >> 32, column)
                                              : __uint_as_float(of_row[i]);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          uint2 low = {stored[i].x, stored[i].y}, high = {stored[i].z, stored[i].w};
          chunk_at(bytes(i)) = widened(lands_high() ? high : low, scale[i]);
          chunk_at(bytes(i) ^ 16) = widened(lands_high() ? low : high, scale[i]);
        }
      });
    }
    ptx::fence_async_shared();
  }

 private:
  static constexpr bool kHasBlocks = ScaleFormat<false>::kBlocks + ScaleFormat<true>::kBlocks > 2;
  // The bits of a row's first scale, and above them its PageSlot::row if it has more. Loading the
  // first one early brings the others into L1.
  using RowScale = typename Choice<kHasBlocks, u64, u32>::Type;
  static constexpr int kRounds = ceil_div(C::kBlockKV, 32), kPerChunk = 16 / sizeof(Stored),
                       kAtOnce = kHasBlocks ? 2 : 4;

  // Half of a row's lanes land in the second of their two chunks, so that all use other banks.
  static DEVICE bool lands_high() { return sizeof(Stored) == 1 && lane_index() % 8 >= 4; }

  DEVICE uint4& chunk_at(u32 bytes) { return *reinterpret_cast<uint4*>(tile_.bytes + bytes); }

  static DEVICE uint4 widened(uint2 stored, float scale) {
    return widen_eight < Stored, QElement, kKeyScale || kValueScale > (stored, scale);
  }

  DEVICE float scale_at(u32 row, int column) const {
    column += first_column_;
    return of_values_ ? ScaleFormat<true>::read(call_, batch_, key_head_, row, column)
                      : ScaleFormat<false>::read(call_, batch_, key_head_, row, column);
  }

  // Calls `visit(of those rows, column, bytes)` for a chunk of kAtOnce rows, so that their
  // latencies overlap. `bytes(i)` is where the ith lands. Lane i has `of_rows[round]` for row 32 *
  // round + i.
  template <class OfRow, class Visit>
  DEVICE void for_own_chunks(const OfRow (&of_rows)[kRounds], Visit visit) {
    constexpr int kWidth = Tile::kSlabs * Tile::kSlabColumns;
    for_rolled<C::kBlockKV, 4 * kAtOnce>([&](int first) {
      OfRow own = of_rows[0], found[kAtOnce];
#pragma unroll
      for (int round = 1; round < kRounds; ++round)
        own = first >= 32 * round ? of_rows[round] : own;
      auto row = [&](int i) { return first + 4 * i + lane_index() / 8; };
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) found[i] = __shfl_sync(kAllLanes, own, row(i));
#pragma unroll 1
      for (u32 column = lane_index() % 8 * kPerChunk; column < kWidth; column += 8 * kPerChunk) {
        visit(found, column,
              [&](int i) { return Tile::offset(row(i), column + 8 * lands_high()); });
      }
    });
  }

  const Call& call_;
  Tile& tile_;
  Batch batch_;
  int key_head_, first_column_;
  bool of_values_;
  RowScale scales_[kRounds];
};

// The whole work of a copier's warp. The pointers give the tiles' types.
template <class C, class Keys, class Values>
DEVICE void run_copier(const auto& params, CopierRecords<C>& shared, int copier, Keys*, Values*) {
  Pipeline<1>& pipeline = shared.pipelines[copier];
  const CopyOrder& order = shared.orders[copier];
  for (u32 count = 0, tails = 0;; ++count) {
    pipeline.wait(count);
    if (warp_any(!order.tile)) return;
    auto fill = [&]<class Tile>(Tile*) {
      if constexpr (C::kCopiesKeys) {
        ptx::Barrier* full = order.full;
        TileCopy<C, Tile> copy(params.call, order);
        pipeline.release(count);
        copy.finish();
        __syncwarp();
        if (ptx::elect_one()) full->arrive();
      } else {
        load_pieces<Tile>(params, shared, copier, tails);
        pipeline.release(count);
      }
    };
    if (kSame<Keys, Values> || warp_any(order.of_values)) {
      fill(static_cast<Values*>(nullptr));
    } else {
      fill(static_cast<Keys*>(nullptr));
    }
  }
}

}  // namespace sdpa
