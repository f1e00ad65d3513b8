// How a wave reads and writes a row: as bytes, as numbers, or as quantised numbers.
#pragma once

#include "numbers.h"

namespace moeway {

// Up to 4 KiB of a row's bytes in a wave's registers. A longer row is shared between waves.
class Piece {
 public:
  static constexpr u32 kVectors = 4, kBytes = kVectors * kLanes * sizeof(Bytes16);

  MOEWAY_DEVICE static u32 num_pieces(u64 row_bytes) { return ceil_div(row_bytes, kBytes); }

  // Piece `piece_idx` of a row, with every byte set to `fill`.
  MOEWAY_DEVICE Piece(u64 row_bytes, u32 piece_idx, u8 fill = 0)
      : begin_(u64(piece_idx) * kBytes), size_(min<u64>(row_bytes - begin_, kBytes)), tail_(fill) {
    MOEWAY_UNROLL
    for (u32 i = 0; i < kVectors; ++i) vectors_[i] = Bytes16{} + fill * 0x01010101u;
  }

  MOEWAY_DEVICE void load(const u8* row) {
    MOEWAY_UNROLL
    for (u32 i = 0; i < kVectors; ++i) {
      if (at(i) + 16 <= size_) vectors_[i] = load_streaming<Bytes16>(row + begin_ + at(i));
    }
    if (tail_at() < size_) tail_ = load_streaming<u8>(row + begin_ + tail_at());
    // This makes the wave wait for the loads here. Otherwise each store would wait for them, and so
    // also for the store before it.
    MOEWAY_UNROLL
    for (u32 i = 0; i < kVectors; ++i) vectors_[i] = per_lane(vectors_[i]);
    tail_ = per_lane<u32>(tail_);
  }

  MOEWAY_DEVICE void store(u8* row) const {
    MOEWAY_UNROLL
    for (u32 i = 0; i < kVectors; ++i) {
      if (at(i) + 16 <= size_) store_streaming(row + begin_ + at(i), vectors_[i]);
    }
    if (tail_at() < size_) store_streaming(row + begin_ + tail_at(), tail_);
  }

 private:
  MOEWAY_DEVICE u32 at(u32 vector) const { return (vector * kLanes + lane_) * 16; }
  MOEWAY_DEVICE u32 tail_at() const { return size_ / 16 * 16 + lane_; }

  u32 lane_ = lane_idx();
  u64 begin_;
  u32 size_;
  Bytes16 vectors_[kVectors];
  u8 tail_;
};

// A row of all-ones bytes is NaN in every format that sums are kept or stored in.
constexpr u8 kNanByte = 0xff;

template <class F>
constexpr u64 kStepBytes = kStep * sizeof(typename F::Bits);

// A lane's *share* of one step of a row of `width` values: the `num_values` that start at `begin`.
// Those are eight, except at the row's end and past it.
struct Share {
  u64 width;
  u64 begin;
  // If this is computed as `begin < width ? ... : 0`, clang 22 wrongly takes `i < num_values` for
  // true in dot.hip.
  u32 num_values;
  // Only blockwise.h reads these: the share's first column in the whole row, and the number of
  // values that have one scale.
  u32 column = 0, block_len = 1;

  MOEWAY_DEVICE Share(u64 row_width, u32 step)
      : width(row_width),
        begin(u64(step) * kStep + lane_idx() * kPerLane),
        num_values(min<u64>(saturating_sub(width, begin), kPerLane)) {}

  MOEWAY_DEVICE Share within(u32 first_column, u32 values_per_block) const {
    Share share = *this;
    share.column = first_column + begin;
    share.block_len = values_per_block;
    return share;
  }

  MOEWAY_DEVICE static u32 num_steps(u64 width) { return ceil_div(width, kStep); }
};

// A share as it lies in an array. A value past the end of the row is zero or a copy of the last
// one, so it never changes the largest magnitude.
template <class F>
struct Plain {
  using Format = F;
  using Bits = typename F::Bits;
  static constexpr bool kQuantised = false;
  static constexpr u32 kVectors = kPerLane * sizeof(Bits) / sizeof(Bytes16);
  typedef Bits Values __attribute__((vector_size(kPerLane * sizeof(Bits))));
  struct Vectors {
    Bytes16 at[kVectors];
  };

  Values values = {};

  MOEWAY_DEVICE typename F::Wide get(u32 i) const { return F::widen(values[i]); }
  MOEWAY_DEVICE void set(u32 i, typename F::Wide x) { values[i] = F::narrow(x); }

  MOEWAY_DEVICE static Plain of(const typename F::Wide (&numbers)[kPerLane]) {
    Plain plain;
    MOEWAY_UNROLL
    for (u32 i = 0; i < kPerLane; ++i) plain.set(i, numbers[i]);
    return plain;
  }

  // Nothing is to be done for a share that travels unchanged.
  MOEWAY_DEVICE void encode(const Plain& plain) { values = plain.values; }

  MOEWAY_DEVICE void load(const u8* row, const Share& share) {
    const u8* first = row + share.begin * sizeof(Bits);
    if (share.num_values == kPerLane) {
      Vectors vectors;
      MOEWAY_UNROLL
      for (u32 i = 0; i < kVectors; ++i) vectors.at[i] = load_streaming<Bytes16>(first + 16 * i);
      values = __builtin_bit_cast(Values, vectors);
    } else if (share.num_values != 0) {
      MOEWAY_UNROLL
      for (u32 i = 0; i < kPerLane - 1; ++i) {
        values[i] = load_streaming<Bits>(first + min(i, share.num_values - 1) * sizeof(Bits));
      }
    }
  }

  MOEWAY_DEVICE void store(u8* row, const Share& share) const {
    u8* first = row + share.begin * sizeof(Bits);
    if (share.num_values == kPerLane) {
      const Vectors vectors = __builtin_bit_cast(Vectors, values);
      MOEWAY_UNROLL
      for (u32 i = 0; i < kVectors; ++i) store_streaming(first + 16 * i, vectors.at[i]);
    } else {
      for (u32 i = 0; i < share.num_values; ++i) {
        store_streaming<Bits>(first + i * sizeof(Bits), values[i]);
      }
    }
  }
};

// A share as it travels under `wire=`. In the staging area, a row holds the codes of all its
// shares, and then one scale for each block of `Small::kBlock` values.
template <class F, class Small>
struct Quantised {
  using Format = F;
  using Codes = typename Small::Codes;
  using Scale = typename Small::Scale;
  static constexpr bool kQuantised = true;

  Codes codes = 0;
  float scale = 0;

  // Every lane of the wave must call this.
  MOEWAY_DEVICE void encode(const Plain<F>& plain) {
    u32 largest = 0;
    MOEWAY_UNROLL
    for (u32 i = 0; i < kPerLane; ++i) {
      largest = max(largest, magnitude_bits(plain.get(i)));
    }
    MOEWAY_UNROLL
    for (u32 distance = 1; distance < Small::kBlock / kPerLane; distance *= 2) {
      largest = max(largest, shuffle(largest, lane_idx() ^ distance));
    }
    scale = Small::scale_for(largest);
    float values[kPerLane];
    MOEWAY_UNROLL
    for (u32 i = 0; i < kPerLane; ++i) values[i] = Small::unscaled(plain.get(i), scale);
    codes = Small::encode_all(values);
  }

  MOEWAY_DEVICE typename F::Wide get(u32 i) const { return restored<F, Small>(codes, i, scale); }

  MOEWAY_DEVICE void load(const u8* row, const Share& share) {
    if (share.num_values == 0) return;
    codes = load_streaming<Codes>(row + codes_at(share));
    scale = Small::unpack_scale(load_streaming<Scale>(row + scale_at(share)));
  }

  MOEWAY_DEVICE void store(u8* row, const Share& share) const {
    if (share.num_values == 0) return;
    store_streaming(row + codes_at(share), codes);
    if (share.begin % Small::kBlock != 0) return;
    store_streaming(row + scale_at(share), Small::pack_scale(scale));
  }

  MOEWAY_DEVICE static u64 codes_at(const Share& share) {
    return share.begin / kPerLane * sizeof(Codes);
  }

 private:
  MOEWAY_DEVICE static u64 scale_at(const Share& share) {
    return ceil_div(share.width, kPerLane) * sizeof(Codes) +
           share.begin / Small::kBlock * sizeof(Scale);
  }
};

// `Plain` with the parameters of `Quantised`, so that a template can take either.
template <class F, class>
using Unchanged = Plain<F>;

// Fills the result of a call that failed with NaN. For a dtype that is only copied, the caller
// passes the `byte` to fill it with.
MOEWAY_DEVICE void poison(Crew crew, u8* output, u64 num_bytes, u8 byte = kNanByte) {
  for_each_wave(crew, 1, Piece::num_pieces(num_bytes),
                [&](u32, u32 piece) { Piece(num_bytes, piece, byte).store(output); });
}

}  // namespace moeway
