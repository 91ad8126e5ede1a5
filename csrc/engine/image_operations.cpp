#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "engine/operation.h"
#include "image/codecs/headers.h"
#include "image/codecs/registry.h"

namespace pyshard::engine {
namespace {

class ImageOperation final : public FieldOperation {
 public:
  ImageOperation(std::shared_ptr<const image::Pipeline> pipeline, ImageCaches caches)
      : pipeline_(std::move(pipeline)), caches_(std::move(caches)) {}

  std::optional<Result> run(const Input& input) const override {
    if (caches_.pixels) {
      const uint64_t key = combine(input.place, hash_bytes(input.bytes));
      image::PixelEntry entry(*caches_.pixels, key, caches_.cached_steps);
      try {
        return decode(input, &entry);
      } catch (const DataError&) {  // NOLINT(bugprone-empty-catch)
        // The damage may be in the entry, or in a part of the image that this crop does not need.
      }
    }
    try {
      return decode(input, nullptr);
    } catch (const NeedsPillow&) {
      return std::nullopt;
    }
  }

  bool uses_seek_tables() const override { return image::fast_jpeg_enabled(); }
  size_t views() const override { return pipeline_->shapes().size(); }
  size_t slot_bytes(size_t view) const override { return pipeline_->slot_bytes(view); }

 private:
  std::optional<Result> decode(const Input& input, image::PixelEntry* entry) const {
    const io::SampleCache* tables = input.seek_table.empty() ? caches_.seek_tables.get() : nullptr;
    // The copy cannot change after the decoder has checked it against the image's bytes.
    const std::string cached_table(tables != nullptr ? tables->find(input.place) : "");
    const auto decoder = image::open_image(input.bytes, pipeline_->options(),
                                           tables != nullptr ? cached_table : input.seek_table);
    if (!decoder) return std::nullopt;
    std::string new_table;
    const bool keeps_pixels = entry != nullptr && entry->has_room(decoder->size(), 3);
    if (tables != nullptr && !keeps_pixels &&
        tables->has_room(input.bytes.size() / kBytesPerTableByte)) {
      decoder->make_seek_table(new_table);
    }

    Decoded decoded;
    decoded.views = pipeline_->run(*decoder, input.seed, input.slots, input.leader, entry);
    if (pipeline_->options().keeps_bytes) decoded.encoded = input.bytes;
    decoded.rejected_seek_table = !input.seek_table.empty() && !decoder->has_seek_table();
    decoded.used_cached_pixels = entry != nullptr && entry->was_found();
    decoded.used_seek_table = decoder->has_seek_table() && !decoded.used_cached_pixels;
    if (!new_table.empty()) {
      tables->store(input.place, new_table.size(),
                    [&](char* out) { std::ranges::copy(new_table, out); });
    }
    return decoded;
  }

  static constexpr size_t kBytesPerTableByte = 33;  // At least.

  std::shared_ptr<const image::Pipeline> pipeline_;
  ImageCaches caches_;
};

class MaskOperation final : public FieldOperation {
 public:
  explicit MaskOperation(std::shared_ptr<const image::MaskPipeline> mask)
      : mask_(std::move(mask)) {}

  std::optional<Result> run(const Input& input) const override {
    uint8_t* const slot = input.slots.empty() ? nullptr : input.slots.front();
    auto values = mask_->run(input.bytes, input.leader, slot);
    if (!values) return std::nullopt;
    Decoded decoded;
    decoded.views.push_back(std::move(*values));
    return decoded;
  }

  size_t views() const override { return 1; }
  size_t slot_bytes(size_t /*view*/) const override { return mask_->slot_bytes(); }

 private:
  std::shared_ptr<const image::MaskPipeline> mask_;
};

class SizeProbe final : public FieldOperation {
 public:
  explicit SizeProbe(bool exif_orientation) : exif_orientation_(exif_orientation) {}

  std::optional<Result> run(const Input& input) const override {
    const auto size = image::size_in_header(input.bytes, input.is_whole, exif_orientation_);
    if (!size) return std::nullopt;
    return Probed{std::vector{Probed{int64_t{size->height}}, Probed{int64_t{size->width}}}};
  }

  bool reads_header_only() const override { return true; }

 private:
  bool exif_orientation_;
};

}  // namespace

std::shared_ptr<FieldOperation> image_operation(std::shared_ptr<const image::Pipeline> pipeline,
                                                ImageCaches caches) {
  return std::make_shared<ImageOperation>(std::move(pipeline), std::move(caches));
}

std::shared_ptr<FieldOperation> mask_operation(std::shared_ptr<const image::MaskPipeline> mask) {
  return std::make_shared<MaskOperation>(std::move(mask));
}

std::shared_ptr<FieldOperation> size_probe(bool exif_orientation) {
  return std::make_shared<SizeProbe>(exif_orientation);
}

}  // namespace pyshard::engine
