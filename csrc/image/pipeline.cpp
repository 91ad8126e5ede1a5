#include "image/pipeline.h"

#include <utility>

namespace pyshard::image {

Pipeline::Pipeline(const DecodeOptions& options, std::vector<StepPtr> steps, const Format& format,
                   uint64_t stream)
    : options_(options),
      steps_(std::move(steps)),
      format_(format),
      stream_(stream),
      shape_{std::nullopt, options.channels} {
  for (const StepPtr& step : steps_) shape_ = step->shape_after(shape_);
}

Transformed Pipeline::run(Decoder& decoder, uint64_t seed, void* slot) const {
  thread_local Scratch scratch;
  const std::unique_ptr<Scratch, void (*)(Scratch*)> trim(&scratch, [](Scratch* s) { s->trim(); });

  Canvas canvas(decoder, options_, scratch);
  uint64_t drawn = 0;
  for (const StepPtr& step : steps_) {
    Random random(combine(seed, stream_, drawn));
    step->apply(canvas, random);
    if (step->draws()) ++drawn;
  }
  Transformed result{canvas.geometry(), canvas.size(), {}};
  check_transformed_size(result.size);
  canvas.write(format_, slot != nullptr ? slot : result.values.reserve(bytes_for(result.size)));
  return result;
}

}  // namespace pyshard::image
