#pragma once

#include <memory>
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
           int orientation, uint64_t seed, const std::vector<std::span<uint8_t>>& slots)
      : Job(1),
        pipeline_(std::move(pipeline)),
        pixels_(pixels),
        orientation_(orientation),
        seed_(seed) {
    if (slots.empty()) return;
    const auto shapes =
        orientation == 1 ? pipeline_->shapes_from(pixels.size) : pipeline_->shapes();
    for (size_t view = 0; view < slots.size() && slots.size() == shapes.size(); ++view) {
      const auto& size = shapes[view].size;
      if (size && slots[view].size() == pipeline_->bytes_for(view, *size)) {
        slots_.push_back(slots[view].data());
      }
    }
    if (slots_.size() != shapes.size())
      throw std::invalid_argument("the slots do not fit the views");
  }

  const image::Pipeline& pipeline() const { return *pipeline_; }
  // Once it is done.
  std::vector<image::Transformed>& views() { return views_; }

 private:
  void run(size_t /*task*/) override {
    views_ = pipeline_->run(*image::open_pixels(pixels_, orientation_), seed_, slots_);
  }

  std::shared_ptr<const image::Pipeline> pipeline_;
  image::Pixels pixels_;
  int orientation_;
  uint64_t seed_;
  std::vector<uint8_t*> slots_;
  std::vector<image::Transformed> views_;
};

}  // namespace pyshard::engine
