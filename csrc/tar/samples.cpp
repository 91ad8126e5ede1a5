#include "tar/samples.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <tuple>
#include <unordered_map>

#include "tar/links.h"

namespace pyshard::tar {
namespace {

using Kind = Member::Kind;

// Keeps the first of many complaints, and counts the rest.
class Complaints {
 public:
  void add(std::string text) {
    if (count_++ == 0) first_ = std::move(text);
  }
  std::string text() const {
    return count_ <= 1 ? first_ : first_ + "; and " + std::to_string(count_ - 1) + " more";
  }

 private:
  std::string first_;
  size_t count_ = 0;
};

struct Part {
  size_t sample;
  std::string field;
  const Member* member;
};

// Where the key ends. Hidden files, names without a dot and __metadata__ are not samples.
std::optional<size_t> key_length(std::string_view name) {
  const std::string_view top = name.substr(0, name.find('/'));
  if (top.size() >= 4 && top.starts_with("__") && top.ends_with("__")) return std::nullopt;
  const size_t base = name.rfind('/') + 1;  // npos + 1 is 0.
  const size_t dot = name.find('.', base);
  if (dot == std::string_view::npos || dot == base) return std::nullopt;
  return dot;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

std::string describe(const Member& member) {
  return "member '" + member.name + "' (offset " + std::to_string(member.extent.offset) + ")";
}

class Grouper {
 public:
  explicit Grouper(const Listing& listing) : listing_(listing) {}

  Shard run() && {
    if (!listing_.damage.empty()) {
      damage_.add(listing_.damage);
    } else if (!listing_.has_end_marker) {
      warnings_.add("there is no end-of-archive marker, so the file may be cut short");
    }
    if (listing_.concatenated) {
      warnings_.add("members follow an end marker: tars were joined, or a range was zeroed");
    }
    split_names();
    for (auto first = parts_.begin(); first != parts_.end();) {
      const auto last = std::find_if(
          first, parts_.end(), [&](const Part& part) { return part.sample != first->sample; });
      add_sample({first, last});
      first = last;
    }
    if (!listing_.damage.empty()) drop_unfinished();
    shard_.damage = damage_.text();
    shard_.warning = warnings_.text();
    return std::move(shard_);
  }

 private:
  size_t number_of(std::string_view key) {
    if (!keys_.empty() && key == keys_.back()) return keys_.size() - 1;
    // While keys ascend, as they mostly do, each is new and no table is needed.
    if (numbers_.empty() && (keys_.empty() || key > keys_.back())) {
      keys_.push_back(key);
      return keys_.size() - 1;
    }
    for (size_t i = numbers_.size(); i < keys_.size(); ++i) numbers_.emplace(keys_[i], i);
    const auto [place, added] = numbers_.try_emplace(key, keys_.size());
    if (added) keys_.push_back(key);
    return place->second;
  }

  void split_names() {
    shard_.fields.reserve(listing_.members.size());
    parts_.reserve(listing_.members.size());
    for (const Member& member : listing_.members) {
      const std::string_view name = member.name;
      const auto length = key_length(name);
      if (!length) continue;
      if (member.kind == Kind::kHardLink || member.kind == Kind::kSymbolicLink) {
        warnings_.add("link '" + member.name + "' is left out: '" + member.link +
                      "' is not a file in this tar");
        continue;
      }
      const size_t sample = number_of(name.substr(0, *length));
      adjacent_ = adjacent_ && sample + 1 == keys_.size();
      parts_.push_back({sample, lower_case(name.substr(*length + 1)), &member});
    }
    const auto before = [](const Part& a, const Part& b) {
      return std::tie(a.sample, a.field, a.member) < std::tie(b.sample, b.field, b.member);
    };
    if (!std::ranges::is_sorted(parts_, before)) std::ranges::sort(parts_, before);
  }

  void add_sample(std::span<Part> parts) {
    const size_t first_field = shard_.fields.size();
    bool whole = true;
    for (size_t i = 0; i < parts.size(); ++i) {
      const Member& member = *parts[i].member;
      if (i + 1 < parts.size() && parts[i + 1].field == parts[i].field) {
        damage_.add(describe(*parts[i + 1].member) +
                    " repeats the key and field of an earlier one");
        continue;
      }
      if (member.kind == Kind::kSparse) {
        damage_.add(describe(member) + " is sparse; make the tar again without --sparse");
      }
      whole = whole && member.kind == Kind::kFile;
      shard_.fields.push_back({std::move(parts[i].field), member.extent});
    }
    last_is_kept_ = whole;
    if (whole) {
      shard_.samples.push_back({std::string(keys_[parts.front().sample]), first_field,
                                shard_.fields.size() - first_field});
    }
  }

  // Members may have been lost with the rest of the file: the last sample's or, where samples are
  // interleaved, anyone's. Such a sample counts as whole if it has as many fields as any other.
  void drop_unfinished() {
    auto& samples = shard_.samples;
    if (samples.empty() || (adjacent_ && !last_is_kept_)) return;
    const bool cut_in_data = listing_.members.back().kind == Kind::kCut;
    if (samples.size() == 1 && !cut_in_data) return samples.clear();  // Nothing to compare with.
    const size_t most = std::ranges::max(samples, {}, &Sample::field_count).field_count;
    const auto suspects = adjacent_ ? samples.end() - 1 : samples.begin();
    samples.erase(std::remove_if(suspects, samples.end(),
                                 [&](const Sample& sample) { return sample.field_count < most; }),
                  samples.end());
  }

  const Listing& listing_;
  std::vector<std::string_view> keys_;
  std::unordered_map<std::string_view, size_t> numbers_;
  std::vector<Part> parts_;  // Sorted by sample, field and place in the archive.
  bool adjacent_ = true;
  bool last_is_kept_ = false;
  Complaints damage_;
  Complaints warnings_;
  Shard shard_;
};

}  // namespace

Shard group_samples(Listing listing) {
  resolve_links(listing.members);
  return Grouper(listing).run();
}

}  // namespace pyshard::tar
