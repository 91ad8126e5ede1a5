#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/error.h"
#include "engine/job.h"
#include "image/codecs/registry.h"
#include "image/pipeline.h"

namespace pyshard::engine {

// Runs a pipeline on one image that Python holds. It borrows the image and the slots.
class ImageJob final : public Job {
 public:
  struct Decoded {
    image::Pixels pixels;
    int orientation;
  };
  using Source = std::variant<Decoded, std::string_view>;

  // `slots` is empty, or has exactly the room for each view.
  ImageJob(std::shared_ptr<const image::Pipeline> pipeline, const Source& source, uint64_t seed,
           const std::vector<std::span<uint8_t>>& slots, std::optional<image::Geometry> leader)
      : Job(1),
        pipeline_(std::move(pipeline)),
        source_(source),
        seed_(seed),
        leader_(std::move(leader)) {
    for (size_t view = 0; view < slots.size(); ++view) {
      if (slots.size() != pipeline_->shapes().size() ||
          slots[view].size() != pipeline_->slot_bytes(view)) {
        throw std::invalid_argument("the slots do not fit the views");
      }
      slots_.push_back(slots[view].data());
    }
  }

  // Once it is done.
  std::vector<image::Transformed>& views() { return views_; }

 private:
  void run(size_t /*task*/) override {
    const auto* decoded = std::get_if<Decoded>(&source_);
    const auto decoder =
        decoded != nullptr
            ? image::open_pixels(decoded->pixels, decoded->orientation)
            : image::open_image(std::get<std::string_view>(source_), pipeline_->options());
    if (!decoder) throw DataError("no native codec reads this image");
    views_ = pipeline_->run(*decoder, seed_, slots_, leader_ ? &*leader_ : nullptr);
  }

  std::shared_ptr<const image::Pipeline> pipeline_;
  Source source_;
  uint64_t seed_;
  std::optional<image::Geometry> leader_;
  std::vector<uint8_t*> slots_;
  std::vector<image::Transformed> views_;
};

}  // namespace pyshard::engine
