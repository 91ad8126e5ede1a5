#include "image/jpeg/codebook.h"

#include <span>

namespace pyshard::image::jpeg {

bool Codebook::assign(const Frame& frame) {
  shape_ = {.blocks = frame.blocks()};
  for (int block = 0; block < shape_.blocks; ++block) {
    const Component& component = frame.components[frame.component_of(block)];
    if (block == 0 || !component.coded_like(frame.components[frame.component_of(block - 1)])) {
      Codes& codes = codes_[shape_.distinct_codes++];
      if (codes.dc_code.table() != component.dc || codes.ac_code.table() != component.ac) {
        codes.can_decode = codes.can_skip = false;
        if (!codes.dc_code.assign(component.dc) || !codes.ac_code.assign(component.ac)) return false;
      }
    }
    shape_.codes[block] = shape_.distinct_codes - 1;
  }
  period_ = shape_.distinct_codes == 1 ? 1 : shape_.blocks;
  return true;
}

size_t Codebook::settle(size_t state) const {
  if (state % kStatesPerBlock < kBlockValues) return state;
  const size_t next = state / kStatesPerBlock + 1;
  return next == static_cast<size_t>(shape_.blocks) ? 0 : next * kStatesPerBlock;
}

const SkipMachine& Codebook::skip_machine() {
  for (Codes& codes : std::span(codes_).first(shape_.distinct_codes)) {
    if (codes.can_skip) continue;
    codes.dc_code.fill(codes.dc_skip);
    codes.ac_code.fill(codes.ac_skip);
    codes.ac_code.fill_with_several(codes.several_ac_skips);
    codes.can_skip = true;
  }
  if (skip_shape_ == shape_) return skip_;
  for (size_t state = 0; state < shape_.blocks * kStatesPerBlock; ++state) {
    const size_t settled = settle(state);
    const size_t values = settled % kStatesPerBlock;
    const Codes& codes = codes_[shape_.codes[settled / kStatesPerBlock]];
    // A block whose last value is not zero has no end symbol, so near there each symbol counts.
    const SkipTable& ac =
        values + kMostSkipped < kBlockValues ? codes.several_ac_skips : codes.ac_skip;
    skip_.table[state] = values == 0 ? codes.dc_skip.data() : ac.data();
    skip_.settled[state] = static_cast<uint32_t>(settled);
    skip_.step[state] = settled == state ? 0 : sizeof(uint32_t);
  }
  skip_shape_ = shape_;
  return skip_;
}

const DecodeMachine& Codebook::decode_machine() {
  for (Codes& codes : std::span(codes_).first(shape_.distinct_codes)) {
    if (codes.can_decode) continue;
    codes.dc_code.fill(codes.dc);
    codes.ac_code.fill(codes.ac);
    codes.can_decode = true;
  }
  if (decode_shape_ == shape_) return decode_;
  const size_t mcu_bytes = size_t{1} * shape_.blocks * kBlockValues * sizeof(int16_t);
  for (size_t state = 0; state < shape_.blocks * kStatesPerBlock; ++state) {
    const size_t settled = settle(state);
    const Codes& codes = codes_[shape_.codes[settled / kStatesPerBlock]];
    // As in libjpeg, a run of zeros that leaves the block puts its value in the last place.
    const size_t value = std::clamp<size_t>(state % kStatesPerBlock, 1, kBlockValues) - 1;
    decode_.table[state] = settled % kStatesPerBlock == 0 ? codes.dc.data() : codes.ac.data();
    decode_.settled[state] = static_cast<uint32_t>(settled);
    decode_.place[state] =
        static_cast<uint16_t>(state / kStatesPerBlock * kBlockValues + kPlaceOfValue[value]);
    decode_.step[state] = settled == 0 && state != 0 ? mcu_bytes : 0;
  }
  decode_shape_ = shape_;
  return decode_;
}

Symbol Codebook::read(size_t state, uint64_t bits) const {
  const size_t settled = settle(state);
  const Codes& codes = codes_[shape_.codes[settled / kStatesPerBlock]];
  return (settled % kStatesPerBlock == 0 ? codes.dc_code : codes.ac_code).read(bits);
}

}  // namespace pyshard::image::jpeg
