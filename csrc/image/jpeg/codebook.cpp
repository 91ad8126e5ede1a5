#include "image/jpeg/codebook.h"

#include <span>
#include <utility>

namespace pyshard::image::jpeg {
namespace {

template <typename Entry, int kAdvance>
constexpr auto kIdle = [] {
  Table<Entry, 1> table;
  for (Entry& entry : table.entries) entry.advance = kAdvance;
  return table;
}();

}  // namespace

bool Codebook::assign(const Frame& frame) {
  shape_ = {.blocks = frame.blocks()};
  for (int block = 0; block < shape_.blocks; ++block) {
    const Component& component = frame.components[frame.component_of(block)];
    if (block == 0 || !component.coded_like(frame.components[frame.component_of(block - 1)])) {
      Codes& codes = codes_[shape_.distinct_codes++];
      if (codes.dc_code.table() != component.dc || codes.ac_code.table() != component.ac) {
        codes.can_decode = codes.can_skip = false;
        if (!codes.dc_code.assign(component.dc) || !codes.ac_code.assign(component.ac))
          return false;
      }
    }
    shape_.codes[block] = shape_.distinct_codes - 1;
  }
  period_ = shape_.distinct_codes == 1 ? 1 : shape_.blocks;
  return true;
}

template <typename Entry, typename TableFor>
void Codebook::build(Machine<Entry>& machine, TableFor table_for) const {
  for (int block = 0; block < shape_.blocks; ++block) {
    const size_t next = first_state((block + 1) % shape_.blocks);
    for (int values = kLowestValues; values < kEndOfBlock + kBlockValues; ++values) {
      const size_t state = first_state(block) + values;
      const bool ended = values >= kBlockValues;
      machine.settled[state] = static_cast<uint16_t>(ended ? next : state);
      machine.ended[state] = ended ? 1 : 0;
      if (values >= kEndOfBlock || values < kEscape) {
        machine.table[state] = kIdle<Entry, 0>.entries.data();
        machine.place[state] = kBlockValues;
        continue;
      }
      // A block that ended on a value moves on, or idling would overwrite that.
      machine.table[state] = ended ? kIdle<Entry, kEndOfBlock - kBlockValues>.entries.data()
                                   : table_for(codes_[shape_.codes[block]], values);
      // As in libjpeg, a run of zeros that leaves the block puts its value in the last place.
      machine.place[state] =
          values < 0 ? kBlockValues : kPlaceOfValue[std::clamp(values, 1, kBlockValues) - 1];
    }
  }
}

const Machine<Skip>& Codebook::skip_machine() {
  for (Codes& codes : std::span(codes_).first(shape_.distinct_codes)) {
    if (codes.can_skip) continue;
    codes.dc_code.fill(codes.dc_skip.entries);
    codes.ac_code.fill(codes.ac_skip.entries);
    codes.ac_code.fill_with_several(codes.several_ac_skips);
    codes.ac_code.fill_second(codes.second_skip);
    codes.can_skip = true;
  }
  if (std::exchange(skip_shape_, shape_) == shape_) return skip_;
  build(skip_, [](const Codes& codes, int values) {
    if (values < 0) return codes.second_skip.entries.data();
    if (values == 0) return codes.dc_skip.entries.data();
    // A block whose last value is not zero has no end symbol, so near there each symbol counts.
    return values + kMostSkipped < kBlockValues ? codes.several_ac_skips.entries.data()
                                                : codes.ac_skip.entries.data();
  });
  return skip_;
}

const Machine<Symbol>& Codebook::decode_machine() {
  for (Codes& codes : std::span(codes_).first(shape_.distinct_codes)) {
    if (codes.can_decode) continue;
    codes.dc_code.fill(codes.dc.entries);
    codes.ac_code.fill(codes.ac.entries);
    codes.ac_code.fill_second(codes.second);
    codes.can_decode = true;
  }
  if (std::exchange(decode_shape_, shape_) == shape_) return decode_;
  build(decode_, [](const Codes& codes, int values) {
    if (values < 0) return codes.second.entries.data();
    return values == 0 ? codes.dc.entries.data() : codes.ac.entries.data();
  });
  return decode_;
}

Symbol Codebook::read(size_t state, uint64_t bits) const {
  const Codes& codes = codes_[shape_.codes[state / kStatesPerBlock]];
  return (values_in(state) == 0 ? codes.dc_code : codes.ac_code).read(bits);
}

}  // namespace pyshard::image::jpeg
