// The loads of a wide forward kernel whose tile's rows share a list of keys. The producer looks up
// each step's keys, and two more warps gather them by cp.async.
#pragma once

#include "sm90/wide/query_loads.h"

namespace sdpa {

struct GatherStepData {
  KeyStep step;
  KeySource sources[2];  // of the keys, and of the values
  KeyList<64> keys;

  DEVICE const int* first_key() const { return keys.positions; }
};

template <class C>
struct GatherRecords : WideRecords<C, typename QueryWalk<C>::Tile, GatherStepData> {
  DEVICE void init() { GatherRecords::WideRecords::init(kCopiers); }
};

// A warp that gathers half of each step's keys. Eight lanes share a key.
template <class C, class Shared>
class Gatherer {
 public:
  DEVICE Gatherer(Shared& shared, int half)
      : shared_(shared), first_(32 * half + lane_index() / 8) {}

  template <class Inputs>
  DEVICE void run() {
    for (u32 count = 0;; ++count) {
      shared_.step_pipeline.wait(count);
      const GatherStepData& data = shared_.steps[count % 2];
      if (warp_any(data.step.cover == Cover::kEmpty))
        return ptx::commit_copies(), ptx::wait_copies<0>();
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) rows_[i] = data.keys.rows[first_ + 4 * i];
      const KeySource sources[2] = {data.sources[0], data.sources[1]};
      shared_.step_pipeline.release(count);
      Inputs::stream_block(*this, sources);
    }
  }

  template <bool kOfValues, bool kSummed, int kParts>
  DEVICE void stream(const KeySource (&sources)[2]) {
    using Part = typename Parts<C>::Part;
    constexpr int kColumns = kOfValues ? kValueDim : kHeadDim;
    auto& ring = shared_.products.ring;
    for_rolled<kParts>([&](int nth) {
      int column =
          Parts<C>::template column<(kSummed && !C::kLatent)>(nth) + 8 * (lane_index() % 8);
      KeySource source = {sources[kOfValues].start + column, sources[kOfValues].stride};
      u32 part = shared_.parts[ring.stage(item_)].address();
      ring.wait_until_free(item_);
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        u32 target = part + Part::offset(first_ + 4 * (i % 2), 8 * (lane_index() % 8)) +
                     i / 2 * 8 * kRowBytes;
#pragma unroll
        for (int slab = 0; slab < Part::kSlabs; ++slab) {
          bool exists = kColumns == kParts * C::kPartColumns || column + 64 * slab < kColumns;
          ptx::copy_async(target + slab * Part::kSlabBytes, source.at(rows_[i]) + 64 * slab,
                          exists && rows_[i] != kNoRow);
        }
      }
      ring.full[ring.stage(item_++)].arrive_after_copies();
    });
  }

 private:
  static constexpr int kOwnKeys = 8;

  Shared& shared_;
  int first_;
  u32 item_ = 0;
  u32 rows_[kOwnKeys];
};

// The `Loads` of sm90/wide/cta.h.
template <class C, class Inputs>
class GatherLoads : public WideRowLoads<C, Inputs, GatherRecords<C>> {
  using Base = WideRowLoads<C, Inputs, GatherRecords<C>>;
  using Base::params_, Base::shared_;

 public:
  using Base::Base;
  using typename Base::Params, typename Base::Shared, typename Base::Tile;

  static DEVICE void copy(const Params&, Shared& shared, int half) {
    Gatherer<C, Shared>(shared, half).template run<Inputs>();
  }

  // The rows' stage comes free last, so they follow the first step's keys.
  DEVICE void begin_tile(const Tile&, u32) const {}

  DEVICE void step(const Tile& tile, u32 nth, Block block, bool is_first, bool is_last) {
    const Call& call = params_.call;
    auto own_key = [&](int ahead) {
      int place = tile.keys.begin + 64 * block.index + ahead + lane_index();
      return ListedKey::of(call, tile, tile.listed_key(call, place));
    };
    ListedKey first = own_key(0), second = own_key(32);
    GatherStepData& data = shared_.steps[steps_ % 2];
    shared_.step_pipeline.wait_until_free(steps_);
    data.keys.put(lane_index(), first), data.keys.put(32 + lane_index(), second);
    __syncwarp();
    Cover cover = data.keys.cover(tile.visibility, tile.queries.begin, tile.visibility.queries - 1);
    if (ptx::elect_one()) {
      data.step = {0, cover, is_last};
      data.sources[0] = KeySource::of(call.key, tile.batch, tile.key_head);
      if constexpr (!C::kLatent)
        data.sources[1] = KeySource::of(call.value, tile.batch, tile.key_head);
    }
    shared_.step_pipeline.hand_in(steps_++);
    if (is_first) this->load_rows(tile, nth);
  }

  DEVICE void close() { shared_.close(steps_); }

 private:
  u32 steps_ = 0;
};

}  // namespace sdpa
