#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "engine/job.h"
#include "image/pipeline.h"

namespace pyshard::engine {

// Runs a pipeline on one image that Python has made. It borrows the pixels and the slots.
class PixelJob final : public Job {
 public:
  // `slots` is empty, or has exactly the room for each view.
  PixelJob(std::shared_ptr<const image::Pipeline> pipeline, const image::Pixels& pixels,
           int orientation, uint64_t seed, const std::vector<std::span<uint8_t>>& slots,
           std::optional<image::Geometry> leader = std::nullopt)
      : Job(1),
        pipeline_(std::move(pipeline)),
        pixels_(pixels),
        orientation_(orientation),
        seed_(seed),
        leader_(std::move(leader)) {
    if (slots.empty()) return;
    auto shapes = pipeline_->shapes();
    const auto is_known = [](const image::Shape& shape) { return shape.size.has_value(); };
    if (!std::ranges::all_of(shapes, is_known) && orientation == 1 && !leader_) {
      shapes = pipeline_->shapes_from(pixels.size);
    }
    for (size_t view = 0; view < slots.size() && slots.size() == shapes.size(); ++view) {
      const auto& size = shapes[view].size;
      if (size && slots[view].size() == pipeline_->bytes_for(view, *size)) {
        slots_.push_back(slots[view].data());
      }
    }
    if (slots_.size() != shapes.size())
      throw std::invalid_argument("the slots do not fit the views");
  }

  // Once it is done.
  std::vector<image::Transformed>& views() { return views_; }

 private:
  void run(size_t /*task*/) override {
    views_ = pipeline_->run(*image::open_pixels(pixels_, orientation_), seed_, slots_,
                            leader_ ? &*leader_ : nullptr);
  }

  std::shared_ptr<const image::Pipeline> pipeline_;
  image::Pixels pixels_;
  int orientation_;
  uint64_t seed_;
  std::optional<image::Geometry> leader_;
  std::vector<uint8_t*> slots_;
  std::vector<image::Transformed> views_;
};

}  // namespace pyshard::engine
