#include "tar/members.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "base/error.h"
#include "base/limits.h"
#include "tar/header.h"

namespace pyshard::tar {
namespace {

// Serves small reads from one larger one. Headers come in clusters, with small members between them
// and a large member after each, so it reads as much as the recent clusters have needed.
class Window {
 public:
  explicit Window(const io::Source& source) : source_(source) {}

  // The caller has checked the range. The view lasts until the next call.
  std::string_view read(uint64_t offset, size_t size) {
    if (offset < start_ || offset + size > start_ + bytes_.size()) fill(offset, size);
    used_end_ = offset + size;
    return bytes_.substr(offset - start_, size);
  }

 private:
  static constexpr uint64_t kMost = 65536;
  // Copying this much costs about as much as a system call.
  static constexpr uint64_t kGap = 4096;

  void fill(uint64_t offset, uint64_t size) {
    const uint64_t used = used_end_ - cluster_start_;
    uint64_t wanted = used;
    if (offset > used_end_ + kGap) {
      cluster_start_ = offset;
      wanted = usual_ = std::max(std::min(used, kMost), usual_ - usual_ / 8);
    }
    const size_t length =
        std::min(std::max(std::min(wanted, kMost), size), source_.size() - offset);
    char* data = buffer_.reserve_chars(length);
    source_.read(offset, {data, length});
    start_ = offset;
    bytes_ = {data, length};
  }

  const io::Source& source_;
  Buffer buffer_;
  std::string_view bytes_;
  uint64_t start_ = 0;
  uint64_t used_end_ = 0;
  uint64_t cluster_start_ = 0;
  uint64_t usual_ = 0;
};

class Scanner {
 public:
  Scanner(const io::Source& source, ScanControl& control)
      : window_(source), size_(source.size()), control_(control) {}

  Listing run() && {
    try {
      if (size_ == 0) throw DataError("the file is empty");
      while (offset_ < size_) {
        if (offset_ - reported_ >= kReportBytes) report(offset_);
        step();
      }
      if (zeros_ >= kEndMarkerBytes + kUsualRecordBytes) check_zeros_are_padding();
      if (extended_) throw DataError("the file is cut short: it ends after an extension header");
    } catch (const DataError& error) {
      listing_.damage = std::string(error.what()) + " (offset " + std::to_string(offset_) + ")";
    }
    report(size_);
    return std::move(listing_);
  }

 private:
  static constexpr uint64_t kReportBytes = 1 << 20;
  static constexpr uint64_t kUsualRecordBytes = 20 * kBlockBytes;
  static constexpr uint64_t kEndMarkerBytes = 2 * kBlockBytes;
  // The limit on all names grows with the members, so any number of ordinary names is allowed.
  static constexpr uint64_t kBaseNameBytes = uint64_t{256} << 20;
  static constexpr uint64_t kNameBytesPerMember = 256;

  void report(uint64_t offset) {
    if (control_.cancelled) throw Cancelled();
    control_.bytes_done += offset - std::exchange(reported_, offset);
  }

  // Short at the end of a file that is cut.
  std::string_view block_at(uint64_t offset) {
    return window_.read(offset, std::min(kBlockBytes, size_ - offset));
  }

  void step() {
    std::string_view block = block_at(offset_);
    if (is_zero(block) && (block.size() == kBlockBytes || offset_ > 0)) return skip_zeros(block);
    if (zeros_ > 0 && is_filler(offset_)) {
      listing_.has_end_marker = zeros_ > kBlockBytes;
      offset_ = size_;
      return;
    }
    block = block_at(offset_);  // Looking ahead may have moved the window.
    const Header header = checked_header(block);
    if (zeros_ > 0) {
      check_zeros_are_padding();
      listing_.concatenated = true;
      archive_start_ = offset_;
    }
    zeros_ = 0;
    listing_.has_end_marker = false;
    switch (header.type) {
      case 'g':
        return parse_extension(header, [&](auto data) { parse_pax(data, global_); });
      case 'x':
      case 'X':
        extended_ = true;
        return parse_extension(header, [&](auto data) { parse_pax(data, next_); });
      case 'L':
        extended_ = true;
        return parse_extension(header, [&](auto data) { next_.name = until_nul(data); });
      case 'K':
        extended_ = true;
        return parse_extension(header, [&](auto data) { next_.link = until_nul(data); });
      default:
        return add_member(header, header_tag(block));
    }
  }

  void skip_zeros(std::string_view block) {
    if (extended_) throw DataError("an extension header is followed by zeros, not by a member");
    zeros_ += block.size();
    offset_ += block.size();
    if (zeros_ > kEndMarkerBytes + limits::kRecordBytes) check_zeros_are_padding();
    listing_.has_end_marker = zeros_ >= kBlockBytes;
    global_ = {};
  }

  // Writers pad the end marker to a whole record, of tar's usual size or a power of two. Other
  // zeros stand where data was lost, perhaps from the member before them too.
  void check_zeros_are_padding() {
    const auto pads_to = [&](uint64_t record) {
      return zeros_ < kEndMarkerBytes + record && (offset_ - archive_start_) % record == 0;
    };
    for (uint64_t record = kBlockBytes; record <= limits::kRecordBytes; record *= 2) {
      if (pads_to(record)) return;
    }
    if (pads_to(kUsualRecordBytes)) return;
    if (!listing_.members.empty()) listing_.members.back().kind = Member::Kind::kCut;
    offset_ -= zeros_;
    throw DataError("there are more zeros than an end marker has, as in an unfinished download");
  }

  // Some writers leave stale bytes after the end marker, up to the end of tar's usual record.
  bool is_filler(uint64_t offset) {
    if (size_ - offset >= kUsualRecordBytes) return false;
    for (; offset < size_; offset += kBlockBytes) {
      const std::string_view block = block_at(offset);
      if (block.size() < kBlockBytes || has_checksum(block)) return false;
    }
    return true;
  }

  Header checked_header(std::string_view block) const {
    try {
      if (block.size() < kBlockBytes) throw DataError("the file is cut short inside a header");
      if (zeros_ == kBlockBytes) throw DataError("the header before this offset is all zeros");
      return parse_header(block);
    } catch (const DataError& error) {
      if (offset_ > 0) throw;
      throw DataError(std::string(block.starts_with('<') ? "this is HTML or XML, not a tar: "
                                                         : "this is not a whole tar file: ") +
                      error.what());
    }
  }

  template <typename Parse>
  void parse_extension(const Header& header, Parse parse) {
    if (header.size > limits::kHeaderBytes) {
      throw DataError("an extension header claims " + std::to_string(header.size) +
                      " bytes, over the header size limit of " +
                      std::to_string(limits::kHeaderBytes));
    }
    const uint64_t end = offset_ + kBlockBytes + round_up(header.size, kBlockBytes);
    if (end > size_) throw DataError("the file is cut short inside an extension header");
    parse(window_.read(offset_ + kBlockBytes, header.size));
    offset_ = end;
  }

  static std::string checked_name(std::string name) {
    if (name.size() > limits::kNameBytes) {
      throw DataError("a name has " + std::to_string(name.size()) +
                      " bytes, over the name length limit of " +
                      std::to_string(limits::kNameBytes));
    }
    return name;
  }

  void keep(Member member) {
    name_bytes_ += member.name.size() + member.link.size();
    if (name_bytes_ > kBaseNameBytes + kNameBytesPerMember * listing_.members.size()) {
      throw DataError("the members' names are over the total name size limit of " +
                      std::to_string(kBaseNameBytes >> 20) + " MiB plus " +
                      std::to_string(kNameBytesPerMember) + " bytes for each member");
    }
    listing_.members.push_back(std::move(member));
  }

  std::string name_of(const Header& header) {
    if (next_.name) return std::move(*next_.name);
    if (global_.name) return *global_.name;
    if (header.prefix.empty()) return std::string(header.name);
    return std::string(header.prefix).append("/").append(header.name);
  }

  // The offset after the blocks that continue an old GNU sparse member's map.
  uint64_t skip_sparse_map(uint64_t offset) {
    for (bool more = true; more; offset += kBlockBytes) {
      if (offset + kBlockBytes > size_) throw DataError("the file is cut short inside a header");
      more = window_.read(offset, kBlockBytes)[504] != 0;
    }
    return offset;
  }

  void add_member(const Header& header, uint32_t tag) {
    using Kind = Member::Kind;
    const char type = header.type;
    Member member{Kind::kFile, checked_name(name_of(header)), {}, {offset_ + kBlockBytes, 0, tag}};
    const bool regular = type == '0' || type == '\0' || type == '7' || type == 'S';
    const bool directory = type == '\0' && member.name.ends_with('/');
    const bool linked = type == '1' || type == '2';
    // Links, devices, directories and pipes have no data, whatever size they claim.
    if (!directory && (type < '1' || type > '6')) {
      member.extent.size = next_.size.value_or(global_.size.value_or(header.size));
    }
    if (linked) {
      member.kind = type == '1' ? Kind::kHardLink : Kind::kSymbolicLink;
      member.link = checked_name(next_.link.value_or(std::string(header.link)));
    } else if (type == 'S' || next_.sparse) {
      member.kind = Kind::kSparse;
      if (type == 'S' && header.sparse_map_continues) {
        member.extent.offset = skip_sparse_map(member.extent.offset);
      }
    }
    const uint64_t end = member.extent.offset + member.extent.size;
    if (end > size_) {
      member.kind = Kind::kCut;
      listing_.members.push_back(member);
      throw DataError("the file is cut short inside member '" + member.name + "', which lacks " +
                      std::to_string(end - size_) + " bytes");
    }
    if (linked || (regular && !directory)) keep(std::move(member));
    if (round_up(end, kBlockBytes) > size_) throw DataError("the file is cut short after a member");
    offset_ = round_up(end, kBlockBytes);
    next_ = {};
    extended_ = false;
  }

  Window window_;
  uint64_t size_;
  ScanControl& control_;
  Listing listing_;
  Overrides global_;
  Overrides next_;
  bool extended_ = false;  // An extension header still waits for its member.
  uint64_t offset_ = 0;
  uint64_t archive_start_ = 0;
  uint64_t reported_ = 0;
  uint64_t name_bytes_ = 0;
  uint64_t zeros_ = 0;  // The length of the run of zeros that ends at offset_.
};

}  // namespace

Listing list_members(const io::Source& source, ScanControl& control) {
  return Scanner(source, control).run();
}

}  // namespace pyshard::tar
