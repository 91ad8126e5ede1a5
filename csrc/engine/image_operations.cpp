#include <utility>

#include "engine/operation.h"
#include "image/codecs/headers.h"
#include "image/codecs/registry.h"

namespace pyshard::engine {
namespace {

class ImageOperation final : public FieldOperation {
 public:
  explicit ImageOperation(std::shared_ptr<const image::Pipeline> pipeline)
      : pipeline_(std::move(pipeline)) {}

  std::optional<Result> run(const Input& input) const override {
    const auto decoder = image::open_image(input.bytes, pipeline_->options(), input.seek_table);
    if (!decoder) return std::nullopt;
    Decoded decoded;
    decoded.rejected_seek_table = !input.seek_table.empty() && !decoder->has_seek_table();
    try {
      decoded.views = pipeline_->run(*decoder, input.seed, input.slots, input.leader);
    } catch (const NeedsPillow&) {
      return std::nullopt;
    }
    if (pipeline_->options().keeps_bytes) decoded.encoded = input.bytes;
    return decoded;
  }

  bool uses_seek_tables() const override { return image::fast_jpeg_enabled(); }
  size_t views() const override { return pipeline_->shapes().size(); }
  size_t slot_bytes(size_t view) const override { return pipeline_->slot_bytes(view); }

 private:
  std::shared_ptr<const image::Pipeline> pipeline_;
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

std::shared_ptr<FieldOperation> image_operation(std::shared_ptr<const image::Pipeline> pipeline) {
  return std::make_shared<ImageOperation>(std::move(pipeline));
}

std::shared_ptr<FieldOperation> mask_operation(std::shared_ptr<const image::MaskPipeline> mask) {
  return std::make_shared<MaskOperation>(std::move(mask));
}

std::shared_ptr<FieldOperation> size_probe(bool exif_orientation) {
  return std::make_shared<SizeProbe>(exif_orientation);
}

}  // namespace pyshard::engine
