#include "image/steps/steps.h"

#include "bindings/bindings.h"

namespace pyshard::bindings {
namespace {

using namespace image;

template <Rect (*kDraw)(Size, Range, Range, Random&)>
py::tuple draw_from_seed(Size size, Range scale, Range ratio, uint64_t seed) {
  Random random(seed);
  const Rect rect = kDraw(size, scale, ratio, random);
  return py::make_tuple(rect.top, rect.left, rect.height, rect.width);
}

}  // namespace

void bind_steps(py::module_& module) {
  py::class_<Step, StepPtr>(module, "Step").def_property_readonly("draws", &Step::draws);
  py::class_<Magnitudes>(module, "Magnitudes")
      .def(py::init<double, double, double, double, double, int, double>());

  module.def("auto_augment", steps::auto_augment);
  module.def("center_crop", steps::center_crop);
  module.def("color_jitter", steps::color_jitter);
  module.def("either", steps::either);
  module.def("gaussian_blur", steps::gaussian_blur);
  module.def("grayscale", steps::grayscale);
  module.def("padding", steps::padding);
  module.def("random_crop", steps::random_crop);
  module.def("random_erasing", steps::random_erasing);
  module.def("random_horizontal_flip", steps::random_horizontal_flip);
  module.def("random_resized_crop", steps::random_resized_crop);
  module.def("random_vertical_flip", steps::random_vertical_flip);
  module.def("resize", steps::resize);
  module.def("resize_short_side", steps::resize_short_side);
  module.def("resize_to_cover", steps::resize_to_cover);
  module.def("rgb", steps::rgb);
  module.def("solarize", steps::solarize);

  module.def("short_side_size", steps::short_side_size);
  module.def("draw_resized_crop", draw_from_seed<steps::draw_resized_crop>);
  module.def("draw_erased", draw_from_seed<steps::draw_erased>);
}

}  // namespace pyshard::bindings
